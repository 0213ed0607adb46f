"""What a returned value says of the effect. A return is not always a success. Touches no ledger.

Whether a source shows an action's effect yet, going by what the gate's `rewind` would take out. Writes nothing.
"""

import concurrent.futures
import contextlib
import dataclasses
import inspect
import re
import time
import types
from collections.abc import Collection, Iterable, Mapping, Sized
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import msgspec

from auditable_ledger.names import fold
from auditable_ledger.tlog.record import Status

from .._values import kinds
from .._values.copy import clone
from .._values.diff import as_number, differences, plain, same, value_at
from .._values.digest import fingerprint
from .._values.encode import capture, describe
from .._values.unavailable import Unavailable, noting_uses
from .action import Action, Rewind, State, copy_of
from .definition import Gate
from .recorded import Moment
from .runner import Runner

_RECENT = 600  # seconds


def written(reads: Mapping[str, str], writes: Collection[str]) -> list[str]:
    """The aliases that should show the effect."""
    names = set(map(fold, writes))
    return [alias for alias, resource in reads.items() if fold(resource) in names]


async def is_shown(
    runner: Runner, rewind: Rewind, action: Action, aliases: list[str], before: Moment, *, whole: bool
) -> bool:
    """`action.after` is the state to look at. `whole` says that `action.before` was read, and not restored."""
    state = action.after
    without = await _rewound(runner, rewind, action, state)
    for alias in aliases:
        was, now = plain(before[alias]), _plain(state[alias])
        moved = list(differences(now, _plain(without[alias]))) if without else []
        if effect := [
            (path, value, undone) for path, value, undone in moved if not (_is_now(value) and _is_now(undone))
        ]:
            shown = all(_has_moved(value_at(was, path), value, undone) for path, value, undone in effect)
        elif moved:  # only a timestamp, which a source that lags may move too
            shown = False
        elif without is None or _digest(without[alias]) != _digest(state[alias]):
            # All that can be told is whether it has changed.
            shown = _digest(state[alias]) != _digest(action.before[alias]) if whole else any(differences(was, now))
        else:  # nothing to take out: it lags, unless the rewind has no business with this resource
            unread = Unavailable(alias)
            shown = (await _rewound(runner, rewind, action, state | {alias: unread}) or {}).get(alias) is unread
        if not shown:
            return False
    return True


def _has_moved(was: Any, now: Any, undone: Any) -> bool:
    """A number must be nearer to where the effect would take it than to where it was, since others move it too."""
    before, after, without = map(as_number, (was, now, undone))
    if same(was, undone) or before is None or after is None or without is None or after == without:
        return not same(was, now)
    return (after - before) / (after - without) * 2 > 1


def _is_now(value: Any) -> bool:
    """Whether it could be the time at which a state was read."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(value) if type(value) is str else value
        if isinstance(moment, datetime):
            stamps = [moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()]
        else:
            stamps = [value / scale for scale in (1, 1000, 10**9)] if type(value) in (int, float) else []
        return any(abs(stamp - time.time()) < _RECENT for stamp in stamps)
    return False


async def _rewound(runner: Runner, rewind: Rewind, action: Action, state: State) -> State | None:
    with noting_uses() as needed, contextlib.suppress(Exception):
        given = copy_of(dataclasses.replace(action, after=state))
        result = await runner.call(rewind, clone(state, everything=True), given)
        if not needed and isinstance(result, dict) and result.keys() >= state.keys():
            return dict(dict.items(result))
    return None


def _plain(value: Any) -> Any:
    return plain(capture(value, []))


def _digest(value: Any) -> str:
    return fingerprint(value, contents=True)


_SILENT = frozenset([type(None), int, float])
_LAZY = concurrent.futures.Future, types.GeneratorType, types.AsyncGeneratorType, map, filter
_LONGEST_JSON = 1 << 16
_MOST_ITEMS = 1000
_ERROR_NAMES = "error", "errors", "iserror", "is_error", "returncode"
_FIELD_NAMES = *_ERROR_NAMES, "isError", "ok", "success", "status", "status_code", "statuscode", "statusCode"
_ABSENT: Any = object()


async def outcome_of(runner: Runner, gate: Gate, result: Any, known: list[str]) -> tuple[Status, str]:
    """`committed`, or else `failed` or `in_doubt` with the reason."""
    if _is_unfinished(result):
        return "in_doubt", f"it returned a {type(result).__name__}, whose work may go on. Wait for it in the function"
    if gate.succeeded is None:
        if look := looks_like_an_error(result):
            return "in_doubt", f"it returned {look}, which looks like an error. Give the gate succeeded= to decide"
        return "committed", ""
    try:
        answer = await runner.call(gate.succeeded, result)
        if answer is None:
            return "in_doubt", "succeeded returned None for its result. It must return True or False"
        return ("committed", "") if answer else ("failed", "succeeded was false for its result")
    except Exception as error:
        return "in_doubt", f"succeeded raised {describe(error, known)}"


def looks_like_an_error(value: Any) -> str | None:
    """What about the value suggests a failure, in words that quote none of it."""
    cls = type(value)
    if cls in _SILENT:
        return None
    if kinds.as_scalar(value) is False or value is False:
        return "False"
    if issubclass(cls, BaseException) or _is_unfinished(value):
        return f"a {cls.__name__}"
    if cls is HTTPStatus:
        return _alarming("status", value)
    if issubclass(cls, str):
        if str.lstrip(value)[:5].lower() == "error":
            return 'text that starts with "Error"'
        return looks_like_an_error(parsed) if isinstance(parsed := _parsed(value), dict) else None
    first, second = value if cls is tuple and len(value) == 2 else (None, None)
    if first is False:  # (ok, detail)
        return "False"
    if isinstance(first, dict) and type(second) is int:  # a web framework's (body, status)
        return _alarming("status", second)
    if cls is list or cls is tuple:
        return next((f"a {type(i).__name__}" for i in value[:_MOST_ITEMS] if issubclass(type(i), BaseException)), None)
    fields = {str(name).lower(): value[name] for name in list(value)[:_MOST_ITEMS]} if cls is dict else value
    for name in _FIELD_NAMES:
        with contextlib.suppress(Exception):  # a field that cannot be read says nothing
            if (found := _field(fields, name)) is not _ABSENT and (look := _alarming(name.lower(), found)):
                return look
    body = _parsed(kinds.fields_of(value, "response")["body"]) if kinds.kind_of(cls) == "response" else None
    return looks_like_an_error(body) if isinstance(body, dict) else None


def _parsed(text: Any) -> Any:
    """The value of JSON text, as tools for a model and HTTP clients return it. Anything else as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(text, str) and len(text) <= _LONGEST_JSON:
            return msgspec.json.decode(str.__str__(text))
    return text


def _alarming(name: str, found: Any) -> str | None:
    if name in _ERROR_NAMES:
        return f"a value with a true {name}" if found else None
    if name in ("ok", "success"):
        return None if found else f"a false {name}"
    word = str(int(found)) if isinstance(found, int) else found.lower() if isinstance(found, str) else ""
    return f"the status {word}" if word in ("error", "failed") or re.fullmatch("[45][0-9][0-9]", word) else None


def _field(value: Any, name: str) -> Any:
    """Never through `__getattr__` or an ORM's descriptor, which may make a value up, or load one."""
    if isinstance(value, Mapping):
        return value[name] if name in value else _ABSENT  # noqa: SIM401
    held = getattr(value, "__dict__", {})
    for fields in held, getattr(value, "__pydantic_extra__", None), held.get("_data"):  # the last is Stripe's
        if isinstance(fields, dict) and name in fields:
            return _ABSENT if callable(fields[name]) else fields[name]
    declared = inspect.getattr_static(value, name, _ABSENT)
    is_getter = isinstance(declared, property | types.MemberDescriptorType) or name in getattr(
        type(value), "_fields", ()
    )
    return getattr(value, name) if is_getter else _ABSENT


def _is_unfinished(value: Any) -> bool:
    cls = type(value)
    if cls is list or cls is tuple:
        return any(type(item) not in (list, tuple) and _is_unfinished(item) for item in value[:_MOST_ITEMS])
    is_a_job = hasattr(cls, "ready") and hasattr(cls, "successful")  # multiprocessing's, or Celery's
    return is_a_job or issubclass(cls, _LAZY) or hasattr(cls, "__await__")


def is_empty_collection(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes | bytearray) and len(value) == 0


def _holds_nothing(data: Any) -> bool:
    """Such as `[null]`, a count of zero, or a page of results with none on it."""
    if isinstance(data, list):
        return all(map(_holds_nothing, data))
    if not isinstance(data, dict):
        return not data
    lists = [item for item in data.values() if isinstance(item, list)]
    has_an_id = any(item and re.search("(^|_)id$|I[dD]$", name) for name, item in data.items())
    return all(map(_holds_nothing, data.values())) or (bool(lists) and not any(lists) and not has_an_id)


def listed(found: Any) -> Any:
    """An iterator or a lazy query is true whatever it holds, so it is read."""
    is_lazy = isinstance(found, Iterable) and not isinstance(found, Sized) and not kinds.kind_of(type(found))
    return list(found) if is_lazy else found


async def unclear_finding(runner: Runner, gate: Gate, found: Any) -> str | None:
    """What `reconcile` returned, if that is neither a result nor a clear "nothing happened"."""
    with contextlib.suppress(Exception):  # an array has no truth value
        if not found:
            return repr(found) if type(found) in (bool, int, str) else f"a false {type(found).__name__}"
    recorded = msgspec.json.decode(capture(found, []).json)
    if _holds_nothing(_parsed(recorded["body"] if kinds.kind_of(type(found)) == "response" else recorded)):
        return "an answer with no result in it"
    with contextlib.suppress(Exception):  # what it finds may have another shape than the function's result
        if gate.succeeded and (answer := await runner.call(gate.succeeded, found)) is not None:
            return None if answer else "a result for which succeeded is false"
    return looks_like_an_error(found)

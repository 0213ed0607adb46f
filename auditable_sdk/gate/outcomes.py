"""What a returned value says of the effect. A return is not always a success. Touches no ledger."""

import concurrent.futures
import contextlib
import inspect
import types
from collections.abc import Mapping, Sized
from typing import Any

import msgspec

from auditable_ledger.record import Status

from ..capture.codec import describe
from .definition import Gate
from .runner import Runner

_SILENT = frozenset([type(None), int, float, list])
_LONGEST_JSON = 1 << 16
_STATUS_NAMES = "status_code", "statusCode", "status"
_LIST_NAMES = "data", "items", "results"
_FIELD_NAMES = "error", "isError", "ok", "success", *_STATUS_NAMES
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
    if value is False or (cls is tuple and len(value) == 2 and value[0] is False and isinstance(value[1], str)):
        return "False"
    if issubclass(cls, BaseException) or _is_unfinished(value):
        return f"a {cls.__name__}"
    if issubclass(cls, str):
        text = str.lstrip(value)
        if text[:5].lower() == "error":
            return 'text that starts with "Error"'
        with contextlib.suppress(ValueError, RecursionError):
            if text.startswith("{") and len(text) <= _LONGEST_JSON:  # as tools for a model often return it
                return looks_like_an_error(msgspec.json.decode(text))
        return None
    for name in _FIELD_NAMES:
        with contextlib.suppress(Exception):  # a field that cannot be read says nothing
            if (found := _field(value, name)) is not _ABSENT and (look := _alarming(name, found)):
                return look
    return None


def _alarming(name: str, found: Any) -> str | None:
    if name in ("error", "isError"):
        return f"a value with an {name}" if found else None
    if name in ("ok", "success"):
        return None if found else f"a false {name}"
    if isinstance(found, int) and 400 <= found < 600:
        return f"the status {int(found)}"
    return f'the status "{word}"' if isinstance(found, str) and (word := found.lower()) in ("error", "failed") else None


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
    lazy = concurrent.futures.Future, types.GeneratorType, types.AsyncGeneratorType
    return cls not in _SILENT and (issubclass(cls, lazy) or hasattr(cls, "__await__"))


def is_empty_collection(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes | bytearray) and len(value) == 0


async def unclear_finding(runner: Runner, gate: Gate, found: Any) -> str | None:
    """What `reconcile` returned, if that is neither a result nor a clear "nothing happened"."""
    with contextlib.suppress(Exception):  # an array has no truth value
        if not found:
            return repr(found) if type(found) in (bool, int, str) else f"a false {type(found).__name__}"
    if isinstance(found, Mapping) and "id" not in found and any(found.get(name) == [] for name in _LIST_NAMES):
        return "a page of results with none in it"
    with contextlib.suppress(Exception):  # what it finds may have another shape than the function's result
        if gate.succeeded and (answer := await runner.call(gate.succeeded, found)) is not None:
            return None if answer else "a result for which succeeded is false"
    return looks_like_an_error(found)

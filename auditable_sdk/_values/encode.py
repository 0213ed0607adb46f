"""Capture a value as plain JSON, plus marks that say what the JSON alone cannot.

`Decimal("1.50")` is stored as `"1.50"`, which SQL reads naturally, with a mark
at its path that names its type. `decode.py` is the way back.

Capturing is bounded, never raises, consumes no iterator and calls no `repr`.
What it leaves out becomes a placeholder, marked `lost`.
"""

import contextlib
import types
from typing import Any

from msgspec import Raw

from auditable_ledger.tlog.record import Value, encode

from .._context import Secrets, secrets_here
from . import card_numbers, redact
from .redact import MOST_TRACKED, REDACTED, Redactor, merged, track
from .walk import (
    MAX_CHARACTERS,
    MAX_ITEMS,
    MAX_TEXT,
    SECRET_OVERHANG,
    NeedsCare,
    Survey,
    Walk,
    escaped,
    reraise_if_from_handler,
)

_PLAIN_ITEMS = 2000
_PLAIN_DEPTH = 16
_PRINTABLE = str, bytes, int, float, type(None)

# The secrets that the latest exceptions quoted, by the exception's id, for the gates, steps and
# threads that it goes on to pass through. A reused id can only mask a secret once more.
_failures: dict[int, list[str]] = {}
_FAILURES_KEPT = 256


def _gather(node: Any, texts: list[str], redactor: Redactor, room: int, depth: int) -> int:
    """Add the strings in a dict or list to `texts`. Returns the room left for items, or -1 if it is not plain.

    Most values are small and plain JSON already, and need no walk. This is the hot path of an observed call.
    """
    room -= len(node)
    if room < 0 or not depth:
        return -1
    is_dict, plain_keys = type(node) is dict, redactor.plain_keys
    if not is_dict and len(node) > 1 and redactor.secret_items(node):
        return -1
    for item in node:
        if is_dict:
            if type(item) is not str or not (item in plain_keys or redactor.is_plain_key(item, node)):
                return -1
            item = node[item]
        cls = type(item)
        if cls is str:
            texts.append(item)
        elif cls is dict or cls is list:
            if (room := _gather(item, texts, redactor, room, depth - 1)) < 0:
                return -1
        elif cls is int:
            if (bits := item.bit_length()) > 43 and (bits > 63 or card_numbers.is_card(str(item))):
                return -1
        elif not (cls is bool or item is None or (cls is float and item - item == 0)):
            return -1
    return room


def is_plain(value: Any) -> bool:
    return _gather([value], [], redact.active, _PLAIN_ITEMS + 1, _PLAIN_DEPTH + 1) >= 0


def as_it_is(value: Any) -> Raw | None:
    """The JSON of a small plain value that shows no sign of a secret. None for any other."""
    redactor = redact.active
    texts: list[str] = []
    try:
        if _gather(value if type(value) is dict else [value], texts, redactor, _PLAIN_ITEMS, _PLAIN_DEPTH) < 0:
            return None
        if texts:
            size = len(texts[0]) if len(texts) == 1 else sum(map(len, texts))
            if size >= MAX_CHARACTERS or redactor.suspects(texts):
                return None
        return Raw(encode(value))
    except Exception as error:  # a lone surrogate, or another thread's edit
        reraise_if_from_handler(error)
        return None


def capture(value: Any, known: list[str] | None = None, arguments: bool = False) -> Value:
    """`known` holds the secrets met so far, by default by the running step. It gains those met here."""
    known = secrets_here() if known is None else known
    if not known:
        if (json := as_it_is(value)) is not None:
            return Value(json, [])
        try:
            return _walked_quickly(value, redact.active, known)
        except NeedsCare:
            pass
        except Exception as error:  # also the careful walk's job
            reraise_if_from_handler(error)
    return _walked_carefully(value, redact.active, known, arguments)


def _walked_quickly(value: Any, redactor: Redactor, known: list[str]) -> Value:
    walk = Walk(redactor, known, False)
    plain = walk.value(value)
    if known or walk.items <= MAX_ITEMS // 2 or sum(map(len, walk.texts)) >= walk.characters:
        raise NeedsCare
    if walk.texts and redactor.suspects(walk.texts):
        raise NeedsCare
    return Value(Raw(encode(plain)), walk.marks)


def _walked_carefully(value: Any, redactor: Redactor, known: list[str], arguments: bool) -> Value:
    try:
        # A secret met late may have been echoed earlier, so walk again until no new one turns up.
        while True:
            count, walk = len(known), Walk(redactor, known, True)
            plain = walk.arguments(value) if arguments else walk.whole(value)
            if len(known) == count:
                _hand_up(known)
                return Value(Raw(encode(plain)), walk.marks)
    except Exception as error:
        reraise_if_from_handler(error)
        walk = Walk(redactor, known, True)
        return Value(Raw(encode(walk.opaque(value))), walk.marks)


def capture_text(text: str, known: list[str] | None = None) -> str:
    """Prose that is safe to store: scrubbed, cut and valid UTF-8."""
    redactor, known = redact.active, secrets_here() if known is None else known
    if not known and type(text) is str and len(text) <= MAX_TEXT and text.isascii() and not redactor.suspects([text]):
        return text
    walk = Walk(redactor, known, True)
    walk.characters = MAX_TEXT
    return walk.text(escaped(str.__getitem__(text, slice(MAX_TEXT + 2 * SECRET_OVERHANG))))


def _hand_up(known: list[str]) -> None:
    if isinstance(known, Secrets) and known.up is not None:
        for secret in known:
            track(secret, known.up, as_written=True)


def describe(error: BaseException, known: list[str] | None = None) -> str:
    """The exception's class and text, safe to store."""
    known = secrets_here() if known is None else known
    name, secrets = type(error).__name__, known
    try:
        secrets = merged(known, _secrets_of(error))
        text = _text_of(error, secrets)
        text = f"{name}: {text}" if text else name
    except Exception:
        text = f"{name}: [its text could not be read]"
    described = capture_text(text, secrets)
    _hand_up(known)
    _failures.pop(id(error), None)
    if quoted := [secret for secret in secrets if secret in text or REDACTED in text]:
        _failures[id(error)] = quoted[: 2 * MOST_TRACKED]
        with contextlib.suppress(RuntimeError, KeyError):  # another thread is trimming too
            while len(_failures) > _FAILURES_KEPT:
                del _failures[next(iter(_failures))]
    return described


def _secrets_of(error: BaseException) -> list[str]:
    related = [error]
    for link in related:
        if len(related) < 16:
            related += [other for other in (link.__cause__, link.__context__) if other is not None]
    return [secret for link in related for secret in _failures.get(id(link), ())]


def _text_of(error: BaseException, known: list[str], depth: int = 0) -> str:
    """A built-in exception prints the `repr` of what it holds, which may be secret, or endless."""
    args = error.args
    if type(type(error).__str__) is not types.WrapperDescriptorType or all(type(a) in _PRINTABLE for a in args):
        return str(error)
    if issubclass(type(error), BaseExceptionGroup | SyntaxError):  # these print only their message
        return str(error)
    parts = []
    for arg in args[:4]:
        if issubclass(type(arg), BaseException) and depth < 3:
            parts.append(f"{type(arg).__name__}: {_text_of(arg, known, depth + 1)}")
        else:
            parts.append(arg if type(arg) is str else str(capture(arg, known).json, "utf-8"))
    return ", ".join(parts)


def unrecordable(value: Any) -> str | None:
    """The name of the first type in the value that is not recorded, however deep it lies and whatever its name."""
    if is_plain(value):
        return None
    found = Survey(redact.active).first_unrecorded(value)
    return None if found is None else found.__qualname__

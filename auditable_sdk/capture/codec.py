"""Capture a value as plain JSON, plus marks that say what the JSON alone cannot.

`Decimal("1.50")` is stored as `"1.50"`, which SQL reads naturally, with a mark
at its path that names its type. `restore.py` is the way back.

Capturing is bounded, never raises, consumes no iterator and calls no `repr`.
What it leaves out becomes a placeholder, marked `lost`.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw

from auditable_ledger.record import Value, encode

from . import settings
from .walk import INT64, MAX_CHARACTERS, MAX_ITEMS, MAX_TEXT, SECRET_OVERHANG, Walk, escaped

_PLAIN_ITEMS = 2000
_PLAIN_DEPTH = 16


def _room_after(values: Iterable[Any], texts: list[str], plain_keys: set[str], room: int, depth: int) -> int:
    """Most values are small and plain JSON already, and need no walk. Negative for any other.

    This is the hot path of an observed call. It gathers the strings, to be searched for secrets all at once.
    """
    for value in values:
        cls = type(value)
        if cls is str:
            texts.append(value)
        elif cls is dict or cls is list:
            room -= len(value)
            if room < 0 or depth > _PLAIN_DEPTH:
                return -1
            if cls is dict:
                for key in value:
                    if type(key) is not str or key not in plain_keys:
                        return -1
                value = value.values()
            room = _room_after(value, texts, plain_keys, room, depth + 1)
            if room < 0:
                return -1
        elif cls is int:
            if not -INT64 <= value < INT64:
                return -1
        elif not (value is None or cls is bool or (cls is float and value - value == 0)):
            return -1
    return room


def capture(value: Any, known: list[str], *, arguments: bool = False) -> Value:
    """`known` holds the secrets met so far in this call. It gains those met here."""
    redactor = settings.redactor
    if not known:
        try:
            texts: list[str] = []
            plain, marks, room = value, [], MAX_CHARACTERS
            if _room_after((value,), texts, redactor.plain_keys, _PLAIN_ITEMS, 0) < 0:
                walk = Walk(redactor, known, False)
                plain, marks, texts = walk.value(value), walk.marks, walk.texts
                room = walk.characters if walk.items > MAX_ITEMS // 2 and not known else -1
            if sum(map(len, texts)) < room and not (texts and redactor.suspects(texts)):
                return Value(Raw(encode(plain)), marks)
        except Exception:
            pass  # a secret's name, a lone surrogate, another thread's edit: all are the careful walk's job
    try:
        # A secret met late may have been echoed earlier, so walk again until no new one turns up.
        while True:
            count, walk = len(known), Walk(redactor, known, True)
            plain = walk.arguments(value) if arguments else walk.value(value)
            if len(known) == count:
                return Value(Raw(encode(plain)), walk.marks)
    except Exception:
        walk = Walk(redactor, known, True)
        return Value(Raw(encode(walk.opaque(value))), walk.marks)


def capture_text(text: str, known: list[str]) -> str:
    """Prose that is safe to store: scrubbed, cut and valid UTF-8."""
    walk = Walk(settings.redactor, known, True)
    walk.characters = MAX_TEXT
    return walk.text(escaped(text[: MAX_TEXT + 2 * SECRET_OVERHANG]))


def describe(error: BaseException, known: list[str]) -> str:
    cls = type(error)
    try:
        if cls.__str__ in (BaseException.__str__, KeyError.__str__) and any(type(a) is not str for a in error.args):
            text = str(capture(error.args[0] if len(error.args) == 1 else error.args, known).json, "utf-8")
        else:
            text = str(error)
    except Exception:
        text = "[its text could not be read]"
    return capture_text(f"{cls.__name__}: {text}" if text else cls.__name__, known)

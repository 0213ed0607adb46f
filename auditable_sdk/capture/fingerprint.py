"""A digest of a whole value, taken before anything is redacted or cut.

It decides whether a repeated key has the same arguments, so ledgers depend on
it never changing. Equal values of one type agree: the order of a dict or set,
the zeros that end a Decimal, a time zone and shared structure make no difference.
"""

import datetime as dt
import numbers
import pathlib
import types
import uuid
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from hashlib import sha256
from itertools import chain
from typing import Any

from . import kinds

_SIMPLE = {str, int, float, bool, type(None)}
_DATA = (*_SIMPLE, bytes, dict, list, tuple, set, frozenset, numbers.Number, dt.date, uuid.UUID)
_LONG_LIST = 256


def fingerprint(value: Any) -> str:
    done: dict[int, tuple[bytes, Any]] = {}  # holds each value too, so that its id is not reused
    depth_of: dict[int, int] = {}
    top: list[bytes] = []
    stack: list[tuple[Any, str, Iterator[Any], list[bytes]]] = [(None, "", iter([value]), top)]
    while stack:
        node, tag, children, parts = stack[-1]
        for child in children:
            if (leaf := _leaf(child)) is not None:
                parts.append(b"%d:%b" % (len(leaf), leaf))
            elif id(child) in done:
                parts.append(done[id(child)][0])
            elif id(child) in depth_of:
                parts.append(b"^%d;" % (len(stack) - depth_of[id(child)]))
            else:
                depth_of[id(child)] = len(stack)
                stack.append((child, *_branch(child), []))
                break
        else:
            stack.pop()
            if stack:
                if tag[0] == "{":
                    parts = sorted(map(bytes.__add__, parts[::2], parts[1::2]))
                elif tag == "set":
                    parts.sort()
                digest = b"#" + sha256(tag.encode(errors="replace") + b"\0" + b"".join(parts)).digest()
                done[id(node)] = digest, node
                del depth_of[id(node)]
                stack[-1][3].append(digest)
    return sha256(top[0]).hexdigest()


def _leaf(value: Any) -> bytes | None:
    cls = type(value)
    if cls is str:
        data: bytes = value.encode(errors="surrogatepass")
        return b"s" + data if len(data) <= 64 else b"S" + sha256(data).digest()
    if cls is int:
        return b"i%x" % value
    if cls is dict or cls is list:
        return None
    if value is None or cls is bool or cls is float:
        return b"=" + repr(value).encode()
    if issubclass(cls, Decimal):
        return b"d" + _canonical(value).encode()
    if issubclass(cls, bytes | bytearray):
        return b"b" + sha256(value).digest()
    if issubclass(cls, dt.datetime):
        offset = value.utcoffset()
        since = value.replace(tzinfo=None) - dt.datetime.min - (offset or dt.timedelta())  # noqa: DTZ901
        return b"t%d,%d" % (offset is not None, since // dt.timedelta(microseconds=1))
    if issubclass(cls, dt.date | dt.time | dt.timedelta | uuid.UUID | pathlib.PurePath | complex | range):
        name = "path" if issubclass(cls, pathlib.PurePath) else cls.__name__
        return f"~{name} {value}".encode(errors="surrogatepass")
    return None


def _canonical(value: Decimal) -> str:
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        return Decimal.__str__(value)
    text = "".join(map(str, digits)).rstrip("0")
    return f"{sign},{text},{exponent + len(digits) - len(text)}" if text else "0"


def _branch(value: Any) -> tuple[str, Iterator[Any]]:
    """A tag, and the values inside. A tag that starts with a brace has keys and items in turn."""
    try:
        tag, inside = _contents(value, type(value))
        return tag, iter(list(chain.from_iterable(inside.items())) if tag[0] == "{" else inside)
    except Exception:
        return f"object {type(value).__qualname__}", iter(())


def _contents(value: Any, cls: type) -> tuple[str, Any]:
    if cls is dict:
        return "{", value
    name = cls.__qualname__
    if cls is not list and (kind := kinds.kind_of(cls)):
        if kind in ("enum", "url"):
            return f"{kind} {name}", [value.value if kind == "enum" else str(value)]
        return f"{{{name}", kinds.fields_of(value, kind)
    for base in list, tuple, deque:
        if issubclass(cls, base):
            return base.__name__, _packed(list(base.__iter__(value)))
    if issubclass(cls, set | frozenset):
        return "set", list(value)
    if (mapping := kinds.as_dict(value)) is not None:
        return "{", mapping
    if kinds.is_secret_box(cls):
        return "secret", [value.get_secret_value()]
    for scalar, exact in (str, str.__str__), (int, int.__int__), (float, float.__float__):
        if issubclass(cls, scalar):
            return f"scalar {name}", [exact(value)]
    try:
        with memoryview(value) as view:
            return f"buffer {name}", [view.format, view.shape, view.tobytes()]
    except (TypeError, ValueError):
        return f"{{{name}", _attributes(value, cls)


def _packed(items: list[Any]) -> list[Any]:
    """A long list of simple values, as one text. Hashing them one by one would take ten times as long."""
    if len(items) > _LONG_LIST and set(map(type, items)) <= {int, float, bool, type(None)}:
        try:
            return [range(len(items)), repr(items), *[None] * _LONG_LIST]
        except ValueError:  # an integer too long to print
            pass
    return items


def _attributes(value: Any, cls: type) -> dict[str, Any]:
    """An object with an `__eq__` is its attributes. Any other, a client say, is its public data."""
    if issubclass(cls, type | types.ModuleType | types.FunctionType | types.MethodType):
        return {"name": value.__name__}
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    attributes = {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}
    if cls.__eq__ is not object.__eq__:
        return attributes
    return {
        name: item
        for name, item in attributes.items()
        if not name.startswith("_") and (issubclass(type(item), _DATA) or kinds.kind_of(type(item)))
    }

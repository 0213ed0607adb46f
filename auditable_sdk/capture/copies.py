"""Copies of live values, so that a callback cannot change what the gate or the caller holds.

Copying never raises and consumes no iterator. What cannot be copied, or lies very deep, is shared.
"""

import contextlib
import copy
import datetime as dt
import itertools
import types
import uuid
from collections import deque
from decimal import Decimal
from typing import Any

from . import kinds
from .unavailable import Guarded, Unavailable

# By id, since a class can refuse to be hashed.
_ATOMS = set(map(id, [str, int, float, bool, type(None), bytes, Decimal, uuid.UUID, dt.datetime, dt.date, Unavailable]))
_DEEPEST = 100

Memo = dict[int, tuple[Any, Any]]  # a copy, and its original so that the id is not reused


def clone(value: Any, *, everything: bool) -> Any:
    """A copy for a callback to change as it likes.

    Data is always copied, and a client or a connection never. Other objects are copied only with `everything`.
    """
    if type(value) is dict and not value:
        return {}
    return value if id(type(value)) in _ATOMS else _clone(value, everything, {}, 0)


def _clone(value: Any, everything: bool, memo: Memo, depth: int) -> Any:
    place = id(value)
    try:
        if id(type(value)) in _ATOMS or depth > _DEEPEST:
            return value
        if place not in memo:
            memo[place] = _copied(value, everything, memo, depth + 1), value
    except Exception:
        memo[place] = value, value
    return memo[place][0]


def _copied(value: Any, everything: bool, memo: Memo, depth: int) -> Any:
    """A mutable copy enters the memo before its contents do, so that a cycle finds it."""
    cls = type(value)
    twin: Any
    if cls is dict:
        twin = value.copy()
        memo[id(value)] = twin, value
        for key, item in twin.copy().items():
            if type(item) is not str and id(type(item)) not in _ATOMS:
                twin[key] = _clone(item, everything, memo, depth)
        return twin
    if cls is tuple:
        return tuple([_clone(item, everything, memo, depth) for item in value])
    kind = None if cls is list else kinds.kind_of(cls)
    if kind == "namedtuple":
        return tuple.__new__(cls, [_clone(item, everything, memo, depth) for item in tuple.__iter__(value)])
    if kind in ("dataclass", "model") or cls is types.SimpleNamespace:
        twin = copy.copy(value)
        memo[id(value)] = twin, value
        extra = getattr(twin, "__pydantic_extra__", None) if kind == "model" else None
        for name, item in (kinds.fields_of(value, kind) if kind else vars(value).copy()).items():
            if extra and name in extra:
                extra[name] = _clone(item, everything, memo, depth)
            else:
                object.__setattr__(twin, name, _clone(item, everything, memo, depth))
        return twin
    if issubclass(cls, dict):
        twin = cls(value) if cls is Guarded else _shallow(value, dict)
        memo[id(value)] = twin, value
        for key, item in list(dict.items(twin)):
            if id(type(item)) not in _ATOMS:
                dict.__setitem__(twin, key, _clone(item, everything, memo, depth))
        if getattr(twin, "__dict__", None) and cls is not Guarded:  # it may keep its items there as well
            vars(twin).update(_clone(vars(twin).copy(), everything, memo, depth))
        return twin
    for base in list, deque:
        if issubclass(cls, base):
            twin = value.copy() if cls is base else _shallow(value, base)
            memo[id(value)] = twin, value
            items = [_clone(item, everything, memo, depth) for item in list(base.__iter__(twin))]
            base.clear(twin)
            base.extend(twin, items)
            return twin
    if issubclass(cls, set):
        return _shallow(value, set)
    if issubclass(cls, bytearray):
        return copy.copy(value)
    if (plain := kinds.as_dict(value)) is not None:
        # A row cannot be changed, and only it can be read by position.
        return _clone(plain, everything, memo, depth) if cls is types.MappingProxyType else value
    return copy.deepcopy(value) if everything and not kinds.is_handle(cls) else value


def _shallow(value: Any, base: Any) -> Any:
    """A copy of the same class, unless that fails or its own iteration does not end where its contents do."""
    with contextlib.suppress(Exception):
        size = base.__len__(value)
        ends = sum(1 for _ in itertools.islice(value.items() if base is dict else value, size + 1)) == size
        if ends and (twin := copy.copy(value)) is not value:
            return twin
    return base(base.items(value) if base is dict else base.__iter__(value))

"""Copies of live values, so that a callback cannot change what the gate or the caller holds."""

import contextlib
import copy
import datetime as dt
import types
import uuid
from collections import deque
from decimal import Decimal
from typing import Any

from . import kinds
from .unavailable import Guarded, Unavailable

_ATOMS = {str, int, float, bool, type(None), bytes, Decimal, uuid.UUID, dt.datetime, dt.date, Unavailable}


def clone(value: Any, *, everything: bool) -> Any:
    """A copy for a callback to change as it likes.

    Data is always copied. Other objects, such as clients, are copied only with `everything`, if they can be.
    """
    try:
        return _clone(value, everything, {})
    except RecursionError:
        return value


def _clone(value: Any, everything: bool, memo: dict[int, Any]) -> Any:
    cls = type(value)
    if cls in _ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if cls is dict or cls is Guarded:
        mapping = memo[id(value)] = cls(value)
        for key, item in value.items():
            if type(item) not in _ATOMS:
                mapping[key] = _clone(item, everything, memo)
        return mapping
    if cls is list:
        items: list[Any] = memo.setdefault(id(value), [])
        items += [_clone(item, everything, memo) for item in value]
        return items
    if cls is tuple:
        return memo.setdefault(id(value), tuple(_clone(item, everything, memo) for item in value))
    kind = kinds.kind_of(cls)
    with contextlib.suppress(Exception):
        if kind in ("dataclass", "model"):
            twin = memo[id(value)] = copy.copy(value)
            for name, item in kinds.fields_of(value, kind).items():
                if kind == "dataclass" or name in vars(value):
                    object.__setattr__(twin, name, _clone(item, everything, memo))
            return twin
        if everything or kind or issubclass(cls, dict | list | set | deque | bytearray | types.SimpleNamespace):
            return memo.setdefault(id(value), copy.deepcopy(value))
    plain = kinds.as_dict(value)
    return value if plain is None else memo.setdefault(id(value), plain)

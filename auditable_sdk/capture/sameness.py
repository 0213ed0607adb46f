"""Tell a definition that was run again from a second one that only shares its code."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

_SCALARS = str, bytes, int, float, bool


def _captured(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def same_code(first: Any, second: Any) -> bool:
    first, second = (getattr(inspect.unwrap(f), "__func__", inspect.unwrap(f)) for f in (first, second))
    return getattr(first, "__code__", type(first)) is getattr(second, "__code__", type(second))


def same_closure(first: Any, second: Any, *, exactly: bool) -> bool:
    """Whether a factory was given the same things. Unless `exactly`, objects count by their class alone."""
    ours, theirs = (list(_captured(inspect.unwrap(function))) for function in (first, second))
    if len(ours) != len(theirs):
        return not exactly  # a name that the later one has yet to assign
    return all(
        a is b or (type(a) is type(b) and (a == b if type(a) in _SCALARS else not exactly))
        for a, b in zip(ours, theirs, strict=True)
    )

"""Tell a definition that was run again from a second one that only shares its code."""

import contextlib
import inspect
from typing import Any

_SCALARS = str, bytes, int, float, bool


def closure_of(*functions: Any) -> list[Any]:
    """What the functions close over. Take it at decoration, since they may go on to change it."""
    values = []
    for function in functions:
        for cell in getattr(inspect.unwrap(function), "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                values.append(cell.cell_contents)
    return values


def same_code(first: Any, second: Any) -> bool:
    first, second = (getattr(inspect.unwrap(f), "__func__", inspect.unwrap(f)) for f in (first, second))
    return getattr(first, "__code__", type(first)) is getattr(second, "__code__", type(second))


def same_closure(ours: list[Any], theirs: list[Any], *, exactly: bool) -> bool:
    """Whether a factory was given the same things. Unless `exactly`, objects count by their class alone."""
    if len(ours) != len(theirs):
        return not exactly  # a name that only the first had assigned
    return all(
        a is b or (type(a) is type(b) and (a == b if type(a) in _SCALARS else not exactly))
        for a, b in zip(ours, theirs, strict=True)
    )

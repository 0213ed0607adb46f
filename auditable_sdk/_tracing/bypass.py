"""Refuse to decorate a function that something else would go on calling without the decorator.

A registering decorator keeps the function and returns it unmarked, so only its referrers can tell. Looking for them
walks the whole heap, which is done only where there may be one. A function kept in a closure alone is not found.
"""

import gc
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from types import CellType, FrameType, MethodType
from typing import Any

# Their decorators return the bare function, and their tools cannot be given another afterwards.
_HOSTS = "mcp.server", "fastmcp", "pydantic_ai"
_TOOL_ATTRIBUTES = "invoke", "_run", "on_invoke_tool", "args_schema", "acall"
_DEF = re.compile(r"\s*(async\s+)?def\s")


def refuse_if_bypassed(given: Any, function: Any, decorator: str) -> None:
    """`function` is what was `given`, less any `classmethod` or `staticmethod`."""
    if _is_tool_object(function) or _is_kept(given, function):
        raise TypeError(
            f"@{decorator} is above a framework's tool decorator, or another that keeps the function, so the framework "
            f"would call the function without it. Put @{decorator} directly above the def, beneath the framework's."
        )
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"@{decorator} goes on a function or a method, not on {type(function).__name__!r}.")


def _is_tool_object(function: Any) -> bool:
    return not inspect.isroutine(function) and any(
        inspect.getattr_static(function, name, None) is not None for name in _TOOL_ATTRIBUTES
    )


def _is_kept(given: Any, function: Any) -> bool:
    if not inspect.isfunction(bare := inspect.unwrap(function)):
        return False
    beneath = _lines_beneath(bare)
    if beneath and not any(line.lstrip().startswith("@") for line in beneath):
        return False
    # Until its `def` has ended, a function has no name by which the program could have put it anywhere.
    if beneath is not None and _lasts(lambda: _has_keeper(given)):
        return True
    return any(host in sys.modules for host in _HOSTS) and _lasts(lambda: _is_held_by_a_host(function))


def _lasts(holds: Callable[[], bool]) -> bool:
    if not holds():
        return False
    gc.collect()  # the holder may be one that an earlier test has discarded
    return holds()


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _lines_beneath(function: Any) -> list[str] | None:
    """The source from the `@` being applied to the `def`, which is empty if there is no source. None if no `@` is."""
    code = function.__code__
    first, lines = code.co_firstlineno, linecache.getlines(code.co_filename)
    last = next((n for n in range(first, len(lines) + 1) if _DEF.match(lines[n - 1])), None) or min(
        (line for *_, line in code.co_lines() if line and line > first), default=0
    )
    for frame in _stack() if code.co_name != "<lambda>" else ():
        if first <= frame.f_lineno < last and any(item is code for item in frame.f_code.co_consts):
            return lines[frame.f_lineno : last]
    return None


def _has_keeper(function: Any) -> bool:
    holders = [each for each in gc.get_referrers(function) if type(each) not in (CellType, FrameType, MethodType)]
    # A tuple is the arguments of a call in progress, unless it is an entry of a table.
    rows = [each for each in holders if type(each) is tuple]
    holders = [each for each in holders if type(each) is not tuple]
    if rows:
        holders += [each for each in gc.get_referrers(*rows) if type(each) in (dict, list) and each is not rows]
    innocent = {id(getattr(function, "__dict__", None))}
    if holders:  # a debugger copies each frame's variables to a dict
        innocent |= {id(frame.f_locals) for frame in _stack() if frame.f_code.co_flags & inspect.CO_OPTIMIZED}
    return any(id(each) not in innocent for each in holders)


def _is_held_by_a_host(function: Any) -> bool:
    layers = [function]
    while hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    holders = gc.get_referrers(*layers)
    if attributes := [each for each in holders if type(each) is dict and "description" in each]:
        holders += gc.get_referrers(*attributes)
    packages = tuple(f"{host}." for host in _HOSTS)
    return any(str(cls.__module__).startswith(packages) for each in holders for cls in type(each).__mro__)

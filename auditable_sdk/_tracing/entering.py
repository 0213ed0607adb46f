"""Put a decorator's wrapper around a function, so that each call lands in the framework's step that is around it."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, Protocol

from .._context import current
from .hosted import finders, innermost, inside
from .wrapping import Args, Kwargs, Target, Wrapper

Around = Callable[[Any, Any, Args, Kwargs], Any]


class _Declared(Protocol):
    target: Target


class _Call(property):
    def __call__(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:  # for `type(f).__call__(f)`
        return wrapper(*args, **kwargs)


class _Function(Wrapper):
    """Around a plain function. wrapt's own call would first look for a `__self__`, and make an AttributeError."""

    __call__ = _Call(operator.attrgetter("_self_call"))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "__wrapped__":  # as when a test puts a stub in the function's place
            wrapper: Any = self._self_wrapper
            self._self_call = lambda *args, **kwargs: wrapper(value, None, args, kwargs)


def wrap(function: Any, around: Around, declaration: _Declared) -> Any:
    target = declaration.target

    def plain(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        host = innermost() if len(finders) > 1 or inside.get() else None
        if host is None:
            return around(wrapped, instance, args, kwargs)
        token = current.set(host.frame_for(target))
        try:
            return around(wrapped, instance, args, kwargs)
        finally:
            current.reset(token)

    def unbound(*args: Any, **kwargs: Any) -> Any:
        return (plain if len(finders) > 1 or inside.get() else around)(function, None, args, kwargs)

    async def awaited(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        host = innermost()
        if host is None:
            return await around(wrapped, instance, args, kwargs)
        ambient, frame = current.get(), host.frame_for(target)
        current.set(frame)
        try:
            return await around(wrapped, instance, args, kwargs)
        finally:
            # The collector closes an abandoned coroutine in whatever context happens to be running.
            if current.get() is frame:
                current.set(ambient)

    # Its coroutines take this name, which a "never awaited" warning shows.
    awaited.__name__, awaited.__qualname__ = target.name, target.qualname
    wrapper: Any = awaited if target.shape == "coroutine" else plain
    wrapper.declaration = declaration
    if wrapper is awaited or not inspect.isfunction(function) or hasattr(function, "__self__"):
        return Wrapper(function, wrapper)
    wrapped: Any = _Function(function, wrapper)
    wrapped._self_call = unbound
    return wrapped

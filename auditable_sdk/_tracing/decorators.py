"""The `tool` and `source` decorators."""

from collections.abc import Callable, Collection
from types import CoroutineType
from typing import Any, TypeVar, cast, overload

from .._context import current
from . import sources
from .entering import wrap
from .generators import follow, follow_async
from .instances import nameable
from .resources import Template, templates
from .tool_calls import Tool, ToolCall, shortened
from .wrapping import Args, Kwargs, Target

F = TypeVar("F", bound=Callable[..., Any])


def _recorded(function: F, spec: Tool) -> F:
    def plain(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        outer = current.get()
        if outer is not None and outer.silent:
            return wrapped(*args, **kwargs)
        call = ToolCall(spec, outer)
        current.set(call.begin(instance, args, kwargs))
        try:
            result = wrapped(*args, **kwargs) if kwargs else wrapped(*args)
        except BaseException as error:
            call.end(error)
            raise
        finally:
            current.set(outer)
        return finish(call, result)

    def finish(call: ToolCall, result: Any) -> Any:
        if type(result) is CoroutineType:  # an async function, behind a decorator that hides it
            return awaited(lambda: result, None, (), {}, call)
        call.end(None, result)
        return result

    async def awaited(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs, begun: ToolCall | None = None) -> Any:
        outer = current.get()
        if outer is not None and outer.silent:
            return await wrapped(*args, **kwargs)
        call = begun or ToolCall(spec, outer)
        frame = call.inner_frame() if begun else call.begin(instance, args, kwargs)
        current.set(frame)
        try:
            result = await wrapped(*args, **kwargs)
        except BaseException as error:
            call.end(error)
            raise
        finally:
            # The collector closes an abandoned coroutine in whatever context happens to be running.
            if current.get() is frame:
                current.set(outer)
        call.end(None, result)
        return result

    def generator(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        outer, inner = current.get(), wrapped(*args, **kwargs)
        if outer is not None and outer.silent:
            return inner
        call = ToolCall(spec, outer)
        call.begin(instance, args, kwargs)
        followed: Any = follow(inner, call) if spec.target.shape == "generator" else follow_async(inner, call)
        followed.__name__, followed.__qualname__ = spec.target.name, spec.target.qualname
        return followed

    # Its coroutines take this name, which a "never awaited" warning shows.
    awaited.__name__, awaited.__qualname__ = spec.target.name, spec.target.qualname
    wrapper = {"function": shortened(spec, plain, finish), "coroutine": awaited}.get(spec.target.shape, generator)
    return cast(F, wrap(function, cast(Any, wrapper), spec))


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, reads: Collection[str] = (), writes: Collection[str] = (), name: str | None = None) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    reads: Collection[str] = (),
    writes: Collection[str] = (),
    name: str | None = None,
) -> Any:
    """Record each call: its arguments, its result or error, and the resources that it declares.

    `reads` and `writes` are templates, such as "order/{order_id}", that fill from the arguments.
    """

    def decorate(function: F) -> F:
        target = Target(function, "tool")
        where = f"@tool {target.qualname}"
        declared = [templates(given, nameable(target), where) for given in (reads, writes)]
        return _recorded(function, Tool(target, checked_name(name, where) or target.name, *declared))

    return decorate if function is None else decorate(function)


def source(resource: str) -> Callable[[F], F]:
    """A tool whose result is the state of one resource. Gates and sweeps call it to read the live state."""
    if not isinstance(resource, str):
        raise TypeError('@source needs the resource that it reads, as in @source("budget/{team}").')

    def decorate(function: F) -> F:
        target = Target(function, "source")
        template = Template(resource, nameable(target), f"@source {target.qualname}")
        sources.register(sources.Source(target, template))
        return _recorded(function, Tool(target, target.name, [template], [], is_source=True))

    return decorate


def checked_name(name: str | None, where: str) -> str | None:
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError(f"{where}: name={name!r} must be printable text.")
    return name

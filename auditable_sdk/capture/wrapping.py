"""Wrap a callable without changing how it looks, and name a call's arguments."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal

import wrapt

Shape = Literal["function", "coroutine", "generator", "async_generator"]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Bound(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return getattr, (self._self_instance or self._self_owner, self.__name__)


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Copies and pickles by reference, as a function does. wrapt's own refuses both."""

    __bound_function_wrapper__ = _Bound

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__qualname__


class Target:
    """What a decorator learns about its function, once."""

    def __init__(self, wrapped: Any, decorator: str) -> None:
        function = wrapped.__func__ if isinstance(wrapped, classmethod | staticmethod) else wrapped
        _refuse_if_bypassed(function, decorator)
        self.function: Callable[..., Any] = function
        self.inner = function
        while isinstance(self.inner, functools.partial):
            self.inner = self.inner.func
        self.qualname: str = getattr(self.inner, "__qualname__", type(self.inner).__qualname__)
        self.name = self.qualname.rpartition(".")[2]
        self.shape = _shape(function)
        # Which import of its module defined the function. A reload replaces the spec.
        self._spec = getattr(inspect.unwrap(self.inner), "__globals__", {}).get("__spec__")
        self.made_at_import = _is_importing()
        try:
            signature = inspect.signature(function)
        except ValueError:
            signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = list(signature.parameters.values())
        owner = self.qualname.rpartition(".")[0]
        self._may_bind = inspect.isfunction(function) and not isinstance(wrapped, staticmethod)
        in_class = self._may_bind and owner != "" and not owner.endswith("<locals>")
        self.is_method = isinstance(wrapped, classmethod) or (
            in_class and bool(parameters) and parameters[0].name in ("self", "cls")
        )
        self._whole = _Binder(parameters)
        self._bound = _Binder(parameters[1:]) if self._whole.positional else self._whole
        self.signature = (self._bound if self.is_method else self._whole).signature
        self.parameters = list(self.signature.parameters)

    def arguments(self, instance: Any, args: Args, kwargs: Kwargs, *, strict: bool = False) -> dict[str, Any]:
        """Arguments by parameter name, with defaults and without `self`.

        With `strict`, a call that does not fit raises TypeError. Otherwise the function is left to say so.
        """
        binder = self._whole
        if self._may_bind and instance is not None:
            binder = self._bound
        elif self.is_method:
            binder, args = self._bound, args[1:]
            kwargs = {name: value for name, value in kwargs.items() if name not in ("self", "cls")}
        try:
            return binder.bind(args, kwargs)
        except TypeError as error:
            if strict:
                raise TypeError(f"{self.qualname}(): {error}") from None
            return dict(zip(binder.positional, args, strict=False)) | kwargs

    def call_with(self, arguments: dict[str, Any]) -> tuple[Args, Kwargs]:
        if list(arguments) == self._whole.positional:
            return tuple(arguments.values()), {}
        bound = self.signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def is_redefinition_of(self, other: "Target") -> bool:
        """True for the same definition run again: by a factory, a reload, a notebook or a second import."""
        if getattr(self.inner, "__self__", None) is not getattr(other.inner, "__self__", None):
            return False
        ours, theirs = inspect.unwrap(self.inner), inspect.unwrap(other.inner)
        if ours is theirs:
            return True
        if self.qualname != other.qualname or not (hasattr(ours, "__code__") and hasattr(theirs, "__code__")):
            return False
        place, their_place = [(f.__code__.co_filename, f.__code__.co_firstlineno) for f in (ours, theirs)]
        if ours.__globals__ is theirs.__globals__:
            interactive = "__file__" not in ours.__globals__ and ours.__code__.co_filename != "<string>"
            return place == their_place or interactive or self._spec is not other._spec
        return bool(place[0] == their_place[0])

    @property
    def place(self) -> str:
        code = getattr(inspect.unwrap(self.inner), "__code__", None)
        return f"{self.qualname} ({code.co_filename}:{code.co_firstlineno})" if code else self.qualname


class _Binder:
    def __init__(self, parameters: list[inspect.Parameter]) -> None:
        self.signature = inspect.Signature(parameters)
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._simple = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters)
        self._names = {p.name for p in parameters}
        self._defaults = [(p.name, p.default) for p in parameters if p.default is not p.empty]

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        if self._simple:
            # `strict=` would cost more than the rest of this method.
            named = dict(zip(self.positional, args))  # noqa: B905
            if not kwargs and len(args) == len(named) == len(self._names):
                return named
            named.update(kwargs)
            if len(named) == len(args) + len(kwargs):
                for name, default in self._defaults:
                    named.setdefault(name, default)
                if named.keys() == self._names:
                    return named
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


def _is_importing() -> bool:
    """Whether the nearest module-level code on the stack is that of a module being imported."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return bool(frame and frame.f_back and "importlib" in frame.f_back.f_code.co_filename)


def _shape(function: Any) -> Shape:
    for candidate in function, type(function).__call__:
        if inspect.isasyncgenfunction(candidate):
            return "async_generator"
        if inspect.iscoroutinefunction(candidate):
            return "coroutine"
        if inspect.isgeneratorfunction(candidate):
            return "generator"
    return "function"


def _refuse_if_bypassed(function: Any, decorator: str) -> None:
    plain = inspect.isroutine(function) or isinstance(function, functools.partial)
    is_tool_object = not plain and any(
        hasattr(function, name) for name in ("invoke", "_run", "on_invoke_tool", "args_schema", "acall")
    )
    if is_tool_object or _is_registered_with_mcp(function):
        raise TypeError(
            f"@{decorator} is above a framework's tool decorator, so the framework would call the function "
            f"without it. Put @{decorator} directly above the def, beneath the framework's."
        )
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"@{decorator} goes on a function or a method, not on {type(function).__name__!r}.")


def _is_registered_with_mcp(function: Any) -> bool:
    """An MCP server's decorator keeps the function and returns it unmarked. Only its referrers can tell."""
    if "mcp.server" not in sys.modules or not inspect.isfunction(function):
        return False
    return any(
        type(holder) is dict and holder.get("fn") is function and "description" in holder
        for holder in gc.get_referrers(function)
    )

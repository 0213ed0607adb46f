"""Wrap a callable without changing how it looks, name a call's arguments, and tell one definition from another."""

import contextlib
import copy
import functools
import inspect
import pickle
import sys
from collections.abc import Callable
from types import CellType, FrameType
from typing import Any, Literal, NoReturn, cast

import wrapt

from .._config import projects, settings
from .bypass import refuse_if_bypassed
from .injected import candidates, is_injected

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


Shape = Literal["function", "coroutine", "generator", "async_generator"]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Unpicklable:
    def __init__(self, wrapper: Any) -> None:
        self._name = getattr(wrapper, "__qualname__", None) or repr(wrapper.__wrapped__)

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            f"{self._name} cannot be pickled by value, since it would arrive without its @gate, @tool or @source. "
            "Use a def at the top of a module that the other process can import, or in a class there, "
            "with the decorator above it."
        )


def _closure(wrapper: Any) -> tuple[CellType, ...]:
    """cloudpickle takes a wrapper for its function, and would copy the bare parts. The last cell stops it."""
    return (*(wrapper.__wrapped__.__closure__ or ()), CellType(_Unpicklable(wrapper)))


class _Bound(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    __closure__ = property(_closure)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self._self_instance is None:
            return self
        return self._self_parent.__get__(copy.deepcopy(self._self_instance, memo), self._self_owner)

    def __reduce_ex__(self, protocol: object) -> Any:
        holder = self._self_owner if self._self_instance is None else self._self_instance
        # After `pay = gate(...)(_pay)` in a class, its `__name__` leads to the bare method.
        for name in self.__name__, *dir(self._self_owner):
            found = inspect.getattr_static(self._self_owner, name, None)
            if (found.__func__ if type(found) in (classmethod, staticmethod) else found) is self._self_parent:
                return getattr, (holder, name)
        return _Unpicklable(self).__reduce__()

    @property
    def __func__(self) -> Any:
        """Code that takes a method apart must not get the function without its decorator."""
        bare = cast(Any, self.__wrapped__).__func__
        return self._self_parent if self._self_binding == "function" else Wrapper(bare, self._self_wrapper)


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Copies and pickles by reference, as a function does. wrapt's own refuses both."""

    __bound_function_wrapper__ = _Bound
    __closure__ = property(_closure)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        # `audited = tool(plain)` is not found under the name of its function.
        module = sys.modules.get(getattr(self, "__module__", ""))
        for name, item in list(getattr(module, "__dict__", {}).items()):
            if item is self:
                return name
        name = getattr(self, "__qualname__", "")
        found: object = module
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not self:
            _Unpicklable(self).__reduce__()
        return name


def declaration_of(function: Any) -> Any:
    """The `Tool` or `Gate` behind a decorated function, or None. Where it has both, the gate."""
    found = None
    for _ in range(32):
        if isinstance(function, Wrapper | _Bound):
            declaration = getattr(function._self_wrapper, "declaration", None)
            found = declaration if found is None or hasattr(declaration, "policy") else found
        function = function.func if type(function) is functools.partial else getattr(function, "__wrapped__", None)
        if function is None:
            break
    return found


class Target:
    """What a decorator learns about its function, once."""

    def __init__(self, wrapped: Any, decorator: str) -> None:
        function = wrapped.__func__ if isinstance(wrapped, classmethod | staticmethod) else wrapped
        refuse_if_bypassed(wrapped, function, decorator)
        self.function: Callable[..., Any] = function
        self.inner = function
        while isinstance(self.inner, functools.partial):
            self.inner = self.inner.func
        self.qualname: str = getattr(self.inner, "__qualname__", type(self.inner).__qualname__)
        self.name = self.qualname.rpartition(".")[2]
        self.shape = _shape(function)
        names = getattr(inspect.unwrap(self.inner), "__globals__", {})
        if code := projects.code_of(names):
            settings.decorated(code, is_gate=decorator == "gate")
        # Which import of its module defined the function. A reload replaces the spec.
        self._spec = names.get("__spec__")
        self.closure = closure_of(self.inner)
        top = _module_frame()
        self.made_at_import = bool(top and top.f_back and "importlib" in top.f_back.f_code.co_filename)
        # Which execution of which module, or of which notebook cell, applied the decorator.
        self._scope: object = top and top.f_globals
        self._execution: object = top and top.f_code
        try:
            signature = inspect.signature(function)
        except ValueError:
            signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = list(signature.parameters.values())
        owner = self.qualname.rpartition(".")[0]
        self._may_bind = _binds(function) and not isinstance(wrapped, staticmethod)
        in_class = self._may_bind and owner != "" and not owner.endswith("<locals>")
        self.is_method = isinstance(wrapped, classmethod) or (
            in_class and bool(parameters) and parameters[0].name in ("self", "cls")
        )
        self._whole = _Binder(parameters)
        self._bound = _Binder(parameters[1:]) if self._whole.positional else self._whole
        self.signature = (self._bound if self.is_method else self._whole).signature
        self.parameters = list(self.signature.parameters)
        self.injectable = candidates(parameters, names)
        self._annotated = {name for name, settled in self.injectable.items() if settled}
        self._variadic = [p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    def own(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments without those that a host injected."""
        own = arguments
        for name, value in arguments.items():
            if name in self._annotated or is_injected(value):
                own = {key: item for key, item in own.items() if key != name}
        for name in self._variadic:
            if type(rest := own.get(name)) is dict:
                own = own | {name: {key: item for key, item in rest.items() if not is_injected(item)}}
            elif type(rest) is tuple:
                own = own | {name: tuple(item for item in rest if not is_injected(item))}
        return own

    def arguments(self, instance: Any, args: Args, kwargs: Kwargs, *, strict: bool = False) -> dict[str, Any]:
        """Arguments by parameter name, with defaults and without `self`.

        With `strict`, a call that does not fit raises TypeError. Otherwise the function is left to say so.
        """
        binder = self._whole
        if len(args) == binder.all_by_position and not kwargs and instance is None and not self.is_method:
            named, index = {}, 0
            for name in binder.positional:  # for a few names, half the cost of dict(zip())
                named[name] = args[index]
                index += 1  # noqa: SIM113
            return named
        if self._may_bind and instance is not None:
            binder = self._bound
        elif self.is_method:
            binder, args = self._bound, args[1:]
            kwargs = {name: value for name, value in kwargs.items() if name not in self._whole.positional[:1]}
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
        # A bound method or a callable object is new each time that its module or cell runs.
        run_again = self._scope is other._scope and self._execution is not other._execution
        if run_again and self.qualname == other.qualname and not inspect.isfunction(self.inner):
            return True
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

    def coexists_with(self, other: "Target") -> bool:
        """Whether one run of one module, script or cell made both, as a factory or a loop does."""
        return self._scope is other._scope and self._execution is other._execution

    def closes_over_the_same_as(self, other: "Target") -> bool:
        # A module means to keep all that it makes. A function may just be making the same thing for a new request.
        exactly = self.made_at_import and other.made_at_import
        return same_closure(self.closure, other.closure, exactly=exactly)

    @property
    def place(self) -> str:
        code = getattr(inspect.unwrap(self.inner), "__code__", None)
        return f"{self.qualname} ({code.co_filename}:{code.co_firstlineno})" if code else self.qualname


class _Binder:
    def __init__(self, parameters: list[inspect.Parameter]) -> None:
        self.signature = inspect.Signature(parameters)
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._simple = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters)
        self.all_by_position = len(parameters) if len(parameters) == len(self.positional) else None
        self._names = {p.name for p in parameters}
        self._defaults = [(p.name, p.default) for p in parameters if p.default is not p.empty]

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        if self._simple:
            named = dict(zip(self.positional, args))  # noqa: B905
            named.update(kwargs)
            if len(named) == len(args) + len(kwargs):
                for name, default in self._defaults:
                    named.setdefault(name, default)
                if named.keys() == self._names:
                    return named
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


def _module_frame() -> FrameType | None:
    """The nearest module-level code on the stack."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame


def _binds(function: Any) -> bool:
    """Whether it would be given `self` as a class's attribute: a function, or one behind `functools.cache`."""
    is_bound = inspect.ismethod(function) or isinstance(function, functools.partial)
    return not is_bound and hasattr(function.__class__, "__get__")


def _shape(function: Any) -> Shape:
    for candidate in function, type(function).__call__:
        if inspect.isasyncgenfunction(candidate):
            return "async_generator"
        if inspect.iscoroutinefunction(candidate):
            return "coroutine"
        if inspect.isgeneratorfunction(candidate):
            return "generator"
    return "function"

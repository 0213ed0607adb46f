"""Turn a captured value back into what it was.

Stored data names a class, but never causes an import: the class must be one that
the function's annotations mention, that its module holds, or that this process
has itself captured. Otherwise the value comes back as plain data.
"""

import base64
import contextlib
import dataclasses
import datetime as dt
import functools
import inspect
import pathlib
import re
import sys
import types
import typing
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec

from auditable_ledger.record import Marks

from . import kinds
from .unavailable import Guarded, Unavailable, guarded, noting_uses


def _in_zone(moment: Any, zone: str | None = None, fold: int = 0) -> Any:
    """The zone is left out if this machine lacks it, or if its rules here would move the moment."""
    moment = moment.replace(fold=fold)
    if zone:
        from zoneinfo import ZoneInfo

        with contextlib.suppress(KeyError, ValueError, OSError):
            zoned = moment.replace(tzinfo=ZoneInfo(zone))
            if zoned.utcoffset() == moment.utcoffset():
                return zoned
    return moment


def _surrogates(text: str) -> str:
    return re.sub(r"\\\\|\\u(d[89a-f][0-9a-f]{2})", lambda m: chr(int(m[1], 16)) if m[1] else "\\", text)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "decimal": Decimal,
    "uuid": uuid.UUID,
    "datetime": lambda text, *zone: _in_zone(dt.datetime.fromisoformat(text), *zone),
    "date": dt.date.fromisoformat,
    "time": lambda text, *zone: _in_zone(dt.time.fromisoformat(text), *zone),
    "timedelta": lambda text: dt.timedelta(microseconds=int(text.replace(".", ""))),
    "complex": complex,
    "fraction": Fraction,
    "float": float,
    "int": lambda text: int(text, 0),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "path": pathlib.Path,
    "windows_path": pathlib.PureWindowsPath,
    "surrogates": _surrogates,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
    "int_keys": lambda plain: guarded({int(key): item for key, item in plain.items()}),
    "pairs": lambda rows: guarded(dict(rows)),
    "namespace": lambda plain: types.SimpleNamespace(**plain),
}


class Classes:
    """The classes that may be restored for one function."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        if function is not None and not inspect.isroutine(inspect.unwrap(function)):
            function = type(function).__call__
        self._function = function

    @functools.cached_property
    def _annotated(self) -> list[type]:
        found: list[type] = []
        pending, visited = [*_hints(self._function)], {}
        while pending:
            hint = pending.pop()
            if id(hint) in visited:
                continue
            visited[id(hint)] = hint
            if isinstance(hint, type) and kinds.kind_of(hint):
                found.append(hint)
            with contextlib.suppress(Exception):
                pending += _mentioned_by(hint)
        return found

    def find(self, name: str, kind: str) -> type | None:
        if self._function is None:
            return None
        module, _, qualname = name.partition(":")
        scope = getattr(inspect.unwrap(self._function), "__globals__", {})
        candidates = [*self._annotated, kinds.seen.get(name), scope.get(qualname)]
        fitting = [c for c in candidates if isinstance(c, type) and c.__qualname__ == qualname]
        fitting = [cls for cls in fitting if kinds.kind_of(cls) == kind]
        # A script's classes are in `__main__` when it runs and in another module when a sweep imports it.
        return min(fitting, key=lambda cls: cls.__module__ != module, default=None)


def _mentioned_by(hint: Any) -> Iterator[Any]:
    yield from (*typing.get_args(hint), typing.get_origin(hint))
    if isinstance(hint, type):
        if hint.__module__.partition(".")[0] not in sys.stdlib_module_names:
            yield from type.__subclasses__(hint)
        if kinds.kind_of(hint) == "model":
            yield from (field.annotation for field in hint.__pydantic_fields__.values())  # type: ignore[attr-defined]
        else:
            yield from _hints(hint)
    elif isinstance(hint, typing.TypeVar):
        yield from (hint.__bound__, *hint.__constraints__)
    elif type(hint).__name__ in ("TypeAliasType", "NewType"):
        yield getattr(hint, "__value__", None) or getattr(hint, "__supertype__", None)
    elif typing.get_origin(hint) is typing.Literal:
        yield from map(type, typing.get_args(hint))


def _hints(owner: Any) -> Iterator[Any]:
    """Annotations, one at a time, so that one that cannot be resolved costs only itself."""
    for holder in owner.__mro__ if isinstance(owner, type) else [inspect.unwrap(owner)]:
        module = sys.modules.get(getattr(holder, "__module__", ""))
        scope = getattr(holder, "__globals__", None) or getattr(module, "__dict__", {})
        inner = dict(vars(holder)) if isinstance(holder, type) else {}
        nested = {name: item for name, item in inner.items() if isinstance(item, type)}
        for hint in getattr(holder, "__annotations__", {}).values():
            with contextlib.suppress(Exception):
                one = types.SimpleNamespace(__annotations__={"hint": hint})
                yield typing.get_type_hints(one, scope, nested)["hint"]


def _instance(cls: Any, kind: str, plain: Any, unset: typing.Sequence[str] = ()) -> Any:
    if kind in ("enum", "url"):
        return cls(plain)
    fields = dict(dict.items(plain))
    if kind == "namedtuple":
        return cls._make(fields[name] for name in cls._fields)
    if kind == "model":
        value = cls.model_construct(_fields_set=fields.keys() - set(unset), **fields)
        # An alias may have claimed another field's name.
        vars(value).update({name: item for name, item in fields.items() if name in cls.__pydantic_fields__})
        return value
    # Not through __init__: a __post_init__ that converts or has effects must not run twice.
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):  # the class may have gained a field since
        if field.name not in fields and field.default_factory is not dataclasses.MISSING:
            fields[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            fields.setdefault(field.name, field.default)
    for name, item in fields.items():
        if name in cls.__dataclass_fields__ or (kinds.is_derived(cls, name) and hasattr(value, "__dict__")):
            object.__setattr__(value, name, item)
    return value


def restore(text: str | msgspec.Raw, marks: Marks, classes: Classes, *, strict: bool = True) -> Any:
    """With `strict`, what was lost comes back as a stand-in that refuses use; otherwise as its placeholder."""
    root = [msgspec.json.decode(text)]
    if marks:
        with noting_uses():  # putting a stand-in into a set uses it, and that use is not a callback's
            _apply(root, marks, classes, strict)
    return root[0]


def _apply(root: list[Any], marks: Marks, classes: Classes, strict: bool) -> None:
    # Marks come innermost first, so every path still leads through plain lists and dicts.
    for path, tag, *extra in marks:
        outer: Any = None
        parent: Any = root
        outer_key, key = 0, 0
        for step in path:
            outer, outer_key, parent, key = parent, key, _item(parent, key), step
        plain = _item(parent, key)
        if type(plain) is Unavailable:
            continue
        try:
            if tag == "lost":
                raise LookupError(extra[0])
            if tag in _BUILDERS:
                parent[key] = _BUILDERS[tag](plain, *extra)
            elif cls := classes.find(extra[0], tag):
                parent[key] = _instance(cls, tag, plain, *extra[1:])
        except Exception as error:
            if strict:
                why = extra[0] if tag == "lost" else f"not a {tag} that can be restored ({type(error).__name__})"
                where = ".".join(map(str, path)) or "the value"
                parent[key] = Unavailable(f"{where} is not in the ledger: {why}")
                if type(parent) is dict:
                    outer[outer_key] = Guarded(parent)


def _item(container: Any, key: Any) -> Any:
    return dict.__getitem__(container, key) if isinstance(container, dict) else container[key]

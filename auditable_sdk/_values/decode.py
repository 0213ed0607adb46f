"""Turn a captured value back into what it was.

Stored data names a class, but never causes an import: the class must be one that the function's annotations mention,
or that this process has captured, registered or imported already. Otherwise the value comes back as plain data.
"""

import base64
import contextlib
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

from auditable_ledger.tlog.record import Marks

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

    def rebuild(self, plain: Any, kind: kinds.Kind, name: str, *notes: Any) -> Any:
        if self._function is None:
            return plain
        module, _, qualname = name.partition(":")
        scope = getattr(inspect.unwrap(self._function), "__globals__", {})
        candidates = [*self._annotated, kinds.seen.get(name), scope.get(qualname), _imported(module, qualname)]
        candidates += [cls for cls, _, _ in kinds.registered.values()]
        fitting = [c for c in candidates if isinstance(c, type) and c.__qualname__ == qualname and kind.matches(c)]
        if not fitting:
            return kind.load_without_class(plain)
        # A script's classes are in `__main__` when it runs and in another module when a sweep imports it.
        return kind.load(min(fitting, key=lambda cls: cls.__module__ != module), plain, *notes)


def _imported(module: str, qualname: str) -> Any:
    """Not through `getattr`, with which a module may import what it is asked for."""
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = inspect.getattr_static(found, name, None)
    return found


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
            if tag == "lost" and extra[1:]:  # only these of its fields
                absent = {name: _stand_in([*path, name], extra[0]) for name in extra[1:]}
                parent[key] = Guarded(plain | absent) if strict else plain
            elif tag == "lost":
                raise LookupError(extra[0])
            elif tag in _BUILDERS:
                parent[key] = _BUILDERS[tag](plain, *extra)
            elif tag in kinds.BY_TAG:
                parent[key] = classes.rebuild(plain, kinds.BY_TAG[tag], *extra)
        except Exception as error:
            if strict:
                why = extra[0] if tag == "lost" else f"not a {tag} that can be restored ({type(error).__name__})"
                parent[key] = _stand_in(path, why)
                if type(parent) is dict:
                    outer[outer_key] = Guarded(parent)


def _stand_in(path: list[Any], why: str) -> Unavailable:
    return Unavailable(f"{'.'.join(map(str, path)) or 'the value'} is not in the ledger: {why}")


def _item(container: Any, key: Any) -> Any:
    return dict.__getitem__(container, key) if isinstance(container, dict) else container[key]

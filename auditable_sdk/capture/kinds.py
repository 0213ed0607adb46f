"""Recognise the structured types that values are made of, without importing their libraries."""

import dataclasses
import enum
import itertools
import logging
import sqlite3
import sys
import types
import weakref
from collections import OrderedDict
from typing import Any

# Classes of values that this process has captured, by the name under which they were recorded.
seen: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def kind_of(cls: type) -> str | None:
    """The tag for a class that must be found again for its values to be restored."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    if hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct"):
        return "model"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if cls.__module__.startswith("pydantic") and hasattr(cls, "unicode_string"):
        return "url"
    return None


def fields_of(value: Any, kind: str) -> dict[str, Any]:
    if kind == "dataclass":
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if kind == "model":
        stored = vars(value)
        fields = {name: stored[name] for name in type(value).__pydantic_fields__ if name in stored}
        return fields | (value.__pydantic_extra__ or {})
    return dict(zip(value._fields, tuple.__iter__(value), strict=False))


def derived_attributes(value: Any) -> dict[str, Any]:
    """What a dataclass holds besides its fields, such as a total that `__post_init__` worked out."""
    cls = type(value)
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if is_derived(cls, name)}


def is_derived(cls: Any, name: str) -> bool:
    return name not in cls.__dataclass_fields__ and not name.startswith("_") and not hasattr(cls, name)


def as_dict(value: Any, limit: int | None = None) -> dict[Any, Any] | None:
    """The first `limit` items of a mapping that is safe to read. Others may be lazy or remote, and are left alone."""
    cls = type(value)
    if issubclass(cls, dict):
        items: Any = OrderedDict.items(value) if issubclass(cls, OrderedDict) else dict.items(value)
    elif cls is types.MappingProxyType:
        items = itertools.islice(value.items(), len(value))
    elif issubclass(cls, sqlite3.Row):
        items = dict(value).items()
    else:
        return None
    return dict(itertools.islice(items, limit))


def as_scalar(value: Any) -> str | int | float | None:
    """The plain value of a string or a number, whatever its subclass."""
    cls = type(value)
    if issubclass(cls, str):
        return str.__str__(value)
    if issubclass(cls, int):
        return int.__int__(value)
    if issubclass(cls, float):
        return float.__float__(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(cls, numpy.integer | numpy.floating | numpy.bool_):
        return float(value) if issubclass(cls, numpy.floating) else value.item()
    return None


def is_handle(cls: type) -> bool:
    """A client, connection, file, lock, logger or iterator: it changes by being used, and a copy would not be it."""
    uses = "__del__", "__enter__", "__aenter__", "__next__", "__anext__"
    return issubclass(cls, logging.Logger) or any(callable(getattr(cls, name, None)) for name in uses)


def is_secret_box(cls: type) -> bool:
    """Pydantic's SecretStr, and its like."""
    return hasattr(cls, "get_secret_value")


def attribute(value: Any, name: str, *, load: bool) -> Any:
    """`getattr` for a template. A row is loaded only with `load`, and its session is never flushed."""
    state = getattr(value, "_sa_instance_state", None) if hasattr(type(value), "_sa_class_manager") else None
    if state is None or state.key is None or name in state.dict:
        return getattr(value, name)
    for column, part in zip(state.mapper.primary_key, state.identity, strict=True):
        if state.mapper.get_property_by_column(column).key == name:
            return part
    if not load and name in state.unloaded:
        raise AttributeError(f"{name} is not loaded")
    if state.session is None:
        return getattr(value, name)
    with state.session.no_autoflush:
        return getattr(value, name)


def register_type(cls: type, *, dump: Any, load: Any = None) -> None:
    raise NotImplementedError

"""Recognise the structured types that values are made of, without importing their libraries."""

import dataclasses
import enum
import sqlite3
import types
import weakref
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
    return dict(zip(value._fields, value, strict=False))


def as_dict(value: Any) -> dict[Any, Any] | None:
    """Mappings that are safe to read. Others may be lazy or remote, and are left alone."""
    cls = type(value)
    if issubclass(cls, dict):
        return dict(dict.items(value))
    if issubclass(cls, sqlite3.Row | types.MappingProxyType):
        return dict(value)
    return None


def is_secret_box(cls: type) -> bool:
    """Pydantic's SecretStr, and its like."""
    return hasattr(cls, "get_secret_value")

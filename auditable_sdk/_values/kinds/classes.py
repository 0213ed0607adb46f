"""Classes that declare their fields: enums, dataclasses, named tuples, pydantic, attrs and msgspec.

They are restored without `__init__`, since a hook that converts or has effects must not run twice. A Struct cannot
be, so its recorded fields are put back after its hook has run.
"""

import contextlib
import copy
import dataclasses
import enum
import inspect
from typing import Any

import msgspec

from ..unavailable import ValueUnavailable
from .base import Copier, Kind, is_handle, is_secret_box, with_copied


class Enum(Kind):
    tag = "enum"

    def matches(self, cls: type) -> bool:
        return issubclass(cls, enum.Enum)

    def dump(self, value: Any) -> Any:
        return value.value

    def compared(self, value: Any, contents: bool) -> tuple[str, Any]:
        return f"enum {type(value).__qualname__}", [value.value]


class Url(Kind):
    tag = "url"

    def matches(self, cls: type) -> bool:
        return cls.__module__.startswith("pydantic") and hasattr(cls, "unicode_string")

    def dump(self, value: Any) -> Any:
        return str(value)


class NamedTuple(Kind):
    tag = "namedtuple"

    def matches(self, cls: type) -> bool:
        return issubclass(cls, tuple) and hasattr(cls, "_fields")

    def dump(self, value: Any) -> Any:
        return dict(zip(value._fields, tuple.__iter__(value), strict=False))

    def copy(self, value: Any, copier: Copier) -> Any:
        return tuple.__new__(type(value), [copier(item) for item in tuple.__iter__(value)])

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        return cls._make(dict.__getitem__(data, name) for name in cls._fields)


class Model(Kind):
    tag = "model"

    def matches(self, cls: type) -> bool:
        return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct")

    def dump(self, value: Any) -> Any:
        stored = vars(value)
        fields = {name: stored[name] for name in type(value).__pydantic_fields__ if name in stored}
        return fields | (value.__pydantic_extra__ or {})

    def notes(self, value: Any) -> list[Any]:
        unset = sorted(self.dump(value).keys() - value.model_fields_set)
        return [unset] if unset else []

    def copy(self, value: Any, copier: Copier) -> Any:
        twin = copier.note(value, copy.copy(value))
        extra = twin.__pydantic_extra__ or {}
        for name, item in self.dump(value).items():
            (extra if name in extra else vars(twin))[name] = copier(item)
        return twin

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        value = cls.model_construct(_fields_set=data.keys() - set(*notes), **data)
        # An alias may have claimed another field's name.
        vars(value).update({name: item for name, item in data.items() if name in cls.__pydantic_fields__})
        return value


class _Declared(Kind):
    """Its fields, and the public attributes that it holds besides, such as a total that a hook worked out."""

    def names(self, cls: Any) -> list[str]:
        raise NotImplementedError

    def defaults(self, cls: Any, data: dict[str, Any]) -> dict[str, Any]:
        """For the fields that the class has gained since the data was recorded."""
        raise NotImplementedError

    def fields(self, value: Any) -> dict[str, Any]:
        return {name: getattr(value, name) for name in self.names(type(value)) if hasattr(value, name)}

    def dump(self, value: Any) -> Any:
        held = getattr(value, "__dict__", {})
        fields = self.fields(value)
        return fields | {
            name: item for name, item in held.items() if name not in fields and _is_extra(type(value), name)
        }

    def copy(self, value: Any, copier: Copier) -> Any:
        return with_copied(value, self.dump(value), copier)

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        value, names = object.__new__(cls), self.names(cls)
        for name, item in (data | self.defaults(cls, data)).items():
            if name in names or (_is_extra(cls, name) and hasattr(value, "__dict__")):
                object.__setattr__(value, name, item)
        return value


def _is_extra(cls: Any, name: str) -> bool:
    """A cached property is none: it appears by being read."""
    return not name.startswith("_") and not hasattr(type(inspect.getattr_static(cls, name, None)), "__get__")


class Dataclass(_Declared):
    tag = "dataclass"

    def matches(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls)

    def names(self, cls: Any) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def defaults(self, cls: Any, data: dict[str, Any]) -> dict[str, Any]:
        gained = [field for field in dataclasses.fields(cls) if field.name not in data]
        made = {f.name: f.default_factory() for f in gained if f.default_factory is not dataclasses.MISSING}
        return made | {f.name: f.default for f in gained if f.default is not dataclasses.MISSING}

    def compared(self, value: Any, contents: bool) -> tuple[str, Any]:
        """What `__post_init__` works out from the fields alone adds nothing, and ledgers hold digests without it."""
        cls, fields, data = type(value), self.fields(value), self.dump(value)
        is_derived = len(data) > len(fields) and hasattr(cls, "__post_init__")
        if is_derived and fields.keys() >= inspect.signature(cls).parameters.keys():
            data = fields
        return f"{{{cls.__qualname__}", data


class Attrs(_Declared):
    tag = "attrs"

    def matches(self, cls: type) -> bool:
        if not hasattr(cls, "__attrs_attrs__") or is_handle(cls) or is_secret_box(cls):
            return False
        return not issubclass(cls, dict | list | tuple | set | frozenset | str | bytes | int | float)

    def names(self, cls: Any) -> list[str]:
        return [field.name for field in cls.__attrs_attrs__]

    def defaults(self, cls: Any, data: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for field in cls.__attrs_attrs__:
            if field.name in data or getattr(field.default, "takes_self", False):
                continue
            if hasattr(field.default, "takes_self"):
                found[field.name] = field.default.factory()
            elif type(field.default).__module__ != "attr._make":  # its NOTHING
                found[field.name] = field.default
        return found

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        value = super().load(cls, data)
        with contextlib.suppress(TypeError, ValueUnavailable):
            try:
                hash(value)
            except AttributeError:  # `cache_hash` expects `__init__` to have set this
                object.__setattr__(value, "_attrs_cached_hash", None)
        return value


class Struct(Kind):
    tag = "struct"

    def matches(self, cls: type) -> bool:
        return issubclass(cls, msgspec.Struct) and not is_secret_box(cls)

    def dump(self, value: Any) -> Any:
        held = {name: item for name, item in getattr(value, "__dict__", {}).items() if _is_extra(type(value), name)}
        return {name: item for name, item in msgspec.structs.asdict(value).items() if item is not msgspec.UNSET} | held

    def copy(self, value: Any, copier: Copier) -> Any:
        twin = copier.note(value, copy.copy(value))
        return self._filled(twin, {name: copier(item) for name, item in self.dump(value).items()})

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        return self._filled(cls(**{name: item for name, item in data.items() if name in cls.__struct_fields__}), data)

    def _filled(self, value: Any, data: dict[str, Any]) -> Any:
        for name, item in data.items():
            if name in value.__struct_fields__:
                msgspec.structs.force_setattr(value, name, item)
            elif hasattr(value, "__dict__") and _is_extra(type(value), name):
                vars(value)[name] = item
        return value

"""SQLAlchemy's and SQLModel's rows. They are read through their state, so nothing is loaded or flushed."""

import contextlib
import dataclasses
import sys
from typing import Any

from ..unavailable import Unavailable, ValueUnavailable, noting_uses
from .base import Copier, Kind, by_name, extends

_STATE = "_sa_instance_state"
_NOT_LOADED = Unavailable("not loaded")


class Row(Kind):
    """A stored row is its class and primary key. One that is not saved yet is what it was given."""

    tag = "row"

    def matches(self, cls: type) -> bool:
        return getattr(cls, "_sa_class_manager", None) is not None

    def dump(self, value: Any) -> Any:
        held = vars(value)
        state = held[_STATE]
        if state.key is None:
            return _given(value, state)
        known = _primary_key(state) | held
        return {column.key: known.get(column.key, _NOT_LOADED) for column in state.mapper.column_attrs}

    def notes(self, value: Any) -> list[Any]:
        return [] if vars(value)[_STATE].key is None else ["stored"]

    def compared(self, value: Any, contents: bool) -> tuple[str, Any]:
        state = vars(value)[_STATE]
        if state.key is None:
            return super().compared(value, contents)
        columns = [self.dump(value)] if contents else []
        return f"row {type(value).__qualname__}", [*state.identity, state.identity_token, *columns]

    def required(self, value: Any) -> Any:
        return self.compared(value, False)[1]

    def copy(self, value: Any, copier: Copier) -> Any:
        """An argument is shared, so that a policy can read what is not loaded. A state leaves its session."""
        if not copier.everything:
            return value
        held = vars(value).copy()
        state = held.pop(_STATE)
        twin = copier.note(value, _blank(type(value)))
        related = state.mapper.relationships
        for name, item in held.items():
            if name not in related:
                vars(twin)[name] = copier(item)
        if state.key is not None:
            vars(twin).update(_primary_key(state) | vars(twin))
            _detach(twin, state.key)
        for name in held.keys() & related.keys():
            _relate(twin, name, held[name], copier)
        return twin

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        value = _blank(cls)
        mapper = vars(value)[_STATE].mapper
        for name, item in data.items():
            if name not in mapper.relationships and (name in mapper.column_attrs or name in _declared(cls)):
                vars(value)[name] = item
        if notes:
            _detach(value, mapper.identity_key_from_primary_key([vars(value)[name] for name in _key_names(mapper)]))
        for name in data.keys() & mapper.relationships.keys():
            _relate(value, name, dict.__getitem__(data, name), lambda row: row)
        return value


def _key_names(mapper: Any) -> list[str]:
    return [mapper.get_property_by_column(column).key for column in mapper.primary_key]


def _primary_key(state: Any) -> dict[str, Any]:
    return dict(zip(_key_names(state.mapper), state.identity, strict=True))


def _declared(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "__pydantic_fields__", ()))


def _given(value: Any, state: Any) -> dict[str, Any]:
    """Related rows count too: until a flush, `Payment(payee=ann)` has no column that says who is paid."""
    held, mapper = vars(value), state.mapper
    names = [*mapper.column_attrs.keys(), *mapper.relationships.keys(), *_declared(type(value))]
    given = {name: held[name] for name in names if name in held}
    if dataclasses.is_dataclass(value):  # its defaults stay on the class
        for name in [name for name in _declared(type(value)) if name not in given]:
            if name in mapper.relationships:
                given[name] = [] if mapper.relationships[name].uselist else None
            elif hasattr(value, name):
                given[name] = getattr(value, name)
    return given


def _blank(cls: Any) -> Any:
    cls._sa_class_manager.mapper.registry.configure(cascade=True)
    value = cls._sa_class_manager.new_instance()
    if hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct"):
        object.__setattr__(value, "__pydantic_fields_set__", set(cls.__pydantic_fields__))
        object.__setattr__(value, "__pydantic_extra__", None)
        object.__setattr__(value, "__pydantic_private__", None)
    return value


def _detach(value: Any, key: Any) -> None:
    """Make it a stored row of no session. Left alone, a column that it lacks would read as None."""
    state = vars(value)[_STATE]
    state.key, state.identity_token = key, key[2]
    for name in state.mapper.column_attrs.keys() - vars(value).keys():
        vars(value)[name] = Unavailable(f"{type(value).__qualname__}.{name} was not loaded")


def _relate(value: Any, name: str, related: Any, convert: Any) -> None:
    """Without the events that would change the rows on the other side."""
    if type(related) is Unavailable:
        vars(value)[name] = related
        return
    if vars(value)[_STATE].mapper.relationships[name].uselist:
        related = [convert(row) for row in (related.values() if isinstance(related, dict) else related)]
    else:
        related = convert(related)
    sys.modules["sqlalchemy.orm.attributes"].set_committed_value(value, name, related)


class ResultRow(Kind):
    """What a query for columns returns."""

    tag = "result_row"

    def matches(self, cls: type) -> bool:
        return extends(cls, "sqlalchemy.engine", "Row")

    def dump(self, value: Any) -> Any:
        names = value._fields
        return by_name(names if len(names) == len(value) else range(len(value)), value)

    def copy(self, value: Any, copier: Copier) -> Any:
        data = self.dump(value)
        copied = {name: copier(item) for name, item in data.items()}
        return value if all(copied[name] is data[name] for name in data) else self.load(type(value), copied)

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        return sys.modules["sqlalchemy.engine"].result_tuple(list(data))(list(data.values()))


def attribute(value: Any, name: str, *, load: bool) -> Any:
    """`getattr` for a template. A row is loaded only with `load`, and its session is never flushed."""
    if not Row().matches(type(value)):
        return getattr(value, name)
    state = vars(value)[_STATE]
    if state.key is not None and name not in vars(value):
        if name in (key := _primary_key(state)):
            return key[name]
        if not load:
            # A property may read any column or relationship, so it is run on a copy that cannot load.
            return _without_loading(value, name)
    with state.session.no_autoflush if state.session else contextlib.nullcontext():
        return getattr(value, name)


def _without_loading(value: Any, name: str) -> Any:
    state, twin = vars(value)[_STATE], _blank(type(value))
    vars(twin).update(_primary_key(state) | vars(value) | vars(twin))
    _detach(twin, state.key)
    try:
        with noting_uses() as uses:
            found = getattr(twin, name)
        if not uses and type(found) is not Unavailable:
            return found
    except (ValueUnavailable, sys.modules["sqlalchemy.exc"].SQLAlchemyError):
        pass
    raise AttributeError(f"{type(value).__qualname__}.{name} is not loaded")

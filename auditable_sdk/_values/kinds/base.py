"""What each entry in the table of types provides."""

import copy
import logging
from typing import Any, Protocol


class Copier(Protocol):
    """One copy in progress. With `everything` it is of a state, and otherwise of arguments."""

    everything: bool

    def __call__(self, part: Any, /) -> Any: ...

    def note(self, value: Any, twin: Any, /) -> Any:
        """Return the twin, having noted it before its parts are copied, so that a cycle finds it."""


class Kind:
    """How the values of some classes are recorded, compared, copied and restored."""

    tag: str  # stored in ledgers

    def matches(self, cls: type) -> bool:
        raise NotImplementedError

    def dump(self, value: Any) -> Any:
        """What is recorded, in simpler values. A field that cannot be read without an effect is `Unavailable`."""
        raise NotImplementedError

    def notes(self, value: Any) -> list[Any]:
        """JSON for `load`, which is stored beside the data and is not redacted."""
        return []

    def size(self, value: Any) -> int:
        """The number of items, where a dump could be too large to make."""
        return 0

    def compared(self, value: Any, contents: bool) -> tuple[str, Any]:
        """A label and the parts to digest: a dict if the label starts with a brace, or else a list."""
        name, data = type(value).__qualname__, self.dump(value)
        return (f"{{{name}", data) if type(data) is dict else (f"{self.tag} {name}", [data])

    def required(self, value: Any) -> Any:
        """The parts that must be recordable for the value to be."""
        return self.dump(value)

    def copy(self, value: Any, copier: Copier) -> Any:
        return value

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        return cls(data)

    def load_without_class(self, data: Any) -> Any:
        return data


def is_handle(cls: type) -> bool:
    """A client, connection, file, lock, logger or iterator: it changes by being used, and a copy would not be it."""
    uses = "__del__", "__enter__", "__aenter__", "__next__", "__anext__"
    return issubclass(cls, logging.Logger) or any(callable(getattr(cls, name, None)) for name in uses)


def is_secret_box(cls: type) -> bool:
    """Pydantic's SecretStr, and its like."""
    return hasattr(cls, "get_secret_value")


def with_copied(value: Any, attributes: dict[str, Any], copier: Copier) -> Any:
    """A shallow copy of the value, with copies of these attributes."""
    twin = copier.note(value, copy.copy(value))
    if twin is not value:
        for name, item in attributes.items():
            object.__setattr__(twin, name, copier(item))
    return twin


def attributes_of(value: Any) -> dict[str, Any]:
    """Everything in an object's `__dict__` and slots."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}

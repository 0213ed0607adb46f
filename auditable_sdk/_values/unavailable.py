"""Stand-ins for recorded values that were redacted, cut or never recordable.

A policy or a refund must not compute with "[redacted]" as if it were the real
thing. So using a stand-in raises, and the use is noted even if the callback swallows the error.
"""

from contextvars import ContextVar
from typing import Any, NoReturn

_uses: ContextVar[list[str] | None] = ContextVar("auditable_unavailable", default=None)


class ValueUnavailable(Exception):
    """A callback needed a value that the ledger does not hold."""


class noting_uses:
    def __enter__(self) -> list[str]:
        uses: list[str] = []
        self._token = _uses.set(uses)
        return uses

    def __exit__(self, *_: object) -> None:
        _uses.reset(self._token)


class Unavailable:
    __slots__ = ("_why",)

    def __init__(self, why: str) -> None:
        self._why = why

    def _refuse(self, *_: object) -> NoReturn:
        if (uses := _uses.get()) is not None:
            uses.append(self._why)
        raise ValueUnavailable(self._why)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"<unavailable: {self._why}>"

    def __deepcopy__(self, memo: object) -> "Unavailable":
        return self

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = _refuse
    __str__ = __format__ = __bytes__ = __fspath__ = __int__ = __float__ = __index__ = __round__ = _refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __setitem__ = __delitem__ = __call__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refuse


def required(value: Any) -> Any:
    if type(value) is Unavailable:
        value._refuse()
    return value


class Guarded(dict[Any, Any]):
    """A dict that holds a stand-in. Asking for that item raises, before C code can misread it."""

    def __getitem__(self, key: Any) -> Any:
        return required(super().__getitem__(key))

    def get(self, key: Any, default: Any = None, /) -> Any:
        return required(super().get(key, default))


def guarded(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return Guarded(mapping) if any(type(item) is Unavailable for item in mapping.values()) else mapping

"""A gated call's arguments: which are compared, which are recorded, and what callbacks are given."""

import contextlib
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from ..capture.codec import is_plain, unrecordable
from ..capture.copies import clone
from ..capture.fingerprint import fingerprint
from ..capture.instances import class_of
from ..capture.resources import Field, Unfillable
from .definition import Gate


class Arguments:
    """`given` holds the caller's own objects by parameter name, a method's `self` among them.

    `self`, a host's context and what the gate ignores are not compared, except for the fields that templates name.
    """

    def __init__(self, gate: Gate, given: dict[str, Any]) -> None:
        self._given, self._target, method = given, gate.target, gate.method
        self.instance = given[method.parameter] if method else None
        passed = {name: value for name, value in given.items() if name != method.parameter} if method else given
        values = _values(gate.fields, given)  # first, so that a column which a template loads is recorded too
        kept = gate.target.own(passed)
        own = clone(kept, everything=False)
        self._ordinary = {name: value for name, value in own.items() if name not in gate.ignore}
        self._named = {f: clone(v, everything=False) for f, v in values.items() if f.parameter not in self._ordinary}
        self.instance_fields = {f: v for f, v in self._named.items() if f.parameter not in passed}
        # Whether anything is left out that might tell two callers apart.
        self.is_partial = bool(gate.ignore) or _count(kept) < _count(passed)

        self.compared = self._ordinary | {field.text: value for field, value in self._named.items()}
        if method and method.parameter not in gate.ignore and (name := self.class_name) != method.owner:
            self.compared[method.parameter] = name
        self.recorded = own.copy()
        for name in dict.fromkeys(field.parameter for field in self._named):
            if name not in own or unrecordable(own[name]):
                paths = {field.path: value for field, value in self._named.items() if field.parameter == name}
                self.recorded[name] = _outline(given[name], paths)
        self.for_callbacks = self.recorded | passed | own
        # The function may change or expire a row, and the state after it must still be that of the same resources.
        self.for_templates = given | own | {f.text: clone(v, everything=False) for f, v in values.items() if f.path}

    @property
    def class_name(self) -> str | None:
        return None if self.instance is None else class_of(self.instance).__qualname__

    def fault(self) -> str | None:
        """Why this call cannot be told from another, if it cannot."""
        for name, value in self.compared.items():
            if kind := unrecordable(value):
                remedy = f'list it in ignore=["{name}"] if it does not decide the effect'
                return (
                    f"its argument {name} holds a {kind}, which cannot be recorded, so two calls could not be told "
                    f"apart. Call audit.register_type({kind}, dump=...), or "
                    + (remedy if name in self._ordinary else "name a field of it")
                )
        return None

    def changed(self) -> str | None:
        """The name of an argument that is no longer as it was captured, if there is one."""
        own = self._target.own(self._given)
        for name, then in self._ordinary.items():
            if _differs(own.get(name), then):
                return str(name)
        now = _values(self._named, self._given)
        return next((f.text for f, then in self._named.items() if f not in now or _differs(now[f], then)), None)


def _count(arguments: dict[str, Any]) -> int:
    """Counting what is inside `*args` and `**kwargs`."""
    return sum(1 + (len(value) if type(value) in (tuple, dict) else 0) for value in arguments.values())


def _values(fields: Iterable[Field], given: dict[str, Any]) -> dict[Field, Any]:
    found = {}
    for field in fields:
        with contextlib.suppress(Unfillable):  # filling its template says so
            found[field] = field.value(given)
    return found


def _outline(value: Any, paths: dict[tuple[str | int, ...], Any]) -> Any:
    """Something that has only these parts of the value, and gives them up in the same way."""
    if () in paths:
        return paths[()]
    parts = {}
    for step in dict.fromkeys(path[0] for path in paths):
        inner = {path[1:]: part for path, part in paths.items() if path[0] == step}
        parts[step] = _outline(Field("", "whole", (step,)).value({"whole": value}), inner)
    by_item = isinstance(value, Mapping) or not all(isinstance(step, str) for step in parts)
    return parts if by_item else SimpleNamespace(**{str(step): part for step, part in parts.items()})


def _differs(now: Any, then: Any) -> bool:
    if now is then:
        return False
    # A comparison with small plain data is bounded by it. With anything else it might never end.
    if is_plain(then):
        with contextlib.suppress(Exception):
            return bool(now != then)
    return fingerprint(now) != fingerprint(then)

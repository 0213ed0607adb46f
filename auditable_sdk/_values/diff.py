"""Say how two states differ. Works on captured values, so no secret reaches a message. No I/O."""

import json
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any

from auditable_ledger.tlog.record import Value

from .decode import Classes, restore
from .digest import fingerprint

Path = tuple[Any, ...]
MISSING: Any = type("Missing", (), {"__str__": lambda _: "absent"})()

_SHOWN = 5
_PLAIN = Classes()


def plain(value: Value) -> Any:
    return restore(value.json, value.marks, _PLAIN, strict=False)


def same(old: Any, new: Any) -> bool:
    if type(old) is type(new) is float:
        return math.isclose(old, new, abs_tol=1e-9, rel_tol=1e-12) or (old != old and new != new)
    try:
        return bool(old == new) or (old != old and new != new)
    except (ArithmeticError, TypeError, ValueError):  # a signalling NaN, or an array
        return fingerprint(old) == fingerprint(new)


def as_number(value: Any) -> Decimal | None:
    number = Decimal(str(value) if type(value) is float else value) if type(value) in (int, float, Decimal) else None
    return number if number is not None and number.is_finite() else None


def differences(old: Any, new: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, MISSING), new.get(key, MISSING), (*path, key))
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, path=(*path, index))
    elif not same(old, new):
        yield path, old, new


def value_at(value: Any, path: Path) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return MISSING
    return value


def _shown(value: Any) -> str:
    try:
        structured = isinstance(value, dict | list | tuple) or value == ""
        text = json.dumps(value, default=str, ensure_ascii=False) if structured else str(value)
    except (TypeError, ValueError, ArithmeticError):
        text = f"a {type(value).__name__}"
    return text if len(text) <= 80 else text[:77] + "..."


def describe_changes(resources: Mapping[str, str], old: Mapping[str, Value], new: Mapping[str, Value]) -> str:
    """Such as "budget/ops: remaining was 5000.00, is 1200.00". Empty if nothing changed."""
    sentences = []
    for alias, resource in resources.items():
        if alias in old and alias in new:
            found = list(islice(differences(plain(old[alias]), plain(new[alias])), _SHOWN + 1))
            for path, was, now in found[:_SHOWN]:
                field = ".".join(map(_shown, path))
                sentences.append(f"{resource}: {field + ' ' if field else ''}was {_shown(was)}, is {_shown(now)}")
            if len(found) > _SHOWN:
                sentences.append(f"{resource}: more has changed")
    return "; ".join(dict.fromkeys(sentences))

"""Set the states of one resource side by side, field by field. No I/O."""

import json
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from ..._values.diff import MISSING, Path, differences
from .model import Comparison, Field

MOST_CHANGED = 50
MOST_UNCHANGED = 8
_LONGEST = 200
_LEAD = 40  # characters kept ahead of the place where two long values part
_OWN_DOING = "after", "rewound"


def compare(
    resource: str, states: Mapping[str, Any], seen_at: str | None = None, age: float | None = None
) -> Comparison:
    """`states` holds the resource's state by moment, oldest first. The moments may have any names."""
    moments = list(states)
    judged = [(i - 1, i) for i, moment in enumerate(moments) if i and moment not in _OWN_DOING]
    found: dict[bool, list[Field]] = {True: [], False: []}
    more = {True: 0, False: 0}
    for path, values in _leaves(list(states.values()), ()) if states else ():
        changed = any(_differ(values[a], values[b]) for a, b in judged)
        if len(found[changed]) < (MOST_CHANGED if changed else MOST_UNCHANGED):
            texts = dict(zip(moments, _texts(values), strict=True))
            found[changed].append(Field(".".join(map(str, path)), texts, changed))
        else:
            more[changed] += 1
    fields = found[True] + found[False]
    return Comparison(resource, moments, fields, bool(found[True]), more[True], more[False], seen_at, age)


def _differ(old: Any, new: Any) -> bool:
    return next(differences(old, new), None) is not None


def _leaves(values: list[Any], path: Path) -> Iterator[tuple[Path, list[Any]]]:
    present = [value for value in values if value is not MISSING]
    if all(isinstance(value, dict) for value in present) and any(present):
        for key in dict.fromkeys(key for value in present for key in value):
            yield from _leaves([v if v is MISSING else v.get(key, MISSING) for v in values], (*path, key))
    elif all(isinstance(value, list | tuple) for value in present) and any(map(_is_nested_or_long, present)):
        for index in range(max(map(len, present))):
            yield from _leaves(
                [MISSING if v is MISSING or index >= len(v) else v[index] for v in values], (*path, index)
            )
    else:
        yield path, values


def _is_nested_or_long(items: Any) -> bool:
    return len(items) > MOST_UNCHANGED or any(isinstance(item, dict | list | tuple) for item in items)


def _texts(values: list[Any]) -> list[str | None]:
    """Values that differ never read alike: text is quoted beside other types, and a cut keeps the difference."""
    bare = all(isinstance(value, str) and value and value == value.strip() for value in values)
    texts = [None if value is MISSING else value if bare else as_text(value) for value in values]
    whole = [text for text in texts if text is not None]
    parting = min((_parting(a, b) for a, b in pairwise(whole) if a != b), default=0)
    start = parting - _LEAD if parting > _LONGEST - _LEAD else 0
    return [text if text is None else shortened("..." * bool(start) + text[start:]) for text in texts]


def _parting(a: str, b: str) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def as_text(value: Any) -> str:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if value is None or isinstance(value, str | bool | dict | list | tuple):
        try:
            return json.dumps(value, default=str, ensure_ascii=False)
        except (TypeError, ValueError):  # keys that JSON lacks
            return str(value)
    try:
        return str(value)
    except ValueError:
        return "a number too long to show"


def shortened(text: str, longest: int = _LONGEST) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."

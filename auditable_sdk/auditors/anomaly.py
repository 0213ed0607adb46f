"""Tell whether a state is like those seen before, with a PyOD detector.

A state becomes a row of numbers, field by field. Numbers and the lengths of lists are standardised. Text that repeats,
such as a status, is a category. Ids, times, the items of lists and fields that no fitted state had are not looked at.
"""

import enum
import math
import numbers
import threading
from collections import Counter, defaultdict
from decimal import Decimal
from typing import Any, NamedTuple

from .. import extras
from .._values import kinds
from .._values.unavailable import Unavailable, required

with extras.needs("anomaly"):
    import numpy as np
    from pyod.models.knn import KNN

FEWEST_STATES = 20
_DEEPEST = 8
_MOST_FIELDS = 2000
_MOST_CATEGORIES = 20
_FARTHEST = 1e6  # standard deviations; keeps the detector's arithmetic finite
_UNSEEN = 10.0  # how far out a category lies that no fitted state had
_ABSENT, _NUMBER, _OTHER = "absent", "number", "other"


class Place(NamedTuple):
    """`score` is 0 for a typical state and 1 at the threshold. `fields` are the most unusual."""

    score: float
    is_outside: bool
    fields: list[str]


def _fields(state: Any) -> dict[str, Any]:
    """By path: a float, a category's text, or a stand-in for a value that the ledger lacks."""
    found: dict[str, Any] = {}
    pending = [("", state, 0)]
    for path, value, depth in pending:
        kind = None if type(value) is Unavailable else kinds.kind_of(type(value))
        parts = kinds.fields_of(value, kind) or None if kind else kinds.as_dict(value)
        if parts is None or depth >= _DEEPEST:
            found[path or "its value"] = _plain(value)
        else:
            room = list(parts.items())[: max(_MOST_FIELDS - len(pending), 0)]
            pending += [(f"{path}.{name}" if path else str(name), part, depth + 1) for name, part in room]
    return found


def _plain(value: Any) -> Any:
    if type(value) is Unavailable:
        return value
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or isinstance(value, bool | np.bool_ | str):
        return f"={value}"
    if isinstance(value, list | tuple | set | frozenset):
        return float(len(value))
    if isinstance(value, numbers.Real | Decimal):
        try:
            return float(value) if abs(float(value)) < 1e150 else "not finite"
        except (OverflowError, ValueError):
            return "not finite"
    return _OTHER


class _Field:
    """How one field becomes columns: its number, if it has one, and a column for each kind of value."""

    def __init__(self, values: list[Any], states: int) -> None:
        figures = np.array([value for value in values if isinstance(value, float)])
        self.centre = float(np.median(figures)) if figures.size else None
        # Any change to a field that never varied is far out.
        self.spread = float(figures.std()) if figures.size and np.ptp(figures) else 1e-9 * (abs(self.centre or 0) or 1)
        texts = Counter(value for value in values if isinstance(value, str))
        self.is_category = len(texts) <= min(_MOST_CATEGORIES, max(texts.total() / 2, 1))
        seen = {self._kind(value) for value in values} | ({_ABSENT} if len(values) < states else set())
        self.kinds = sorted(seen)

    def _kind(self, value: Any) -> str:
        if isinstance(value, float):
            return _NUMBER
        return str(value) if self.is_category or value in (_ABSENT, "not finite", "=None") else _OTHER

    def columns(self, value: Any) -> list[float]:
        kind = self._kind(required(value))
        row = [float(kind == known) for known in self.kinds] + [0.0 if kind in self.kinds else _UNSEEN]
        if self.centre is not None:
            offset = (value - self.centre) / self.spread if kind == _NUMBER else 0.0
            row.append(max(-_FARTHEST, min(offset, _FARTHEST)))
        return row


class Envelope:
    def __init__(self, states: list[Any], detector: Any, false_alarms: float) -> None:
        if len(states) < FEWEST_STATES:
            raise ValueError(f"fitting needs at least {FEWEST_STATES} normal states, and was given {len(states)}.")
        if not 0 < false_alarms < 0.5:
            raise ValueError(f"false_alarms={false_alarms!r} must be a share between 0 and 0.5, such as 0.01.")
        if detector is not None and (isinstance(detector, type) or not hasattr(detector, "decision_function")):
            raise TypeError("detector must be a PyOD detector, as in detector=IForest().")
        flat = [_fields(state) for state in states]
        values = defaultdict(list)
        for fields in flat:
            for path, value in fields.items():
                values[path].append(value)
        common = sorted(values, key=lambda path: -len(values[path]))[:_MOST_FIELDS]
        self._fields = {
            path: _Field(values[path], len(states))
            for path in common
            if len(values[path]) > 1 and not any(type(value) is Unavailable for value in values[path])
        }
        if not self._fields:
            raise ValueError("these states have no field in common, so there is nothing to fit.")
        matrix = np.array([np.concatenate(self._row(fields)) for fields in flat])
        self._typical = matrix.mean(axis=0)
        self._detector = KNN() if detector is None else detector
        self._detector.fit(matrix)
        self._lock = threading.Lock()  # some detectors keep their working on themselves
        self.name = type(self._detector).__name__
        scores = np.sort(self._detector.decision_scores_)
        if not np.isfinite(scores).all():
            raise ValueError(f"{self.name} gave these states no finite scores. Try another detector.")
        self._median = float(np.median(scores))
        # A new normal state outscores the k-th highest of n with a chance of k / (n + 1).
        self._threshold = float(scores[-max(1, math.floor(false_alarms * (len(scores) + 1)))])

    def _row(self, fields: dict[str, Any]) -> list[list[float]]:
        return [field.columns(fields.get(path, _ABSENT)) for path, field in self._fields.items()]

    def place(self, state: Any) -> Place:
        parts = self._row(_fields(state))
        row = np.concatenate(parts)
        with self._lock:
            raw = float(self._detector.decision_function(row[None, :])[0])
        is_outside = not raw <= self._threshold + 1e-6
        width = self._threshold - self._median
        score = 1.0 if is_outside else min(max(raw - self._median, 0.0) / width, 1.0) if width > 0 else 0.0
        offsets = np.split(np.abs(row - self._typical), np.cumsum([len(part) for part in parts])[:-1])
        ranked = sorted(zip((-float(offset.max()) for offset in offsets), self._fields, strict=True))[:3]
        return Place(score, is_outside, [path for offset, path in ranked if offset <= ranked[0][0] / 2])

"""The data span: is the state behind a decision fresh, and is it like the states seen before?"""

import math
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from auditable_ledger import clock, queries

from .._config import settings
from .._config.settings import Duration, query, seconds
from .._gate import journal
from .._gate.recorded import Recorded
from .facts import Facts
from .spans import Auditor, Report

if TYPE_CHECKING:
    from .anomaly import Envelope

_CLOCK_SKEW = 60
_MOST_FITTED = 10_000


class DataAuditor(Auditor):
    """Flags `stale`, `unknown_age` and, once fitted, `anomalous`. With `max_age=None`, age is not checked."""

    span = "data"

    def __init__(self, max_age: Duration | None = "24h") -> None:
        self.max_age = None if max_age is None else seconds(max_age, "max_age")
        if self.max_age == 0:
            raise ValueError("max_age=0 would flag every read. Give a duration, or None to check no age.")
        self._envelope: Envelope | None = None

    def __repr__(self) -> str:
        fitted = f", detector={self._envelope.name}" if self._envelope else ""
        return f"DataAuditor(max_age={self.max_age}{fitted})"

    def fit(self, states: Iterable[Any], *, detector: Any = None, false_alarms: float = 0.01) -> Self:
        """Learn what normal states look like. Needs the `anomaly` extra.

        detector: an unfitted PyOD detector. The default goes by the distance to the nearest states.
        false_alarms: the share of normal states that may be flagged.
        """
        from .anomaly import Envelope

        if isinstance(states, Mapping | str):
            raise TypeError("fit() takes a list of states. For a gate's recorded states, use fit_gate(name).")
        self._envelope = Envelope(list(states), detector, false_alarms)
        return self

    def fit_gate(self, gate: str, *, detector: Any = None, false_alarms: float = 0.01) -> Self:
        """Fit to the states on which the named gate's latest committed actions ran."""
        ids = [row["action_id"] for row in query(queries.actions.LATEST_COMMITTED, [gate, _MOST_FITTED])]
        if not ids:
            raise ValueError(f"the ledger has no committed action of a gate called {gate!r}. See the `actions` table.")
        with journal.reaching_ledger():
            states = [Recorded(stored).action.before for stored in settings.client().load(ids) if stored.intent]
        return self.fit(states, detector=detector, false_alarms=false_alarms)

    def assess(self, state: Any = None, *, captured_at: datetime | str | float | None = None) -> Report:
        """`captured_at` is when `state` was read: a time with a zone, or seconds since the epoch."""
        return self._assess(state, {"the state": None if captured_at is None else _age(captured_at)})

    def _judge(self, facts: Facts) -> Report:
        return self._assess(facts.state, facts.ages)

    def _assess(self, state: Any, ages: Mapping[str, float | None]) -> Report:
        flag, score, reason = self._freshness(ages)
        evidence: dict[str, Any] = {"ages": dict(ages), "max_age": self.max_age}
        if self._envelope:
            found = self._envelope.place(state)
            evidence |= {"anomaly_score": found.score, "unusual": found.fields}
            score = max(score, found.score)
            if found.is_outside:
                unlike = f"the state is unlike those fitted, most of all in {', '.join(found.fields)}"
                flag, reason = ("anomalous", unlike) if flag == "ok" else (flag, f"{reason}, and {unlike}")
            elif flag == "ok":
                reason += ", and the state is like those fitted"
        return self._report(flag, score, reason, **evidence)

    def _freshness(self, ages: Mapping[str, float | None]) -> tuple[str, float, str]:
        if self.max_age is None or not ages:
            return "ok", 0.0, "no age is checked"
        known = {name: max(age, 0.0) for name, age in ages.items() if age is not None}
        if unknown := [name for name in ages if name not in known]:
            return "unknown_age", 1.0, f"no read of {', '.join(unknown)} is known"
        oldest = max(known, key=known.__getitem__)
        is_stale = known[oldest] > self.max_age
        limit = f"{'over' if is_stale else 'within'} the limit of {_spelled(self.max_age)}"
        reason = f"the read of {oldest} was {_spelled(known[oldest])} old, {limit}"
        return "stale" if is_stale else "ok", min(known[oldest] / self.max_age, 1.0), reason


def _age(captured_at: datetime | str | float) -> float:
    moment: object = captured_at
    if isinstance(moment, str):
        try:
            moment = datetime.fromisoformat(moment.strip())
        except ValueError:
            raise ValueError(f"captured_at={captured_at!r} is not an ISO 8601 time.") from None
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise ValueError(f"captured_at={captured_at!r} has no time zone. Give one, as datetime.now(UTC) does.")
        moment = moment.timestamp()
    if isinstance(moment, bool) or not isinstance(moment, int | float) or not math.isfinite(moment):
        raise ValueError(f"captured_at={captured_at!r} is not a time. Give a datetime, or seconds since the epoch.")
    age = datetime.fromisoformat(clock.now()).timestamp() - moment
    if age < -_CLOCK_SKEW:
        raise ValueError(f"captured_at={captured_at!r} is in the future. A number counts seconds, not milliseconds.")
    return age


def _spelled(duration: float) -> str:
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "m")) if duration >= pair[0]), (1, "s"))
    return f"{round(duration / size, 3):g}{unit}"

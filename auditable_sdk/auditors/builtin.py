"""The three span auditors: is the data fresh and usual, is the model trusted, and is the cost within its caps?

It checks what was stated. It cannot tell whether the statement is true.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Self

from auditable_ledger import clock, queries

from .._config import settings
from .._config.settings import Duration, query, seconds
from .._gate import journal
from .._gate.recorded import Recorded
from .spans import Auditor, Facts, Report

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


Trusted = str | Collection[str] | Callable[[str], bool] | None


class _Trust:
    def __init__(self, given: Trusted, name: str) -> None:
        self._test = given if callable(given) else None
        self._patterns: list[str] | None = None
        if given is not None and not callable(given):
            patterns = [given] if isinstance(given, str) or not isinstance(given, Collection) else list(given)
            if not all(isinstance(pattern, str) for pattern in patterns):
                raise TypeError(f'{name} takes patterns, such as ["policy/*"], or a function of the text.')
            self._patterns = sorted(patterns)

    def __repr__(self) -> str:
        return getattr(self._test, "__qualname__", type(self._test).__name__) if self._test else repr(self._patterns)

    def covers(self, text: str) -> bool:
        if self._patterns is not None:
            return any(fnmatchcase(text, pattern) for pattern in self._patterns)
        answer = self._test(text) if self._test else True
        if hasattr(answer, "__await__"):  # which would be true, whatever it came to
            getattr(answer, "close", bool)()
            raise TypeError(f"{self!r} must answer at once. Give a function that is not async.")
        return bool(answer)


class ModelAuditor(Auditor):
    """Flags `no_decision`, `untrusted_model`, `no_basis` and `untrusted_basis`.

    Each setting is a list of patterns, in which `*` stands for any text, or a function of the text. None trusts any.
    """

    span = "model"

    def __init__(self, *, trusted_models: Trusted = None, trusted_bases: Trusted = None) -> None:
        self._models = _Trust(trusted_models, "trusted_models")
        self._bases = _Trust(trusted_bases, "trusted_bases")

    def __repr__(self) -> str:
        return f"ModelAuditor(trusted_models={self._models!r}, trusted_bases={self._bases!r})"

    def assess(self, *, model: str | None = None, basis: str | None = None) -> Report:
        if not (isinstance(model, str | None) and isinstance(basis, str | None)):
            raise TypeError("model and basis are text, or None.")
        stated, name = (basis or "").strip(), model or "an unnamed model"
        faults = {}
        if not self._models.covers(model or ""):
            faults["untrusted_model"] = f"{name} is not a trusted model"
        if not stated:
            faults["no_basis"] = f"{name} stated no basis"
        elif not self._bases.covers(stated):
            faults["untrusted_basis"] = f"the basis that {name} stated is not a trusted one"
        reason = ", and ".join(faults.values()) or f"{name} stated its basis"
        return self._report(next(iter(faults), "ok"), len(faults) / 2, reason, model=model, basis=basis)

    def _judge(self, facts: Facts) -> Report:
        if facts.decision is None:
            return self._report("no_decision", 1.0, "the run had recorded no decision", model=None, basis=None)
        return self.assess(model=facts.decision.model, basis=facts.decision.basis)


Amount = Decimal | float | str


def _amount(value: object) -> Decimal | None:
    try:
        amount = Decimal(str(value))
    except (InvalidOperation, ValueError):
        return None
    return amount if amount.is_finite() and abs(amount.adjusted()) < 300 else None


def _setting(value: Amount, name: str) -> Decimal:
    amount = _amount(value)
    if amount is None or amount < 0:
        raise ValueError(f"{name}={value!r} must be a number, and not negative.")
    return amount


class HarnessAuditor(Auditor):
    """Flags `over_cap`, `over_run_cap` and `unknown_cost`. A negative cost counts by its size.

    cost_cap: the most that one action may cost.
    run_cap: the most that a run's actions may cost together.
    """

    span = "harness"

    def __init__(self, cost_cap: Amount | None = None, *, run_cap: Amount | None = None) -> None:
        if cost_cap is None and run_cap is None:
            raise ValueError("with no cap, HarnessAuditor would pass everything. Give cost_cap, run_cap or both.")
        self.cost_cap = None if cost_cap is None else _setting(cost_cap, "cost_cap")
        self.run_cap = None if run_cap is None else _setting(run_cap, "run_cap")

    def __repr__(self) -> str:
        caps = [cap if cap is None else f"{cap.normalize():f}" for cap in (self.cost_cap, self.run_cap)]
        return f"HarnessAuditor(cost_cap={caps[0]}, run_cap={caps[1]})"

    def assess(self, cost: Amount | None, *, spent: Amount = 0) -> Report:
        """`spent` is what the run has cost so far."""
        amount, before = _amount(cost), _setting(spent, "spent")
        evidence = {"cost": amount, "spent": before, "cost_cap": self.cost_cap, "run_cap": self.run_cap}
        evidence_as_numbers = {name: None if value is None else float(value) for name, value in evidence.items()}
        if amount is None:
            reason = "no cost is given: a gate names it with cost=" if cost is None else "the cost is not a number"
            return self._report("unknown_cost", 1.0, reason, **evidence_as_numbers)
        flag, score, reasons = "ok", 0.0, list[str]()
        for name, what, total, cap in (
            ("over_run_cap", "the run's total of", before + abs(amount), self.run_cap),
            ("over_cap", "the cost of", abs(amount), self.cost_cap),
        ):
            if cap is not None:
                flag = name if total > cap else flag
                score = max(score, 1.0 if total > cap else float(total / (cap or 1)))
                reasons.insert(0, f"{what} {total:f} is {'over' if total > cap else 'within'} the cap of {cap:f}")
        return self._report(flag, score, ", and ".join(reasons), **evidence_as_numbers)

    def _judge(self, facts: Facts) -> Report:
        return self.assess(facts.cost, spent=0 if self.run_cap is None else facts.spent())

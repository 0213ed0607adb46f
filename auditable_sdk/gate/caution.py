"""Reasons to ask a person rather than reverse a condemned action."""

import enum
from collections.abc import Sequence

from auditable_ledger import clock
from auditable_ledger.record import Value

from . import journal
from .changes import MISSING, differences, plain, value_at
from .planning import Planner, is_shadow
from .recorded import Moment, Recorded
from .verdicts import Answer, ask
from .world import NeedsPerson, NotYet, Obstacle, gate_of, rewound

_UNCERTAIN = "running", "in_doubt", "compensating", "compensation_failed"


class Shown(enum.Enum):
    YES = enum.auto()
    NO = enum.auto()
    UNCLEAR = enum.auto()


def is_shown(before: Value, expected: Value, now: Value | None) -> Shown:
    """Whether one resource shows a compensation, going by the fields that its rewind changes."""
    changes = list(differences(plain(before), plain(expected)))
    current = MISSING if now is None else plain(now)
    if not any(any(differences(value_at(current, path), new)) for path, _, new in changes):
        return Shown.YES
    if not any(any(differences(value_at(current, path), old)) for path, old, _ in changes):
        return Shown.NO
    return Shown.UNCLEAR


def not_yet_shown(moments: dict[str, Moment], now: Moment) -> dict[str, Moment]:
    """`before` and `expected`, less the resources that show the compensation. Empty once they all do."""
    before, expected = moments.get("before", {}), moments.get("expected", {})
    left = [alias for alias in before if is_shown(before[alias], expected[alias], now.get(alias)) is not Shown.YES]
    return {name: {alias: moments[name][alias] for alias in left} for name in ("before", "expected")} if left else {}


def is_unconfirmed(recorded: Recorded) -> bool:
    """A compensation's record keeps what was expected of it until the source agrees, or a watch has passed."""
    stored = recorded.stored
    expected = stored.status == "compensated" and "expected" in recorded.compensation_moments
    return expected and (stored.watch_until or "") > clock.now()


async def check(planner: Planner, recorded: Recorded, unsettled: Sequence[Recorded]) -> None:
    """Raise an Obstacle unless it is safe to compensate. `unsettled` holds the group's uncommitted writers."""
    if gate_of(recorded).compensate is None:
        raise NeedsPerson("the gate has no compensate")
    if recorded.stored.rejected:
        return
    if "lacked" in recorded.compensation_moments:
        raise NeedsPerson("compensate needs a value that is not in the ledger")
    resources = set(recorded.reads.values())
    nearby = [other for other in unsettled if resources.intersection(other.writes) and not other.stored.shadow]
    await _check_open_questions(planner, recorded, nearby)
    for other in nearby:
        if other.stored.status in _UNCERTAIN:
            raise NeedsPerson(f"{other.stored.gate} ({other.id}) is in the way, and is {other.stored.status}")
    _check_nesting(recorded, [*planner.standing, *unsettled])
    await _check_compensations(planner, recorded, [other for other in nearby if is_unconfirmed(other)])
    await _check_history(planner, recorded)


async def _check_open_questions(planner: Planner, recorded: Recorded, nearby: Sequence[Recorded]) -> None:
    """A refund that failed, or an older action that could not be judged, may be the one to reverse instead."""
    resources = set(recorded.reads.values())
    older = [other for other in planner.unjudged if other.stored.seq < recorded.stored.seq and not is_shadow(other)]
    others = [other for other in older if resources.intersection(other.writes) and other.gate]
    others += [other for other in nearby if other.stored.status == "compensation_failed"]
    others.sort(key=lambda other: -other.stored.seq)
    if others and await planner.would_stand_without(recorded, others):
        raise NotYet(f"it stands or falls with {others[0].stored.gate} ({others[0].id}), which is not yet decided")


def _check_nesting(recorded: Recorded, others: Sequence[Recorded]) -> None:
    """A watched gate inside another may be the same effect, which two compensations would reverse twice."""
    for other in others:
        nested = other.id in recorded.detail.within or recorded.id in other.detail.within
        if nested and other.gate and other.gate.watch and not set(other.writes).isdisjoint(recorded.writes):
            raise NeedsPerson(f"it is nested with {other.stored.gate} ({other.id}), which may be the same effect")


async def _check_compensations(planner: Planner, recorded: Recorded, earlier: list[Recorded]) -> None:
    if not earlier:
        return
    state = journal.captured(await planner.live.state(recorded), [])
    now = {resource: state[alias] for alias, resource in recorded.reads.items()}
    unclear = []
    for other in earlier:
        before, expected = other.compensation_moments["before"], other.compensation_moments["expected"]
        shown = {is_shown(before[a], expected[a], now[other.reads[a]]) for a in before if other.reads[a] in now}
        if Shown.NO in shown:
            raise NeedsPerson(f"the source does not yet show the compensation of {other.id}")
        if Shown.UNCLEAR in shown:
            unclear.append(other)
    try:
        may_stand = bool(unclear) and await planner.would_stand_without(recorded, unclear[::-1])
    except Obstacle:
        may_stand = True
    if may_stand:
        raise NeedsPerson(f"the source may not yet show the compensation of {unclear[0].id}")


async def _check_history(planner: Planner, recorded: Recorded) -> None:
    """The action must still pass on the world as it was. If not, it is not the world that changed."""
    action, moments = recorded.action, recorded.moments
    states = {"today's policy fails on the state in which it ran, so the policy changed": action.before}
    # With a rewind, the effect is declared; a reading that is late or missing can add nothing to that.
    if recorded.reads and not (gate_of(recorded).rewind and ("late" in moments or "after" not in moments)):
        fault = "the policy fails on the state just after it ran, once rewound, so it has an undeclared effect"
        states[fault] = await rewound(planner.runner, recorded, action.after, [])
    for fault, state in states.items():
        opinion = await ask(planner.runner, planner.policy(recorded), state, action, [])
        if opinion.answer is Answer.FAILS:
            raise NeedsPerson(f"{fault} ({opinion.reason})")
        if opinion.answer is not Answer.HOLDS and not (opinion.answer is Answer.UNDECIDABLE and action.approved_by):
            raise NeedsPerson(f"it cannot be judged on the state in which it ran: {opinion.reason}")

"""Decide which committed actions no longer stand, and whether it is safe to reverse them. Acts on nothing.

Going oldest first, an action is condemned only if it fails twice. First on live
state rewound past itself and those just condemned: could it be made today? Then on
that state rewound past every later action too: would it have passed in its turn?
Where the first test passes, as it does while nothing has moved, the second is never prepared.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from auditable_ledger import clock, states
from auditable_ledger.ipc import protocol
from auditable_ledger.ipc.protocol import Summary
from auditable_ledger.tlog.record import Value

from .._config import settings
from .._gate import approvals, definition, scope
from .._gate.action import Moment, Policy, State, Verdict, captured
from .._gate.policy import Answer, Opinion, joined, verdict_for_failure
from .._gate.recorded import Recorded, load
from .._gate.runner import Runner
from .._values.diff import MISSING, describe_changes, differences, plain, value_at
from .rewind import Live, NeedsPerson, NotYet, Obstacle, Outage, World, gate_of


@dataclass
class Group:
    members: list[Summary]

    @property
    def leases(self) -> dict[str, str]:
        return {scope.on_resource(name): name for member in self.members for name in (*member.reads, *member.writes)}

    @property
    def lease_timeout(self) -> float:
        gates = [definition.registry.get(member.gate) for member in self.members]
        return min((gate.lease_timeout for gate in gates if gate), default=0)

    async def load(self, runner: Runner) -> list[Recorded]:
        """The members, and the other actions that wrote what they read, oldest first."""
        reads = sorted({name for member in self.members for name in member.reads})
        question = protocol.Writers(reads, min(member.seq for member in self.members), clock.now())
        writers = await runner.blocking(settings.client().ask, question, list[Summary]) if reads else []
        # A gated call inside a compensation only cancels an effect that is no longer counted.
        others = [writer for writer in writers if writer.undoes is None]
        found = await load(runner, list(dict.fromkeys(summary.id for summary in (*self.members, *others))))
        return sorted(found, key=lambda recorded: recorded.stored.seq)


def connected(summaries: Sequence[Summary]) -> list[Group]:
    """Groups with no resource in common; the one with the newest action comes first."""
    leaders = list(range(len(summaries)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_on: dict[str, int] = {}
    for index, summary in enumerate(summaries):
        for name in (*summary.reads, *summary.writes):
            leaders[leader(index)] = leader(first_on.setdefault(name, index))
    groups: dict[int, Group] = {}
    for index, summary in enumerate(summaries):
        groups.setdefault(leader(index), Group([])).members.append(summary)
    return sorted(groups.values(), key=lambda group: -max(member.seq for member in group.members))


async def needing_attention(runner: Runner, now: str) -> list[Summary]:
    return await runner.blocking(settings.client().ask, protocol.Attention(now), list[Summary])


@dataclass(frozen=True)
class Ruling:
    recorded: Recorded
    verdict: Verdict
    reason: str
    outage: bool = False

    @property
    def condemned(self) -> bool:
        return self.verdict in (Verdict.ROLLBACK, Verdict.BLOCK)


def is_shadow(recorded: Recorded) -> bool:
    """It ran in shadow mode, or its gate has since been switched to it. Either way nothing reverses it."""
    return recorded.stored.shadow or (recorded.gate is not None and recorded.gate.shadow)


class Planner:
    def __init__(
        self,
        runner: Runner,
        live: Live,
        standing: Sequence[Recorded],
        policies: dict[str, Policy] | None = None,
    ) -> None:
        """`standing` is every committed action that matters, oldest first. `policies` overrides by action id."""
        self.runner = runner
        self.live = live
        self.standing = standing
        self._policies = policies or {}
        self._before_later: dict[str, World] | None = None
        self.unjudged: list[Recorded] = []
        self._condemned: dict[str, list[Recorded]] = {}

    def policy(self, recorded: Recorded) -> Policy:
        return self._policies.get(recorded.id) or gate_of(recorded).policy

    async def rulings(self, watched: set[str]) -> list[Ruling]:
        rulings = []
        for recorded in self.standing:
            if recorded.id in watched:
                try:
                    ruling = await self._rule(recorded)
                except Obstacle as obstacle:
                    ruling = Ruling(recorded, Verdict.HUMAN_REVIEW, str(obstacle), isinstance(obstacle, Outage))
                    self.unjudged.append(recorded)
                if ruling.condemned:
                    for resource in {*recorded.reads.values(), *recorded.writes}:
                        self._condemned.setdefault(resource, []).append(recorded)
                rulings.append(ruling)
        return rulings

    async def _rule(self, recorded: Recorded) -> Ruling:
        gate_of(recorded)
        if recorded.stored.rejected:
            return Ruling(recorded, Verdict.ROLLBACK, "a person rejected it")
        today, state = await self._test(recorded, World(self.live))
        if today.answer is Answer.HOLDS:
            return Ruling(recorded, Verdict.ALLOW, today.reason)
        if recorded.stored.entangled:
            raise NeedsPerson(joined(today.reason, "an action in the way was erased, and cannot be rewound"))
        in_turn, _ = await self._test(recorded, await self._without_later(recorded))
        if in_turn.answer is Answer.HOLDS:
            return Ruling(recorded, Verdict.ALLOW, in_turn.reason)
        for opinion in today, in_turn:
            if opinion.answer is Answer.UNDECIDABLE:
                raise NeedsPerson(opinion.reason)
        verdict = await verdict_for_failure(self.runner, self.policy(recorded), recorded.action)
        changes = describe_changes(recorded.reads, recorded.judged_on, captured(state))
        own_effect = changes and gate_of(recorded).rewind
        return Ruling(
            recorded,
            verdict,
            joined(today.reason, f"{changes} without this action" if own_effect else changes),
        )

    async def _test(self, recorded: Recorded, world: World) -> tuple[Opinion, State]:
        await world.take_out_own(recorded)
        earlier = {c.id: c for resource in recorded.reads.values() for c in self._condemned.get(resource, ())}
        for other in sorted(earlier.values(), key=lambda c: -c.stored.seq):
            if other.stored.seq < recorded.stored.seq and (is_shadow(recorded) or not is_shadow(other)):
                await world.take_out(other)
        state = await world.state(recorded)
        opinion = await self.live.ask(self.policy(recorded), state, recorded)
        if opinion.answer is Answer.CRASHED:
            raise Outage(opinion.reason)
        if opinion.answer is Answer.UNDECIDABLE and (by := recorded.stored.approved_by):
            now, bound = captured(state), approvals.bound(recorded.reads, recorded.writes)
            moved = describe_changes(bound, recorded.moments["before"], now)
            if not (moved or approvals.still_open(recorded, opinion, now)):
                opinion = Opinion(Answer.HOLDS, f"the state is still what {by} approved")
        return opinion, state

    async def _without_later(self, recorded: Recorded) -> World:
        if self._before_later is None:
            self._before_later = {}
            world = World(self.live)
            for other in reversed(self.standing):
                self._before_later[other.id] = world.part(other.reads.values())
                await world.take_out(other)
        return self._before_later[recorded.id].part(recorded.reads.values())

    async def would_stand_without(self, recorded: Recorded, others: Sequence[Recorded]) -> bool:
        """Whether taking out these effects too might save a condemned action."""
        for world in World(self.live), await self._without_later(recorded):
            for other in others:
                await world.take_out(other)
            if (await self._test(recorded, world))[0].answer is not Answer.FAILS:
                return True
        return False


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
        if other.stored.status in states.UNCERTAIN:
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
    state = captured(await planner.live.state(recorded))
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
    tests = {"today's policy fails on the state in which it ran, so the policy changed": action.before}
    # With a rewind, the effect is declared; a reading that is late or missing can add nothing to that.
    if recorded.reads and not (gate_of(recorded).rewind and ("late" in moments or "after" not in moments)):
        fault = "the policy fails on the state just after it ran, once rewound, so it has an undeclared effect"
        tests[fault] = await planner.live.rewound(recorded, action.after)
    for fault, state in tests.items():
        opinion = await planner.live.ask(planner.policy(recorded), state, recorded)
        if opinion.answer is Answer.FAILS:
            raise NeedsPerson(f"{fault} ({opinion.reason})")
        if opinion.answer is not Answer.HOLDS and not (opinion.answer is Answer.UNDECIDABLE and action.approved_by):
            raise NeedsPerson(f"it cannot be judged on the state in which it ran: {opinion.reason}")

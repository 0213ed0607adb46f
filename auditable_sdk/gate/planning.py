"""Decide which committed actions no longer stand. Acts on nothing.

Going oldest first, an action is condemned only if it fails twice. First on live
state rewound past itself and those just condemned: could it be made today? Then on
that state rewound past every later action too: would it have passed in its turn?
Where the first test passes, as it does while nothing has moved, the second is never prepared.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from . import approvals, journal
from .action import Policy, State, Verdict
from .changes import describe_changes
from .recorded import Recorded
from .runner import Runner
from .verdicts import Answer, Opinion, ask, joined, verdict_for_failure
from .world import Live, NeedsPerson, Obstacle, Outage, World, gate_of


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
        today, state = await self._test(recorded, World(self.runner, self.live))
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
        verdict = await verdict_for_failure(self.runner, self.policy(recorded), recorded.action, [])
        changes = describe_changes(recorded.reads, recorded.judged_on, journal.captured(state, []))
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
        opinion = await ask(self.runner, self.policy(recorded), state, recorded.action, self.live.secrets(recorded))
        if opinion.answer is Answer.CRASHED:
            raise Outage(opinion.reason)
        if opinion.answer is Answer.UNDECIDABLE and (by := recorded.stored.approved_by):
            now, bound = journal.captured(state, []), approvals.bound(recorded.reads, recorded.writes)
            moved = describe_changes(bound, recorded.moments["before"], now)
            if not (moved or approvals.still_open(recorded, opinion, now)):
                opinion = Opinion(Answer.HOLDS, f"the state is still what {by} approved")
        return opinion, state

    async def _without_later(self, recorded: Recorded) -> World:
        if self._before_later is None:
            self._before_later = {}
            world = World(self.runner, self.live)
            for other in reversed(self.standing):
                self._before_later[other.id] = world.part(other.reads.values())
                await world.take_out(other)
        return self._before_later[recorded.id].part(recorded.reads.values())

    async def would_stand_without(self, recorded: Recorded, others: Sequence[Recorded]) -> bool:
        """Whether taking out these effects too might save a condemned action."""
        for world in World(self.runner, self.live), await self._without_later(recorded):
            for other in others:
                await world.take_out(other)
            if (await self._test(recorded, world))[0].answer is not Answer.FAILS:
                return True
        return False

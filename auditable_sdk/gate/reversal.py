"""A sweep's work on one group of committed actions: plan, then reverse the condemned, newest first."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from auditable_ledger import clock, protocol
from auditable_ledger.errors import Conflict
from auditable_ledger.protocol import Quarantine
from auditable_ledger.record import Detail

from ..capture import settings
from ..capture.codec import capture_text
from . import caution, compensation, journal
from .action import Verdict
from .groups import Group
from .planning import Planner, Ruling, is_shadow
from .quarantine import describe_quarantines
from .recorded import Recorded, load
from .results import Results
from .runner import Runner
from .verdicts import joined
from .world import Live, NeedsPerson, NotYet, Obstacle, Outage


@dataclass
class Reverser:
    runner: Runner
    results: Results
    dry_run: bool
    cap: int | None
    should_stop: Callable[[], bool]
    reversals: int = 0

    async def judge(self, group: Group) -> None:
        """The caller holds the group's leases."""
        live, remaining = Live(self.runner), {member.id for member in group.members}
        while remaining:
            # Loaded under the leases, since another sweep may have been here first.
            actions, now = await group.load(self.runner), clock.now()
            standing = [recorded for recorded in actions if recorded.stored.status == "committed"]
            unsettled = [recorded for recorded in actions if recorded.stored.status != "committed"]
            watched = {recorded.id for recorded in standing if (recorded.stored.watch_until or "") > now}
            remaining &= watched
            planner = Planner(self.runner, live, standing)
            for recorded in [] if self.dry_run else filter(caution.is_unconfirmed, unsettled):
                await compensation.confirm(self.runner, live, recorded)
            # Only the condemned are ever planned twice. To a lagging source, the others would look condemned too.
            for ruling in sorted(await planner.rulings(watched), key=lambda r: (r.condemned, -r.recorded.stored.seq)):
                if self.should_stop():
                    return
                if ruling.recorded.id in remaining:
                    remaining.remove(ruling.recorded.id)
                    if not await self._carry_out(planner, ruling, unsettled):
                        break  # the world is not as the plan assumed, so plan the rest again

    async def _carry_out(self, planner: Planner, ruling: Ruling, unsettled: list[Recorded]) -> bool:
        """Returns whether the rest of the plan still holds."""
        recorded, stored = ruling.recorded, ruling.recorded.stored
        try:
            if ruling.outage:
                self.results.trouble(stored, ruling.reason)
            elif stored.in_review:
                self.results.add(stored, Verdict.HUMAN_REVIEW, stored.reason or ruling.reason)
            elif ruling.verdict is Verdict.ALLOW:
                if not (
                    stored.swept or self.dry_run
                ):  # once, so that a report can tell it from one that nobody checked
                    change = journal.following(stored, verdict=None if stored.shadow else ruling.verdict)
                    await journal.write(self.runner, journal.entry("verdict", stored.run, change, Detail()))
                self.results.add(stored, ruling.verdict, ruling.reason)
            elif is_shadow(recorded):
                await self._only_record(ruling)
            elif not recorded.stored.rejected and (suspect := await self._quarantines(recorded)):
                self.results.add(stored, Verdict.HUMAN_REVIEW, f"left as it is, since {describe_quarantines(suspect)}")
            elif not ruling.condemned:
                await self._ask_a_person(planner, recorded, ruling.reason)
            else:
                return await self._reverse(planner, ruling, unsettled)
        except Conflict:  # a person decided just now
            stored = (await load(self.runner, [recorded.id]))[0].stored
            self.results.add(stored, Verdict(stored.verdict), stored.reason or "")
            return False
        return True

    async def _quarantines(self, recorded: Recorded) -> list[Quarantine]:
        # Asked each time, so that a quarantine stops a sweep that is already under way.
        in_force = await self.runner.blocking(settings.client().ask, protocol.Quarantines(), list[Quarantine])
        return protocol.covering(in_force, recorded.reads.values())

    async def _only_record(self, ruling: Ruling) -> None:
        stored, reason = ruling.recorded.stored, joined(ruling.reason, "not enforced, since the gate is in shadow mode")
        if (stored.verdict != ruling.verdict or not stored.swept) and not self.dry_run:
            change, detail = journal.following(stored, verdict=ruling.verdict), Detail(reason=capture_text(reason, []))
            await journal.write(self.runner, journal.entry("verdict", stored.run, change, detail))
        self.results.add(stored, ruling.verdict, reason)

    async def _ask_a_person(self, planner: Planner, recorded: Recorded, reason: str) -> None:
        if not self.dry_run:
            now = None
            with contextlib.suppress(Obstacle):
                now = journal.captured(await planner.live.state(recorded), [])
            await journal.open_review(self.runner, recorded.stored, reason, now)
        self.results.add(recorded.stored, Verdict.HUMAN_REVIEW, reason)

    async def _reverse(self, planner: Planner, ruling: Ruling, unsettled: list[Recorded]) -> bool:
        recorded = ruling.recorded
        try:
            await caution.check(planner, recorded, unsettled)
            if self.cap is not None and self.reversals >= self.cap and not recorded.stored.rejected:
                raise NeedsPerson(f"this sweep has reached max_compensations={self.cap}")
        except NeedsPerson as obstacle:
            await self._ask_a_person(planner, recorded, joined(ruling.reason, f"not reversed, since {obstacle}"))
            return True
        except NotYet as obstacle:
            self.results.add(recorded.stored, Verdict.HUMAN_REVIEW, str(obstacle))
            return True
        except Outage as outage:
            self.results.trouble(recorded.stored, str(outage))
            return True
        self.reversals += not recorded.stored.rejected
        if self.dry_run:
            self.results.add(recorded.stored, ruling.verdict, ruling.reason)
            return True
        reversal = await compensation.compensate(self.runner, planner.live, ruling)
        self.results.add(recorded.stored, ruling.verdict, ruling.reason, reversal.status, reversal.error)
        return reversal.as_planned

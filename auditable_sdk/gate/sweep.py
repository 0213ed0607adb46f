"""One recovery pass: settle doubts, then judge watched actions on live state and reverse the condemned."""

import contextlib
import logging
from dataclasses import dataclass

from auditable_ledger import clock
from auditable_ledger.errors import Conflict
from auditable_ledger.protocol import Summary

from ..capture import settings
from ..capture.codec import capture_text
from . import caution, compensation, doubt, journal, scope
from .action import Verdict
from .definition import not_imported
from .groups import Group, connected, needing_attention
from .planning import Planner, Ruling, is_rejected
from .recorded import Recorded, load
from .runner import AsyncRunner, Runner
from .verdicts import joined
from .world import Live, NeedsPerson, Obstacle, Outage

log = logging.getLogger("auditable")


@dataclass(frozen=True)
class SweepResult:
    """`status` is the action's after the pass. `error` is set if the sweep could not do its job for it."""

    action_id: str
    gate: str
    verdict: Verdict
    status: str
    reason: str
    error: str | None = None


def sweep(
    *, dry_run: bool = False, max_compensations: int | None = 10, run_approved: bool = False
) -> list[SweepResult]:
    """Reconcile actions in doubt, judge the watched ones on live state, and compensate those that fail.

    The gates and sources must be imported. Returns a result for each action looked at, oldest first.

    dry_run: judge only. Nothing is reconciled, reversed or recorded.
    max_compensations: past this many reversals, reviews open instead. None lifts the cap.
    run_approved: also carry out held actions that a person has approved.
    """
    runner = Runner()
    return runner.finish(Sweep(runner, dry_run, max_compensations, run_approved).run())


async def asweep(
    *, dry_run: bool = False, max_compensations: int | None = 10, run_approved: bool = False
) -> list[SweepResult]:
    """`sweep`, with async callbacks running on the caller's event loop."""
    runner = AsyncRunner()
    return await runner.finish_async(Sweep(runner, dry_run, max_compensations, run_approved).run())


class Sweep:
    def __init__(self, runner: Runner, dry_run: bool, cap: int | None, run_approved: bool) -> None:
        if cap is not None and cap < 0:
            raise ValueError(f"max_compensations={cap} is below zero. Give a count, or None for no cap.")
        self._runner = runner
        self._dry_run = dry_run
        self._cap = cap
        self._run_approved = run_approved
        self._reversals = 0
        self._results: dict[str, tuple[int, SweepResult]] = {}

    async def run(self) -> list[SweepResult]:
        client = settings.client()
        with journal.reaching_ledger(), scope.entered(None, scope.Scope()), scope.only_looking():
            await self._runner.blocking(client.flush)
            if not client.directory.holds_ledger():
                log.warning("there is no ledger in %s, so there is nothing to sweep", client.directory)
                return []
            summaries = await needing_attention(self._runner, clock.now())
            if unsettled := [s for s in summaries if s.status in ("in_doubt", "compensation_failed", "approved")]:
                for summary in unsettled:
                    await self._attend(summary)
                summaries = await needing_attention(self._runner, clock.now())
            for group in connected([summary for summary in summaries if summary.status == "committed"]):
                try:
                    with await scope.acquire(self._runner, group.leases, group.lease_timeout):
                        await self._judge(group)
                except scope.Leased as leased:
                    self._report_busy(group, leased)
        return [result for _, result in sorted(self._results.values(), key=lambda pair: pair[0])]

    def _report(
        self,
        recorded: Recorded,
        verdict: Verdict,
        reason: str,
        *,
        status: str | None = None,
        error: str | None = None,
    ) -> None:
        stored, error = recorded.stored, error and capture_text(error, [])
        result = SweepResult(stored.id, stored.gate, verdict, status or stored.status, capture_text(reason, []), error)
        self._results[stored.id] = stored.seq, result

    def _report_busy(self, group: Group, leased: scope.Leased) -> None:
        reason = f"{leased.name.partition(':')[2]} {leased.why}"
        for s in group.members:
            self._results[s.id] = (
                s.seq,
                SweepResult(s.id, s.gate, Verdict.HUMAN_REVIEW, s.status, reason, reason),
            )

    async def _attend(self, summary: Summary) -> None:
        if summary.status == "approved":
            return
        group = Group([summary])
        try:
            with (
                await scope.acquire(self._runner, group.leases, group.lease_timeout),
                contextlib.suppress(Conflict),
            ):
                (recorded,) = await load(self._runner, [summary.id])
                if recorded.stored.status == "in_doubt" and not self._dry_run:
                    await self._reconcile(recorded)
                elif recorded.stored.status in ("in_doubt", "compensation_failed"):
                    waits = recorded.stored.in_review and recorded.stored.reason
                    self._report(recorded, Verdict.HUMAN_REVIEW, waits or "it may or may not have happened")
        except scope.Leased as leased:
            self._report_busy(group, leased)

    async def _reconcile(self, recorded: Recorded) -> None:
        if recorded.gate is None:
            reason = not_imported(recorded.stored.gate)
            self._report(recorded, Verdict.HUMAN_REVIEW, reason, error=reason)
            return
        found = await doubt.reconcile(self._runner, recorded.gate, recorded, [])
        verdict = Verdict.HUMAN_REVIEW if found.status == "in_doubt" else Verdict.ALLOW
        self._report(recorded, verdict, found.reason, status=found.status, error=found.reason if found.error else None)

    async def _judge(self, group: Group) -> None:
        live, remaining = Live(self._runner), {member.id for member in group.members}
        while remaining:
            # Loaded under the leases, since another sweep may have been here first.
            actions, now = await group.load(self._runner), clock.now()
            standing = [recorded for recorded in actions if recorded.stored.status == "committed"]
            unsettled = [recorded for recorded in actions if recorded.stored.status != "committed"]
            watched = {r.id for r in standing if (r.stored.watch_until or "") > now}
            remaining &= watched
            planner = Planner(self._runner, live, standing)
            await self._confirm(planner, unsettled)
            # Only the condemned are ever planned twice. To a lagging source, the others would look condemned too.
            rulings = sorted(await planner.rulings(watched), key=lambda r: (r.condemned, -r.recorded.stored.seq))
            for ruling in rulings:
                if ruling.recorded.id in remaining:
                    remaining.remove(ruling.recorded.id)
                    if not await self._carry_out(planner, ruling, unsettled):
                        break  # the world is not as the plan assumed, so plan the rest again

    async def _confirm(self, planner: Planner, unsettled: list[Recorded]) -> None:
        for recorded in filter(caution.is_unconfirmed, unsettled):
            with contextlib.suppress(Obstacle):
                shown, now = await caution.shown_now(planner, recorded)
                if shown is caution.Shown.YES and not self._dry_run:
                    await compensation.confirm(self._runner, recorded, now)

    async def _carry_out(self, planner: Planner, ruling: Ruling, unsettled: list[Recorded]) -> bool:
        """Returns whether the rest of the plan still holds."""
        recorded, reason = ruling.recorded, ruling.reason
        try:
            if ruling.outage:
                raise Outage(reason)
            if recorded.stored.in_review:
                self._report(recorded, Verdict.HUMAN_REVIEW, recorded.stored.reason or reason)
                return True
            if ruling.verdict is Verdict.ALLOW:
                self._report(recorded, ruling.verdict, reason)
                return True
            try:
                if not ruling.condemned:
                    raise NeedsPerson
                await caution.check(planner, recorded, unsettled)
                if self._cap is not None and self._reversals >= self._cap and not is_rejected(recorded):
                    raise NeedsPerson(f"this sweep has reached max_compensations={self._cap}")
            except NeedsPerson as obstacle:
                reason = joined(reason, f"not reversed, since {obstacle}" if obstacle.args else "")
                if not self._dry_run:
                    await journal.open_review(self._runner, recorded.stored, reason)
                self._report(recorded, Verdict.HUMAN_REVIEW, reason)
                return True
            return await self._reverse(planner, ruling)
        except Outage as outage:
            self._report(recorded, Verdict.HUMAN_REVIEW, str(outage), error=str(outage))
            return True
        except Conflict:  # a person decided just now
            (recorded,) = await load(self._runner, [recorded.id])
            self._report(recorded, Verdict(recorded.stored.verdict), recorded.stored.reason or "")
            return False

    async def _reverse(self, planner: Planner, ruling: Ruling) -> bool:
        self._reversals += 1
        if self._dry_run:
            self._report(ruling.recorded, ruling.verdict, ruling.reason)
            return True
        reversal = await compensation.compensate(self._runner, planner.live, ruling)
        self._report(ruling.recorded, ruling.verdict, ruling.reason, status=reversal.status, error=reversal.error)
        return reversal.as_planned

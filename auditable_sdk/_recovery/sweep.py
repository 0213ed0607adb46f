"""One recovery pass: settle doubts, judge watched actions, reverse the condemned, and run what was approved."""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from auditable_ledger import clock, states
from auditable_ledger.errors import Conflict
from auditable_ledger.ipc import protocol
from auditable_ledger.ipc.protocol import Quarantine, StoredAction, Summary
from auditable_ledger.tlog.record import Detail

from .._config import settings
from .._context import Frame
from .._gate import journal, reconcile, scope
from .._gate.action import Verdict, captured, copy_of
from .._gate.call import ArgumentsChanged, enforce
from .._gate.definition import not_imported
from .._gate.errors import ActionRefused, LedgerUnavailable
from .._gate.judge import describe_quarantines
from .._gate.policy import joined
from .._gate.recorded import WAS_ERASED, Recorded, load
from .._gate.request import request_of
from .._gate.runner import AsyncRunner, Runner
from .._tracing import instances
from .._values.digest import fingerprint
from .._values.encode import capture_text, describe
from .._values.unavailable import ValueUnavailable
from . import compensate, plan
from .plan import Group, Planner, Ruling, connected, is_shadow, needing_attention
from .rewind import Live, NeedsPerson, NotYet, Obstacle, Outage


@dataclass(frozen=True)
class SweepResult:
    """`status` is the action's after the pass. `error` is set if the sweep could not do its job for it."""

    action_id: str
    gate: str
    verdict: Verdict
    status: str
    reason: str
    error: str | None = None


class Results:
    def __init__(self) -> None:
        self._by_action: dict[str, tuple[int, SweepResult]] = {}

    def add(
        self, action: StoredAction | Summary, verdict: Verdict, reason: str, status: str = "", error: str | None = None
    ) -> None:
        reason, error = capture_text(reason), error and capture_text(error)
        result = SweepResult(action.id, action.gate, verdict, status or action.status, reason, error)
        self._by_action[action.id] = action.seq, result

    def trouble(self, action: StoredAction | Summary, error: str) -> None:
        self.add(action, Verdict.HUMAN_REVIEW, error, error=error)

    def oldest_first(self) -> list[SweepResult]:
        return [result for _, result in sorted(self._by_action.values(), key=lambda pair: pair[0])]


async def settle(runner: Runner, results: Results, action_id: str, dry_run: bool) -> None:
    """The caller holds the leases on the action's resources."""
    (recorded,) = await load(runner, [action_id])
    stored = recorded.stored
    with contextlib.suppress(Conflict):  # someone else has just settled it
        if stored.status == "compensation_failed":
            reason = stored.reason or ""
            if not stored.in_review:
                reason = journal.needs_resolving("its compensation was interrupted")
                if not dry_run:
                    await journal.open_review(runner, stored, reason)
            results.add(stored, Verdict.HUMAN_REVIEW, reason)
        elif stored.status != "in_doubt":
            pass
        elif dry_run:
            results.add(stored, Verdict.HUMAN_REVIEW, "it may or may not have happened")
        elif recorded.gate is None:
            results.trouble(stored, not_imported(stored.gate))
        else:
            found = await reconcile.reconcile(runner, recorded.gate, recorded)
            verdict = Verdict.HUMAN_REVIEW if found.status == "in_doubt" else Verdict.ALLOW
            results.add(stored, verdict, found.reason, found.status, found.reason if found.error else None)


async def carry_out(runner: Runner, results: Results, action_id: str) -> None:
    """Make the held call again, in its own run, through the whole gate."""
    (recorded,) = await load(runner, [action_id])
    error = await _call_again(runner, recorded)
    (recorded,) = await load(runner, [action_id])
    stored = recorded.stored
    results.add(stored, Verdict(stored.verdict), stored.reason or "", error=error)


async def _call_again(runner: Runner, recorded: Recorded) -> str | None:
    gate, stored = recorded.gate, recorded.stored
    if gate is None:
        return not_imported(stored.gate)
    again = "so the agent must make the call again"
    if recorded.erased:
        return f"{WAS_ERASED}, {again}"
    if gate.shadow:
        return f"the gate is in shadow mode, {again}"
    if recorded.lacks_instance:
        return recorded.lacks_instance
    if gate.has_twins:
        return f"a factory made several gates of this name, {again}"
    with scope.entered(Frame(stored.run), scope.Scope()):
        arguments = dict(copy_of(recorded.action).args)
        receiver = {gate.method.parameter: recorded.action.instance} if gate.method else {}
        arguments = {name: value for name, value in arguments.items() if name not in receiver}
        names = set(gate.target.parameters) or arguments.keys()  # a proxied tool has no signature
        is_lost = any(mark[1] == "lost" for mark in recorded.detail.args_marks)
        is_outlined = any(field.path and field.parameter in gate.ignore - receiver.keys() for field in gate.fields)
        if is_lost or is_outlined or gate.target.own(arguments).keys() != names:
            return f"its arguments are not all in the ledger, {again}"
        if fingerprint(arguments) != fingerprint(arguments, contents=True):
            return f"an argument is a row, which belongs to a session, {again}"
        try:
            request = request_of(gate, receiver | arguments, recorded.detail.thread)
        except ValueUnavailable as error:
            return f"{error}, {again}"
        keyed = await runner.blocking(settings.client().ask, protocol.Keyed(request.args_digest), str)
        if keyed != stored.args_digest:
            return f"its arguments cannot be rebuilt as they were given, {again}"
        args, kwargs = gate.target.call_with(arguments)
        function = functools.partial(gate.target.function, *receiver.values(), *args, **kwargs)
        try:
            with scope.entered(request.frame(), scope.Scope()):
                ending = await enforce(runner, request, function, approved_id=stored.id)
        except ArgumentsChanged as changed:
            return f"{changed}, {again}"
        except LedgerUnavailable:
            raise
        except ActionRefused as refusal:
            return refusal.reason
    if ending.error is None or ending.status in ("blocked", "pending_review"):
        return None
    if not isinstance(ending.error, Exception):
        raise ending.error
    return f"{gate.name} raised {describe(ending.error, request.span.secrets.gathered())}"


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
            for recorded in [] if self.dry_run else filter(plan.is_unconfirmed, unsettled):
                await compensate.confirm(self.runner, live, recorded)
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
            change, detail = journal.following(stored, verdict=ruling.verdict), Detail(reason=capture_text(reason))
            await journal.write(self.runner, journal.entry("verdict", stored.run, change, detail))
        self.results.add(stored, ruling.verdict, reason)

    async def _ask_a_person(self, planner: Planner, recorded: Recorded, reason: str) -> None:
        if not self.dry_run:
            now = None
            with contextlib.suppress(Obstacle):
                now = captured(await planner.live.state(recorded))
            await journal.open_review(self.runner, recorded.stored, reason, now)
        self.results.add(recorded.stored, Verdict.HUMAN_REVIEW, reason)

    async def _reverse(self, planner: Planner, ruling: Ruling, unsettled: list[Recorded]) -> bool:
        recorded = ruling.recorded
        try:
            await plan.check(planner, recorded, unsettled)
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
        reversal = await compensate.compensate(self.runner, planner.live, ruling)
        self.results.add(recorded.stored, ruling.verdict, ruling.reason, reversal.status, reversal.error)
        return reversal.as_planned


log = logging.getLogger("auditable")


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
    return runner.finish(one_pass(runner, dry_run, max_compensations, run_approved))


async def asweep(
    *, dry_run: bool = False, max_compensations: int | None = 10, run_approved: bool = False
) -> list[SweepResult]:
    """`sweep`, with async callbacks running on the caller's event loop."""
    runner = AsyncRunner()
    return await runner.finish_async(one_pass(runner, dry_run, max_compensations, run_approved))


async def one_pass(
    runner: Runner,
    dry_run: bool,
    cap: int | None,
    run_approved: bool,
    should_stop: Callable[[], bool] = lambda: False,
    results: Results | None = None,
) -> list[SweepResult]:
    """`should_stop` is asked between actions, so a compensation is never cut short.

    A caller that gives `results` can see what was done even if the ledger then fails.
    """
    if cap is not None and cap < 0:
        raise ValueError(f"max_compensations={cap} is below zero. Give a count, or None for no cap.")
    results = results or Results()

    async def under_lease(group: Group, work: Callable[[], Awaitable[None]], settling: bool = False) -> None:
        try:
            if not should_stop():
                with await scope.acquire(runner, group.leases, group.lease_timeout, should_stop, settling=settling):
                    await work()
        except scope.Leased as leased:
            for member in [] if should_stop() else group.members:
                results.trouble(member, f"{group.leases.get(leased.name, 'the ledger')} {leased.why}")
        finally:
            if runner.notices:
                await journal.deliver_notices(runner)

    with journal.reaching_ledger(), scope.entered(None, scope.Scope()), scope.only_looking(), instances.reused():
        client = settings.client()
        await runner.blocking(client.flush)
        if not client.directory.holds_ledger():
            log.warning("there is no ledger in %s, so there is nothing to sweep", client.directory.shown)
            return []
        summaries = await needing_attention(runner, clock.now())
        doubts = [summary for summary in summaries if summary.status in states.IN_DOUBT]
        for summary in doubts:
            work = functools.partial(settle, runner, results, summary.id, dry_run)
            await under_lease(Group([summary]), work, settling=True)
        if doubts:
            summaries = await needing_attention(runner, clock.now())
        reverser = Reverser(runner, results, dry_run, cap, should_stop)
        for group in connected([summary for summary in summaries if summary.status in states.DONE]):
            await under_lease(group, functools.partial(reverser.judge, group))
        # Last, so that they are judged on the state that the reversals left. Each takes its own leases.
        for summary in summaries if run_approved and not dry_run else []:
            if summary.status == "approved":
                await under_lease(Group([]), functools.partial(carry_out, runner, results, summary.id))
    return results.oldest_first()

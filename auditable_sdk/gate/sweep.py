"""One recovery pass: settle doubts, judge watched actions on live state, and run what was approved."""

import functools
import logging
from collections.abc import Awaitable, Callable

from auditable_ledger import clock

from ..capture import instances, settings
from . import journal, notices, scope, unsettled
from .groups import Group, connected, needing_attention
from .results import Results, SweepResult
from .reversal import Reverser
from .runner import AsyncRunner, Runner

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
                await notices.deliver(runner)

    with journal.reaching_ledger(), scope.entered(None, scope.Scope()), scope.only_looking(), instances.reused():
        client = settings.client()
        await runner.blocking(client.flush)
        if not client.directory.holds_ledger():
            log.warning("there is no ledger in %s, so there is nothing to sweep", client.directory.shown)
            return []
        summaries = await needing_attention(runner, clock.now())
        doubts = [summary for summary in summaries if summary.status in ("in_doubt", "compensation_failed")]
        for summary in doubts:
            settle = functools.partial(unsettled.settle, runner, results, summary.id, dry_run)
            await under_lease(Group([summary]), settle, settling=True)
        if doubts:
            summaries = await needing_attention(runner, clock.now())
        reverser = Reverser(runner, results, dry_run, cap, should_stop)
        for group in connected([summary for summary in summaries if summary.status in ("committed", "compensated")]):
            await under_lease(group, functools.partial(reverser.judge, group))
        # Last, so that they are judged on the state that the reversals left. Each takes its own leases.
        for summary in summaries if run_approved and not dry_run else []:
            if summary.status == "approved":
                await under_lease(Group([]), functools.partial(unsettled.run_approved, runner, results, summary.id))
    return results.oldest_first()

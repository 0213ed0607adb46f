"""Find out whether an action in doubt happened. Nothing here guesses."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from auditable_ledger import clock, faults
from auditable_ledger.record import Change, Detail, Status

from ..capture.codec import capture, describe
from ..capture.unavailable import noting_uses
from . import journal, lag
from .action import Verdict, copy_of
from .arguments import Arguments
from .definition import Gate
from .outcomes import is_empty_collection, listed, unclear_finding
from .recorded import Moment, Recorded
from .runner import Runner

_DEFAULT_SETTLE = 60
# No host's clock is taken to be further than this from another's.
_MOST_SKEW = 86_400


class Finding(NamedTuple):
    status: Status
    reason: str
    result: Any = None
    error: Exception | None = None
    needs_a_person: bool = False


def _settle(recorded: Recorded) -> float:
    if recorded.gate:
        return recorded.gate.settle
    return _DEFAULT_SETTLE if recorded.detail.settle is None else recorded.detail.settle


async def settle_left(runner: Runner, recorded: Recorded) -> float:
    """How much of `settle` is still to pass, by the time of day or by a monotonic clock, whichever is slower."""
    stored, settle, uptime = recorded.stored, _settle(recorded), clock.uptime()
    if not settle:
        return 0
    passed = clock.seconds_between(stored.changed_at, clock.now())
    ((boot, now),) = uptime.items()
    if (then := stored.uptimes.get(boot)) is not None:
        return settle - min(passed, (now - then if now >= then else now) / 1e6)
    if passed > settle + _MOST_SKEW:
        return 0
    # It began on another host, or before a restart, so this clock must count from now.
    change = journal.following(stored, uptime=uptime)
    await journal.write(runner, journal.entry("settled", stored.run, change, Detail()))
    stored.uptimes = stored.uptimes | uptime
    return settle


async def ask_reconcile(
    runner: Runner, gate: Gate, recorded: Recorded, known: list[str], given: Arguments | None = None
) -> Finding:
    """What the gate's `reconcile` says now. Nothing is recorded.

    A repeated call passes its own arguments: they are the same, and nothing in them is redacted.
    """
    assert gate.reconcile is not None
    action = recorded.action_given(given.for_callbacks, given.instance) if given else recorded.action
    with noting_uses() as needed:
        try:
            result = listed(await runner.call(gate.reconcile, copy_of(action)))
            if result is None or is_empty_collection(result):
                found = Finding("failed", "reconcile found that it did not happen")
            elif unclear := await unclear_finding(runner, gate, result):
                raise TypeError(f"it returned {unclear}. Return the result, or None if nothing happened")
            else:
                found = Finding("committed", "reconcile found that it happened", result)
        except Exception as error:
            found = Finding("in_doubt", f"reconcile failed with {describe(error, known)}", error=error)
    return Finding("in_doubt", f"reconcile needs a value, but {needed[0]}", needs_a_person=True) if needed else found


async def reconcile(
    runner: Runner, gate: Gate, recorded: Recorded, known: list[str], given: Arguments | None = None
) -> Finding:
    """Ask the gate's `reconcile`, and record what it settles."""
    stored = recorded.stored
    if gate.reconcile is None and gate.shadow:
        return Finding("in_doubt", "the gate has no reconcile, and is in shadow mode")
    if gate.reconcile is None:
        return await _ask_a_person(runner, recorded, "the gate has no reconcile")

    # Measured before asking: a "no" given before the request could have landed proves nothing.
    wait = await settle_left(runner, recorded)
    found = await ask_reconcile(runner, gate, recorded, known, given)
    if found.needs_a_person:
        return await _ask_a_person(runner, recorded, found.reason)
    if found.status == "in_doubt":
        return found
    if found.status == "failed" and wait > 0:
        return Finding("in_doubt", f"reconcile finds nothing, but it may still land. Try again in {wait:.1f} s")

    faults.point("reconcile.before_outcome")
    change, parts = journal.following(stored, found.status, verdict=settled_verdict(recorded)), dict[str, Any]()
    if found.status == "committed":
        parts["result"] = capture(found.result, known)
        parts["moments"] = await late_reading(runner, recorded, change, found.result, known, given)
    await journal.write(runner, journal.entry("outcome", stored.run, change, Detail(reason=found.reason), **parts))
    return found


def settled_verdict(recorded: Recorded) -> Verdict | None:
    """A review for doubt set the verdict to HUMAN_REVIEW. With the doubt gone, it is again the one that let it run."""
    return None if recorded.stored.shadow else Verdict.ALLOW


async def late_reading(
    runner: Runner, recorded: Recorded, change: Change, result: Any, known: list[str], given: Arguments | None = None
) -> dict[str, Moment]:
    """The state after an effect that is only now known of. `late` says that the world may have moved since.

    If that state does not show an effect that may be recent, `change` is marked so.
    """
    gate, moments = recorded.gate, dict[str, Moment]()
    if gate is None:
        return moments
    is_recent = clock.seconds_between(recorded.stored.changed_at, clock.now()) < 2 * gate.settle
    written = lag.written(recorded.reads, recorded.writes) if gate.rewind and recorded.detail.cost != 0 else []
    change.lagging = is_recent and bool(written)
    with contextlib.suppress(Exception):
        after = await gate.read_all(runner, given.for_templates if given else recorded.for_templates)
        moments = {"after": journal.captured(after, known), "late": {}}
        if change.lagging and gate.rewind:
            action = recorded.action_given(given.for_callbacks, given.instance) if given else recorded.action
            action, before = dataclasses.replace(action, result=result, after=after), recorded.moments["before"]
            change.lagging = not await lag.is_shown(runner, gate.rewind, action, written, before, whole=False)
    change.uptime = clock.uptime() if change.lagging else {}
    return moments


async def _ask_a_person(runner: Runner, recorded: Recorded, why: str) -> Finding:
    reason = needs_resolving(why)
    await journal.open_review(runner, recorded.stored, reason)
    return Finding("in_doubt", reason)


def needs_resolving(why: str) -> str:
    return f"{why}, so a person must say whether it happened"

"""Find out whether an action in doubt happened. Nothing here guesses."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from auditable_ledger import clock, faults
from auditable_ledger.record import Detail, Status

from ..capture.codec import capture, describe
from ..capture.unavailable import noting_uses
from . import journal
from .action import Verdict, copy_of
from .definition import Gate
from .recorded import Moment, Recorded
from .runner import Runner


class Finding(NamedTuple):
    status: Status
    reason: str
    result: Any = None
    error: Exception | None = None


async def reconcile(
    runner: Runner, gate: Gate, recorded: Recorded, known: list[str], arguments: dict[str, Any] | None = None
) -> Finding:
    """Ask the gate's `reconcile`, and record what it settles. The caller holds the action's leases.

    A repeated call passes its own `arguments`: they are the same, and nothing in them is redacted.
    """
    stored, action = recorded.stored, recorded.action
    if arguments is not None:
        action = dataclasses.replace(action, args=arguments)
    if gate.reconcile is None and gate.shadow:
        return Finding("in_doubt", "the gate has no reconcile, and is in shadow mode")
    if gate.reconcile is None:
        return await _ask_a_person(runner, recorded, "the gate has no reconcile")

    # Measured before asking: a "no" given before the request could have landed proves nothing.
    wait = gate.settle - clock.seconds_between(stored.changed_at, clock.now())
    result, failure = None, None
    with noting_uses() as needed:
        try:
            result = await runner.call(gate.reconcile, copy_of(action))
        except Exception as error:
            failure = error
    if needed:
        return await _ask_a_person(runner, recorded, f"reconcile needs a value, but {needed[0]}")
    if result is False:
        failure = TypeError("it returned False, which could be a result. Return None if nothing happened")
    if failure:
        return Finding("in_doubt", f"reconcile failed with {describe(failure, known)}", error=failure)
    if result is None and wait > 0 and gate.settle:
        return Finding("in_doubt", f"reconcile finds nothing, but it may still land. Try again in {wait:.1f} s")

    faults.point("reconcile.before_outcome")
    verdict = settled_verdict(recorded)
    if result is None:
        change, reason = journal.following(stored, "failed", verdict=verdict), "reconcile found that it did not happen"
        await journal.write(runner, journal.entry("outcome", stored.run, change, Detail(reason=reason)))
        return Finding("failed", reason)
    reason = "reconcile found that it happened"
    value, moments = capture(result, known), await late_reading(runner, gate, action.args, known)
    change = journal.following(stored, "committed", verdict=verdict)
    await journal.write(
        runner, journal.entry("outcome", stored.run, change, Detail(reason=reason), result=value, moments=moments)
    )
    return Finding("committed", reason, result)


def settled_verdict(recorded: Recorded) -> Verdict | None:
    """A review for doubt set the verdict to HUMAN_REVIEW. With the doubt gone, it is again the one that let it run."""
    return None if recorded.stored.shadow else Verdict.ALLOW


async def late_reading(runner: Runner, gate: Gate, arguments: dict[str, Any], known: list[str]) -> dict[str, Moment]:
    """The state after an effect that is only now known of. `late` says that the world may have moved since."""
    with contextlib.suppress(Exception):
        return {"after": journal.captured(await gate.read_all(runner, arguments), known), "late": {}}
    return {}


async def _ask_a_person(runner: Runner, recorded: Recorded, why: str) -> Finding:
    reason = needs_resolving(why)
    await journal.open_review(runner, recorded.stored, reason)
    return Finding("in_doubt", reason)


def needs_resolving(why: str) -> str:
    return f"{why}, so a person must say whether it happened"

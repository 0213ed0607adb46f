"""Judge a call on live state, in the light of any approval or quarantine. Writes nothing."""

from dataclasses import dataclass

from auditable_ledger import clock, protocol
from auditable_ledger.protocol import StoredAction

from ..capture import settings
from ..capture.codec import describe
from ..capture.fingerprint import fingerprint
from ..capture.sources import NoSource
from .action import Action, State, Verdict
from .attempt import Attempt
from .changes import describe_changes
from .quarantine import describe_quarantines
from .recorded import Recorded
from .runner import Runner
from .verdicts import Answer, Opinion, ask, joined, verdict_for_failure


@dataclass
class Assessment:
    verdict: Verdict
    reason: str
    action: Action
    # False if the policy could not be asked, or crashed. `cause` is then the exception, if there was one.
    judged: bool = True
    cause: Exception | None = None
    state_digest: str | None = None


class _CannotRead(Exception):
    pass


async def assess(runner: Runner, attempt: Attempt, held: StoredAction | None) -> Assessment:
    """`held` is this call's own earlier action, if it was put to a person."""
    approved = held if held and held.status == "approved" else None
    by = approved.approved_by if approved and clock.now() < (approved.approved_until or "") else None
    try:
        live = await _read(runner, attempt)
    except _CannotRead as error:
        action = attempt.action({}, by)
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else None
        opinion = Opinion(Answer.CRASHED, str(error), cause)
    else:
        action = attempt.action(live, by)
        opinion = await ask(runner, attempt.gate.policy, live, action, attempt.known)
    found = await _weigh(runner, attempt, action, opinion, approved)
    found.reason = attempt.text(found.reason)
    return found


async def _read(runner: Runner, attempt: Attempt) -> State:
    if attempt.unfillable:
        raise _CannotRead(f"{attempt.unfillable}.")
    if attempt.gate.require_read and attempt.unread:
        raise _CannotRead(f"this run has not read {', '.join(attempt.unread)}. Read it first, inside the same run.")
    live = {}
    for alias, resource in attempt.reads.items():
        try:
            live[alias] = await attempt.gate.read(runner, alias, attempt.arguments)
        except NoSource as error:
            raise _CannotRead(f"{error}.") from None
        except Exception as error:
            raise _CannotRead(f"the source of {resource} raised {describe(error, attempt.known)}") from error
    return live


async def _weigh(
    runner: Runner, attempt: Attempt, action: Action, opinion: Opinion, approved: StoredAction | None
) -> Assessment:
    by, reason = action.approved_by, opinion.reason
    if opinion.answer is Answer.CRASHED:
        return Assessment(Verdict.BLOCK, reason, action, judged=False, cause=opinion.error)

    # An approval lifts only the quarantines that its review named.
    lifted = Recorded(approved).detail.quarantines if approved and by else []
    if quarantines := [found for found in attempt.seen.quarantines if found.seq not in lifted]:
        reason = joined(describe_quarantines(quarantines), "" if opinion.answer is Answer.HOLDS else reason)
        return Assessment(Verdict.HUMAN_REVIEW, reason, action, state_digest=fingerprint(action.before))

    if opinion.answer is Answer.HOLDS:
        return Assessment(Verdict.ALLOW, reason, action)
    if opinion.answer is Answer.FAILS:
        verdict = await verdict_for_failure(runner, attempt.gate.policy, action, attempt.known)
        changes = describe_changes(attempt.reads, attempt.snapshot, attempt.before)
        return Assessment(verdict, joined(reason, changes), action)

    digest = fingerprint(action.before)
    if approved and by:
        if await runner.blocking(settings.client().ask, protocol.Keyed(digest), str) == approved.state_digest:
            return Assessment(Verdict.ALLOW, joined(f"approved by {by}", reason), action)
        changes = describe_changes(attempt.reads, Recorded(approved).moments["before"], attempt.before)
        reason = joined(reason, f"the state is no longer what {by} approved", changes)
    elif approved:
        reason = joined(reason, f"the approval by {approved.approved_by} has expired")
    return Assessment(Verdict.HUMAN_REVIEW, reason, action, state_digest=digest)

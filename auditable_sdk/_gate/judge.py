"""Judge a call on live state, in the light of any approval or quarantine. Writes nothing."""

from dataclasses import dataclass, replace

from msgspec import Raw

from auditable_ledger import clock
from auditable_ledger.ipc import protocol
from auditable_ledger.ipc.protocol import Namesake, StoredAction
from auditable_ledger.names import fold
from auditable_ledger.tlog.record import Value

from .._config import settings
from .._tracing.sources import NoSource
from .._tracing.span import policy_reads
from .._values.diff import describe_changes
from .._values.digest import fingerprint
from .._values.encode import describe
from . import approvals
from .action import Action, State, Verdict
from .policy import Answer, Opinion, ask, joined, verdict_for_failure
from .quarantine import describe_quarantines
from .recorded import Recorded
from .request import Attempt
from .runner import Runner

_NEVER_RAN = "pending_review", "rejected"


@dataclass
class Assessment:
    verdict: Verdict
    reason: str
    action: Action
    # False if the policy could not be asked, or crashed. `cause` is then the exception, if there was one.
    judged: bool = True
    cause: Exception | None = None
    # What the policy asked a person.
    question: str | None = None
    # The resources that the policy read for itself.
    consulted: tuple[str, ...] = ()
    shown_digest: str | None = None


class _CannotRead(Exception):
    pass


async def assess(runner: Runner, attempt: Attempt, held: StoredAction | None) -> Assessment:
    """`held` is this call's own earlier action, if it was put to a person."""
    approved = held if held and held.status == "approved" else None
    by = approved.approved_by if approved and clock.now() < (approved.approved_until or "") else None
    try:
        live = await _read(runner, attempt)
    except _CannotRead as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else None
        return Assessment(Verdict.BLOCK, attempt.text(str(error)), attempt.action({}, by), judged=False, cause=cause)
    action, lapse = attempt.action(live, by), ""
    if approved:
        expired = f"the approval by {approved.approved_by} has expired"
        if lapse := await _lapse(runner, attempt, Recorded(approved), live) if by else expired:
            action = replace(action, approved_by=None)
    opinion, consulted = await _ask(runner, attempt, action)
    unapproved, also = opinion, consulted
    if approved and action.approved_by:
        recorded, bare = Recorded(approved), replace(action, approved_by=None)
        if opinion.saw_approval:
            unapproved, also = await _ask(runner, attempt, bare)
        shown = (
            Value(Raw(approved.intent.args or "{}"), recorded.detail.args_marks) if approved.intent else attempt.args
        )
        if recorded.detail.shown_digest not in (None, await _shown_digest(runner, attempt, shown, also)):
            lapse = f"a row, or what the policy read for itself, is no longer what {by} approved"
        elif opinion.answer is Answer.HOLDS and approvals.is_another_question(recorded, unapproved):
            lapse = f"{by} approved it, but that is not the question that was answered"
        if lapse:
            action, opinion = bare, unapproved
    found = await _weigh(runner, attempt, action, opinion, held)
    found.reason = attempt.text(joined(found.reason, lapse if found.verdict is Verdict.HUMAN_REVIEW else ""))
    found.question = attempt.text(opinion.reason) if opinion.answer is Answer.UNDECIDABLE else None
    found.consulted = (*consulted, *also)
    if found.verdict is Verdict.HUMAN_REVIEW:
        attempt.capture_again()  # the policy may have loaded columns, which the reviewer should see
        found.shown_digest = await _shown_digest(runner, attempt, attempt.args, also)
    return found


async def _ask(runner: Runner, attempt: Attempt, action: Action) -> tuple[Opinion, dict[str, str]]:
    consulted: dict[str, str] = {}
    token = policy_reads.set(consulted)
    try:
        return await ask(runner, attempt.gate.policy, action.before, action, attempt.known), consulted
    finally:
        if policy_reads.get() is consulted:  # the collector closes an abandoned coroutine in another context
            policy_reads.reset(token)


async def _shown_digest(runner: Runner, attempt: Attempt, args: Value, consulted: dict[str, str]) -> str | None:
    declared = {*map(fold, (*attempt.reads.values(), *attempt.writes))}
    others = {resource: digest for resource, digest in consulted.items() if fold(resource) not in declared}
    digest = approvals.rows_digest(args, attempt.given.compared, others)
    return digest and await runner.blocking(settings.client().ask, protocol.Keyed(digest), str)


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


async def _lapse(runner: Runner, attempt: Attempt, approved: Recorded, live: State) -> str:
    """What has changed of all that the approval binds. Empty if nothing has."""
    by = approved.stored.approved_by
    if columns := approvals.changed_columns(approved, attempt.given.compared, attempt.known):
        return f"{columns} is no longer what {by} approved"
    # Older ledgers have a digest of the whole state.
    for digest in approvals.state_digest(attempt.reads, attempt.writes, live), fingerprint(live):
        if await runner.blocking(settings.client().ask, protocol.Keyed(digest), str) == approved.stored.state_digest:
            return ""
    bound = approvals.bound(attempt.reads, attempt.writes)
    changes = describe_changes(bound, approved.moments["before"], attempt.before)
    return joined(f"the state is no longer what {by} approved", changes)


async def _weigh(
    runner: Runner, attempt: Attempt, action: Action, opinion: Opinion, held: StoredAction | None
) -> Assessment:
    by, reason = action.approved_by, opinion.reason
    if opinion.answer is Answer.CRASHED or opinion.is_blind:
        return Assessment(Verdict.BLOCK, reason, action, judged=False, cause=opinion.error)
    approved = Recorded(held) if held and by else None
    if concerns := _concerns(attempt, held, approved):
        return Assessment(
            Verdict.HUMAN_REVIEW, joined(concerns, "" if opinion.answer is Answer.HOLDS else reason), action
        )
    if opinion.answer is Answer.HOLDS:
        return Assessment(Verdict.ALLOW, reason, action)
    if opinion.answer is Answer.FAILS:
        verdict = await verdict_for_failure(runner, attempt.gate.policy, action, attempt.known)
        changes = describe_changes(attempt.reads, attempt.snapshot, attempt.before)
        return Assessment(verdict, joined(reason, changes), action)
    if approved is None:
        return Assessment(Verdict.HUMAN_REVIEW, reason, action)
    if why := approvals.still_open(approved, opinion, attempt.before):
        return Assessment(Verdict.HUMAN_REVIEW, joined(reason, f"{by} approved it, but {why}"), action)
    return Assessment(Verdict.ALLOW, joined(f"approved by {by}", reason), action)


def _concerns(attempt: Attempt, held: StoredAction | None, approved: Recorded | None) -> str:
    """Reasons to ask a person whatever the policy says. An approval lifts only those that its review named."""
    lifted = {*approved.detail.quarantines, *approved.detail.namesakes} if approved else set()
    quarantines = [found for found in attempt.seen.quarantines if found.seq not in lifted]
    namesakes = [
        other
        for other in attempt.seen.namesakes
        if other.id not in lifted and not (held and other.seq > held.seq and other.status in _NEVER_RAN)
    ]
    return joined(describe_quarantines(quarantines), *(_describe(other, attempt.key) for other in namesakes[-3:]))


def _describe(other: Namesake, key: str | None) -> str:
    if other.status == "rejected":
        note = f" ({other.note})" if other.note else ""
        return f"a person rejected action {other.id}, which has the key {other.key or key}{note}"
    theirs = "an erased key" if other.key is None else ascii(other.key)
    return f"its key {key!a} may be another spelling of {theirs}, whose action {other.id} is {other.status}"

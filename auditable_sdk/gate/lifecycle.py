"""A gated call from start to end: lease, look up the key, judge, record the intent, act, record the outcome."""

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

from auditable_ledger import clock, faults, protocol
from auditable_ledger.errors import Conflict, LedgerError
from auditable_ledger.leases import alive
from auditable_ledger.protocol import StoredAction
from auditable_ledger.record import Detail, Entry, Status

from ..capture import settings
from ..capture.codec import capture, describe
from ..capture.fingerprint import fingerprint
from ..capture.recording import status_after
from ..capture.sources import NoSource
from ..capture.wrapping import Args, Kwargs
from . import doubt, journal, scope
from .action import Action, State, Verdict
from .attempt import Attempt
from .changes import describe_changes
from .definition import Gate
from .errors import (
    ActionBlocked,
    ActionInDoubt,
    ActionRefused,
    KeyConflict,
    LedgerUnavailable,
    ResourceBusy,
    ReviewRequired,
)
from .recorded import Recorded
from .runner import Runner
from .verdicts import Answer, ask, joined, verdict_for_failure

_RACES = 20
_SPENT = {
    "rejected": "a person rejected it",
    "compensating": "it is being reversed",
    "compensated": "it was reversed",
    "compensation_failed": "it was to be reversed, and a person must say whether it was",
}


@dataclass
class Ending:
    """The function's own result or exception, carried past the coroutines, which would alter a StopIteration."""

    result: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class Lifecycle:
    def __init__(self, gate: Gate, runner: Runner, function: Any, instance: Any, args: Args, kwargs: Kwargs) -> None:
        self.gate = gate
        self.runner = runner
        self._call = function, args, kwargs
        self.attempt = Attempt(gate, gate.target.arguments(instance, args, kwargs, strict=True))
        self._recorded = False

    async def run(self) -> Ending:
        attempt = self.attempt
        try:
            try:
                names = [*attempt.leases, alive(attempt.id)]
                with (
                    await scope.acquire(self.runner, names, self.gate.lease_timeout),
                    scope.entered(attempt.frame(None), scope.current.get()),
                ):
                    faults.point("gate.leased")
                    return await self._under_lease()
            except scope.Leased as leased:
                raise self._refusal(ResourceBusy, f"{attempt.leases[leased.name]} {leased.why}.") from None
            except LedgerError as error:
                raise self._refusal(LedgerUnavailable, str(error)) from None
        except (ActionRefused, ActionInDoubt) as error:
            if not self._recorded:
                attempt.note("refused", error=attempt.text(f"{type(error).__name__}: {error.reason}"))
            raise

    def _refusal(self, cls: type[ActionRefused], reason: str, verdict: Verdict = Verdict.BLOCK) -> ActionRefused:
        return cls(reason, gate=self.gate.name, action_id=self.attempt.action_id, verdict=verdict)

    def _in_doubt(self, reason: str) -> ActionInDoubt:
        return ActionInDoubt(reason, gate=self.gate.name, action_id=self.attempt.action_id)

    async def _under_lease(self) -> Ending:
        attempt = self.attempt
        for _ in range(_RACES):
            attempt.learn(await self.runner.blocking(settings.client().lookup, attempt.question()))
            prior = attempt.seen.prior
            attempt.action_id = prior.id if prior else attempt.id
            # A conflict means that a sweep or a person moved the action first, so look again.
            with contextlib.suppress(Conflict):
                if prior is not None and not attempt.seen.same_args:
                    whose = "with other arguments" if prior.gate == self.gate.name else f"by the gate {prior.gate}"
                    reason = f"the key {attempt.key} was already used {whose}. A different action needs its own key."
                    raise self._refusal(KeyConflict, reason)
                if prior is None or prior.status == "approved":
                    return await self._act(await self._judge(prior))
                if ending := await self._repeat(prior):
                    return ending
        raise self._refusal(ResourceBusy, "others kept changing this action. Retry.")

    async def _repeat(self, prior: StoredAction) -> Ending | None:
        """Answer a call whose key is taken. Returns None if the key turns out to be free."""
        attempt = self.attempt
        if prior.status == "pending_review":
            raise self._refusal(ReviewRequired, prior.reason or "it awaits review", Verdict.HUMAN_REVIEW)
        if prior.status in _SPENT:
            reason = f"the key {attempt.key} is spent: {_SPENT[prior.status]}. A new action needs a new key."
            raise self._refusal(ActionBlocked, reason)
        if prior.status == "running":
            raise self._in_doubt(f"a call with the key {attempt.key} is still running.")
        recorded = Recorded(prior)
        if prior.status == "committed":
            result = recorded.result(strict=False)
        else:
            try:
                found = await doubt.reconcile(self.runner, self.gate, recorded, attempt.known, attempt.arguments)
            except Conflict:
                raise
            except LedgerError as error:
                raise self._in_doubt(f"an earlier call is in doubt, and {error}") from None
            if found.status == "failed":
                return None
            if found.status == "in_doubt":
                raise self._in_doubt(f"an earlier call is in doubt: {found.reason}.") from found.error
            result = found.result
        attempt.note("repeated", result=capture(result, attempt.known))
        return Ending(result)

    async def _judge(self, approved: StoredAction | None) -> Action:
        """Returns only if the function may run, and then its intent is on disk."""
        attempt, gate, runner = self.attempt, self.gate, self.runner
        live = await self._read(approved)
        in_time = approved and clock.now() < (approved.approved_until or "")
        by = approved.approved_by if approved and in_time else None
        action, rev = attempt.action(live, by), approved.rev if approved else 0
        opinion = await ask(runner, gate.policy, live, action, attempt.known)
        reason = opinion.reason

        if opinion.answer is Answer.CRASHED:
            await self._cannot_judge(reason, approved, opinion.error)
        if opinion.answer is Answer.FAILS:
            verdict = await verdict_for_failure(runner, gate.policy, action, attempt.known)
            reason = attempt.text(joined(reason, describe_changes(attempt.reads, attempt.snapshot, attempt.before)))
            await self._record(attempt.judged("blocked", verdict, reason, rev, by=by))
            blocked = ActionBlocked(reason, gate=gate.name, action_id=attempt.action_id, verdict=verdict)
            blocked.state = live
            raise blocked
        if opinion.answer is Answer.UNDECIDABLE:
            digest = fingerprint(live)
            if approved and by and await self._is_what_was_reviewed(digest, approved):
                reason = joined(f"approved by {by}", reason)
            else:
                reason = attempt.text(joined(reason, self._why_again(approved, by) if approved else ""))
                held = attempt.judged(
                    "pending_review", Verdict.HUMAN_REVIEW, reason, rev, review="open", state_digest=digest
                )
                await self._record(held)
                raise self._refusal(ReviewRequired, reason, Verdict.HUMAN_REVIEW)
        await self._record_intent(attempt.judged("running", Verdict.ALLOW, attempt.text(reason), rev, by=by))
        return action

    async def _read(self, approved: StoredAction | None) -> State:
        attempt = self.attempt
        if attempt.unfillable:
            await self._cannot_judge(f"{attempt.unfillable}.", approved)
        if self.gate.require_read and attempt.unread:
            reason = f"this run has not read {', '.join(attempt.unread)}. Read it first, inside the same run."
            await self._cannot_judge(reason, approved)
        live = {}
        for alias, resource in attempt.reads.items():
            try:
                live[alias] = await self.gate.read(self.runner, alias, attempt.arguments)
            except NoSource as error:
                await self._cannot_judge(f"{error}.", approved)
            except Exception as error:
                reason = f"the source of {resource} raised {describe(error, attempt.known)}"
                await self._cannot_judge(reason, approved, error)
        return live

    async def _cannot_judge(
        self, reason: str, approved: StoredAction | None, cause: Exception | None = None
    ) -> NoReturn:
        reason = self.attempt.text(reason)
        if approved is None:  # an outage must not use up a person's approval
            await self._record(self.attempt.judged("blocked", Verdict.BLOCK, reason, 0))
        raise self._refusal(ActionBlocked, reason) from cause

    async def _is_what_was_reviewed(self, digest: str, approved: StoredAction) -> bool:
        keyed = await self.runner.blocking(settings.client().ask, protocol.Keyed(digest), str)
        return bool(keyed == approved.state_digest)

    def _why_again(self, approved: StoredAction, by: str | None) -> str:
        if by is None:
            return f"the approval by {approved.approved_by} has expired"
        changes = describe_changes(self.attempt.reads, Recorded(approved).moments["before"], self.attempt.before)
        return joined(f"the state is no longer what {by} approved", changes)

    async def _record(self, record: Entry) -> None:
        await journal.write(self.runner, record)
        self._recorded = True

    async def _record_intent(self, intent: Entry) -> None:
        self.runner.raise_if_cancelled()
        faults.point("gate.before_intent")
        try:
            await self._record(intent)
            self.runner.raise_if_cancelled()
        except (Conflict, GeneratorExit):
            raise
        except BaseException as error:
            # The intent may be on disk, with nobody about to act on it. Say so, or its key would be in doubt.
            detail = Detail(error=f"it was never started: {describe(error, self.attempt.known)}")
            with contextlib.suppress(LedgerError):
                settings.client().spool_durably(self.attempt.ended("failed", "refused", detail))
            raise
        faults.point("gate.after_intent")

    async def _act(self, action: Action) -> Ending:
        attempt, (function, args, kwargs) = self.attempt, self._call
        outer = scope.current.get()
        inside = scope.Scope(outer.holder, action, (*outer.enclosing, action.id), outer.undoes)
        try:
            with scope.entered(attempt.frame(action.id), inside):
                result = function(*args, **kwargs)
                if self.gate.target.shape == "coroutine":
                    result = await result
                _refuse_deferred(result, self.gate)
        except GeneratorExit:
            raise  # nothing can be awaited now; the ledger sees the lease go, and records the doubt
        except BaseException as error:
            with contextlib.suppress(LedgerError):
                await self.runner.blocking(settings.client().append_outcome, self._failure(error))
            return Ending(error=error)
        faults.point("gate.after_effect")
        return await self._commit(result)

    def _failure(self, error: BaseException) -> Entry:
        attempt = self.attempt
        status: Status = "failed" if isinstance(error, self.gate.clean_errors) else "in_doubt"
        detail, review = Detail(error=describe(error, attempt.known)), None
        if status == "in_doubt" and self.gate.reconcile is None:
            detail.reason = doubt.needs_resolving(f"it raised {type(error).__name__} and the gate has no reconcile")
            review = "open"
        return attempt.ended(status, status_after(error), detail, review)

    async def _commit(self, result: Any) -> Ending:
        attempt, ending = self.attempt, Ending(result)
        value, moments = capture(result, attempt.known), None
        if attempt.reads:
            try:
                after = await self.gate.read_all(self.runner, attempt.arguments)
                moments = {"after": journal.captured(after, attempt.known)}
            except GeneratorExit:
                raise
            except BaseException as error:  # the effect is real whatever becomes of this reading
                if not isinstance(error, Exception):
                    ending.error = error
        outcome = attempt.ended("committed", "ok", Detail(), result=value, moments=moments)
        try:
            await self.runner.blocking(settings.client().append_outcome, outcome)
        except LedgerError as error:
            raise self._in_doubt(f"it returned, but its outcome could not be recorded: {error}") from None
        faults.point("gate.after_outcome")
        return ending


def _refuse_deferred(result: Any, gate: Gate) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            f"{gate.name} returned a coroutine, whose effect would happen outside the gate. "
            "Put @gate on the `async def` itself, and await everything inside it."
        )

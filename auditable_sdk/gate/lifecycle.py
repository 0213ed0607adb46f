"""A gated call from start to end: take the leases, look up the key, judge, and act or refuse."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec

from auditable_ledger import faults
from auditable_ledger.errors import Conflict, LedgerError
from auditable_ledger.leases import alive
from auditable_ledger.protocol import StoredAction

from ..capture import settings
from ..capture.codec import capture
from . import approvals, doubt, in_flight, journal, scope
from .action import Action, Verdict
from .assessment import Assessment, assess
from .attempt import Attempt
from .effect import Effect, Ending
from .errors import (
    ActionBlocked,
    ActionInDoubt,
    ActionRefused,
    AlreadyDone,
    KeyConflict,
    LedgerUnavailable,
    ResourceBusy,
    ReviewRequired,
)
from .recorded import Recorded
from .runner import Runner

_RACES = 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_SPENT = {
    "compensating": "it is being reversed",
    "compensated": "it was reversed",
    "compensation_failed": "it was to be reversed, and a person must say whether it was",
}


class ArgumentsChanged(Exception):
    """Another task or thread changed an argument before the function could start. Nothing ran."""

    def __init__(self, name: str, *, while_judged: bool) -> None:
        super().__init__(f"its argument {name} changed")
        self.name, self.while_judged = name, while_judged


class _NeedsMoreLeases(Exception):
    """The policy read resources outside `reads`, so it must be asked again while they are leased too."""


class Lifecycle:
    def __init__(self, runner: Runner, attempt: Attempt, function: Callable[[], Any], only: str | None = None) -> None:
        """With `only`, nothing happens unless the call proves to be that approved action."""
        self._runner = runner
        self._attempt = attempt
        self._gate = attempt.gate
        self._effect = Effect(runner, attempt, function)
        self._only = only
        self._recorded = False
        # Set once the call is recorded as blocked: it never ran, and never will.
        self.blocked: Action | None = None

    async def run(self) -> Ending:
        attempt = self._attempt
        try:
            try:
                return await self._when_free()
            except scope.Leased as leased:
                what = attempt.leases.get(leased.name, "the ledger")  # a migration takes every lease
                raise self._refusal(ResourceBusy, f"{what} {leased.why}.") from None
            except LedgerError as error:
                raise self._refusal(LedgerUnavailable, str(error)) from None
        except (ActionRefused, ActionInDoubt) as error:
            if not (self._recorded or self._only):
                attempt.note("refused", error=attempt.text(f"{type(error).__name__}: {error.reason}"))
            raise

    async def _when_free(self) -> Ending:
        """A call that waits for an effect in flight holds nothing meanwhile, so that others can settle it."""
        attempt, gate, began = self._attempt, self._gate, time.monotonic()
        pause, timeout, widenings = _FIRST_PAUSE, gate.lease_timeout, 0
        while True:
            try:
                with (
                    await scope.acquire(self._runner, [*attempt.leases, alive(attempt.id)], timeout) as held,
                    scope.entered(attempt.frame(None), scope.current.get()._replace(judging=attempt)),
                ):
                    faults.point("gate.leased")
                    if (held.waited or pause > _FIRST_PAUSE) and (name := attempt.given.changed()):
                        raise ArgumentsChanged(name, while_judged=False)
                    return await self._under_lease()
            except _NeedsMoreLeases:
                if (widenings := widenings + 1) == _RACES:
                    reason = f"its policy reads something new each time, such as {attempt.also_read[-1]}. Use reads=."
                    raise self._refusal(ActionBlocked, reason) from None
            except in_flight.InTheWay as obstacle:
                patience = gate.doubt_timeout if obstacle.status == "in_doubt" else gate.lease_timeout
                if (left := began + patience - time.monotonic()) <= 0:
                    raise self._refusal(ResourceBusy, str(obstacle)) from None
                await self._runner.sleep(min(pause, left))
                pause = min(pause * 1.5, _LONGEST_PAUSE)
            timeout = max(round(began + gate.lease_timeout - time.monotonic(), 1), 0)

    def _refusal(self, cls: type[ActionRefused], reason: str, verdict: Verdict = Verdict.BLOCK) -> ActionRefused:
        return cls(reason, gate=self._gate.name, action_id=self._attempt.action_id, verdict=verdict)

    def _in_doubt(self, reason: str) -> ActionInDoubt:
        return ActionInDoubt(reason, gate=self._gate.name, action_id=self._attempt.action_id)

    async def _under_lease(self) -> Ending:
        attempt = self._attempt
        for _ in range(_RACES):
            attempt.learn(await self._runner.blocking(settings.client().lookup, attempt.question()))
            prior = None if attempt.unfillable else attempt.seen.prior
            attempt.action_id = prior.id if prior else attempt.id
            if self._only and not (prior and prior.id == self._only and prior.status == "approved"):
                return Ending()
            # A conflict means that a sweep or a person moved the action first, so look again.
            with contextlib.suppress(Conflict):
                if prior is not None and not attempt.seen.same_args:
                    raise self._refusal(KeyConflict, self._conflict(prior))
                if prior is None or prior.status == "approved" or self._was_released(prior):
                    in_the_way = [other for other in attempt.seen.in_flight if other.id not in attempt.scope.enclosing]
                    if in_the_way and not attempt.unfillable:
                        await in_flight.clear(self._runner, in_the_way)
                        continue
                    found = await assess(self._runner, attempt, prior)
                    if found.consulted and attempt.lease_too([*found.consulted]):
                        raise _NeedsMoreLeases
                    return await self._decide(found, prior)
                if ending := await self._repeat(prior):
                    return ending
        raise self._refusal(ResourceBusy, "others kept changing this action. Retry.")

    def _conflict(self, prior: StoredAction) -> str:
        attempt, whose = self._attempt, f"by the gate {prior.gate}"
        if prior.gate == self._gate.name:
            then, now = (
                msgspec.json.decode(a or "{}") for a in (prior.intent and prior.intent.args, attempt.args.json)
            )
            names = [name for name in then if then[name] != now.get(name) and name not in self._gate.ignore]
            whose = "with other arguments" + (f" ({', '.join(names)})" if names else "")
        advice = "Ask a person before you do anything else about it."
        if prior.status in ("pending_review", "approved"):
            advice = "Only that call, exactly as it was made, can run."
        return f"the key {attempt.key} was already used {whose}: action {prior.id} is {prior.status}. {advice}"

    def _was_released(self, prior: StoredAction) -> bool:
        held_for = prior.status == "pending_review" and Recorded(prior).detail.quarantines
        return bool(held_for) and not self._attempt.seen.quarantines

    async def _repeat(self, prior: StoredAction) -> Ending | None:
        """Answer a call whose key is taken. Returns None if the key turns out to be free."""
        attempt = self._attempt
        if prior.status == "pending_review":
            raise self._refusal(ReviewRequired, prior.reason or "it awaits review", Verdict.HUMAN_REVIEW)
        if prior.status == "rejected":
            by, note = prior.rejection
            reason = f"{by or 'a person'} rejected this call" + (f", and said: {note}" if note else ".")
            raise self._refusal(ActionBlocked, reason)
        if prior.status in _SPENT:
            used = f"the key {attempt.key} is spent:" if attempt.key else "this call was made before, and"
            raise self._refusal(ActionBlocked, f"{used} {_SPENT[prior.status]}.")
        if prior.status == "running":
            raise self._in_doubt(f"{f'a call with the key {attempt.key}' if attempt.key else 'it'} is still running.")
        recorded = Recorded(prior)
        if prior.status == "committed":
            result = await self._result_again(recorded)
        else:
            try:
                found = await doubt.reconcile(self._runner, self._gate, recorded, attempt.known, attempt.given)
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

    async def _result_again(self, recorded: Recorded) -> Any:
        attempt = self._attempt
        result, lacking = recorded.whole_result()
        if not lacking:
            return result
        if self._gate.reconcile:
            found = await doubt.ask_reconcile(self._runner, self._gate, recorded, attempt.known, attempt.given)
            if found.status == "committed":
                return found.result
        partial = recorded.result(strict=False)
        attempt.note("repeated", result=capture(partial, attempt.known))
        reason = f"its result cannot be returned again, since {lacking}. A reconcile= on the gate could fetch it."
        raise AlreadyDone(reason, gate=self._gate.name, action_id=recorded.id, result=partial)

    async def _decide(self, found: Assessment, held: StoredAction | None) -> Ending:
        attempt, verdict, reason = self._attempt, found.verdict, found.reason
        rev, by = held.rev if held else 0, found.action.approved_by
        if verdict is Verdict.ALLOW:
            await self._effect.announce(attempt.judged("running", verdict, reason, rev, found.question, by=by))
            self._recorded = True
            if name := attempt.given.changed():
                await self._effect.call_off(f"its argument {name} changed while it was being judged")
                raise ArgumentsChanged(name, while_judged=True)
            return await self._effect.report(found.action, await self._effect.call(found.action))
        if verdict is Verdict.HUMAN_REVIEW:
            digest = approvals.state_digest(attempt.reads, attempt.writes, found.action.before)
            hold = attempt.judged(
                "pending_review", verdict, reason, rev, found.question, review="open", state_digest=digest
            )
            if hold.detail:
                hold.detail.shown_digest = found.shown_digest
            await journal.write(self._runner, hold)
            self._recorded = True
            if attempt.is_confined and attempt.outer.run == attempt.id:
                reason += f'; with no key, only a call inside audit.run("{attempt.id}") can spend its approval'
            raise self._refusal(ReviewRequired, reason, verdict)
        # To an agent, blocked means that it will never run. A sweep's own try leaves the approval for the next.
        if found.judged or not self._only:
            await journal.write(self._runner, attempt.judged("blocked", verdict, reason, rev, by=by))
            self._recorded, self.blocked = True, found.action
        error = ActionBlocked(reason, gate=self._gate.name, action_id=attempt.action_id, verdict=verdict)
        error.state = found.action.before if len(found.action.before) == len(self._gate.reads) else None
        raise error from found.cause

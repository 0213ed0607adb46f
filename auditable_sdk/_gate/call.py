"""What happens when a gated function is called: the gate itself, then its fallback and any notices.

Carry out an allowed action: the intent is durable before the function runs, and the outcome before it returns.

A gated call from start to end: take the leases, look up the key, judge, and act or refuse.

A gate in shadow mode: it records the verdict that it would have enforced, and always runs the function.

It takes no lease that another call could want, and gives a silent ledger little time.
"""

import contextlib
import functools
import inspect
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import CoroutineType
from typing import Any, Protocol

import msgspec

from auditable_ledger import clock, faults
from auditable_ledger.errors import Conflict, LedgerError
from auditable_ledger.ipc.leases import alive
from auditable_ledger.ipc.protocol import StoredAction
from auditable_ledger.tlog.record import Detail, Edge, Entry, Status, Step

from .._config import settings
from .._context import Frame
from .._tracing.span import paused_before_acting, status_after, steering_status
from .._tracing.wrapping import Args, Kwargs
from .._values.encode import capture, describe
from . import approvals, journal, notices, outcomes, reconcile, scope
from .action import Action, Verdict, copy_of
from .definition import Gate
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
from .judge import Assessment, assess
from .outcomes import outcome_of
from .recorded import Recorded
from .request import Attempt
from .runner import Runner

_PAUSED_LATE = (
    "it paused after it may have acted. Make interrupt() its first call, "
    "or give clean_errors=GraphInterrupt if nothing before that has an effect"
)


@dataclass
class Ending:
    """The function's own result or exception, carried past the coroutines, which would alter a StopIteration."""

    result: Any = None
    error: BaseException | None = None
    is_settled: bool = True  # False for a result that is, or may be, a failure

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class Host(Protocol):
    """What a protocol knows of the outcomes of the gates that run inside one of its requests."""

    def outcome_of(self, attempt: Attempt, result: Any) -> tuple[Status, str] | None:
        """None leaves it to the gate."""

    def is_clean(self, error: BaseException) -> bool: ...

    def raised_in_doubt(self, action_id: str) -> None: ...


host: ContextVar[Host | None] = ContextVar("auditable_gate_host", default=None)


class Effect:
    def __init__(
        self, runner: Runner, attempt: Attempt, function: Callable[[], Any], timeout: float | None = None
    ) -> None:
        self._runner = runner
        self._attempt = attempt
        self._gate = attempt.gate
        self._function = function
        self._timeout = timeout
        self._host = host.get()

    async def announce(self, intent: Entry) -> None:
        self._runner.raise_if_cancelled()
        faults.point("gate.before_intent")
        try:
            await journal.write(self._runner, intent, self._timeout)
            self._runner.raise_if_cancelled()
        except (Conflict, GeneratorExit):
            raise
        except BaseException as error:
            # The intent may be on disk, with nobody about to act on it. Say so, or its key would be in doubt.
            if not (self._gate.shadow and isinstance(error, LedgerError)):  # a shadow gate goes on to run it
                with contextlib.suppress(LedgerError):
                    settings.client().spool_durably(self._never_started(describe(error, self._attempt.known)))
            raise
        faults.point("gate.after_intent")

    async def call_off(self, why: str) -> None:
        await journal.write_outcome(self._runner, self._never_started(why))

    def _never_started(self, why: str) -> Entry:
        return self._attempt.ended("failed", "refused", Detail(error=f"it was never started: {why}"))

    async def call(self, action: Action) -> Ending:
        outer = scope.current.get()
        inside = scope.Scope(outer.holder, action, (*outer.enclosing, action.id), outer.undoes)
        try:
            with scope.entered(self._attempt.frame(action.id), inside):
                result = self._function()
                if self._gate.target.shape == "coroutine":
                    result = await self._runner.wait(result)
                if type(result) is CoroutineType and not self._gate.shadow:
                    result.close()
                    raise TypeError(
                        f"{self._gate.name} returned a coroutine, whose effect would happen outside the gate. "
                        "Put @gate on the `async def` itself, and await everything inside it."
                    )
        except GeneratorExit:
            raise  # nothing can be awaited now; the ledger sees the lease go, and records the doubt
        except BaseException as error:
            return Ending(error=error)
        faults.point("gate.after_effect")
        return Ending(result)

    async def report(self, action: Action, ending: Ending) -> Ending:
        error = ending.error
        outcome = await self._returned(action, ending) if error is None else self._failure(error)
        faults.point("gate.before_outcome")
        try:
            await journal.write_outcome(self._runner, outcome, self._timeout)
        except LedgerError as failure:
            if error is None and not self._gate.shadow:
                reason = f"it returned, but its outcome could not be recorded: {failure}"
                ending.error = ActionInDoubt(reason, gate=self._gate.name, action_id=self._attempt.action_id)
        faults.point("gate.after_outcome")
        return ending

    def _failure(self, error: BaseException) -> Entry:
        code = getattr(self._gate.target.inner, "__code__", None)
        clean = isinstance(error, self._gate.clean_errors) or paused_before_acting(error, code)
        clean = clean or bool(self._host and self._host.is_clean(error))
        if isinstance(error, ActionRefused) and error.doubt:
            clean = False
        status: Status = "failed" if clean else "in_doubt"
        detail, review = Detail(error=describe(error, self._attempt.known)), None
        if steering_status(error) == "paused":
            detail.error = None if clean else _PAUSED_LATE
        if status == "in_doubt" and isinstance(error, ActionRefused) and not self._gate.shadow:
            error.doubt = ActionInDoubt(f"inside it, {error}", gate=self._gate.name, action_id=self._attempt.action_id)
        if status == "in_doubt" and self._host and not self._gate.shadow:
            self._host.raised_in_doubt(self._attempt.action_id)
        if status == "in_doubt" and self._gate.reconcile is None and not self._gate.shadow:
            detail.reason = reconcile.needs_resolving(f"it raised {type(error).__name__} and the gate has no reconcile")
            review = "open"
        return self._attempt.ended(status, status_after(error), detail, review)

    async def _returned(self, action: Action, ending: Ending) -> Entry:
        attempt, gate = self._attempt, self._gate
        value = capture(ending.result, attempt.known)
        try:
            told = self._host and self._host.outcome_of(attempt, ending.result)
            status, why = told or await outcome_of(self._runner, gate, ending.result, attempt.known)
        except GeneratorExit:
            raise
        except BaseException as error:
            ending.error, status, why = error, "in_doubt", "it was interrupted before succeeded had judged its result"
        if status != "committed":
            ending.is_settled, detail, review = False, Detail(error=why, reason=why), None
            if status == "in_doubt" and gate.reconcile is None and not gate.shadow:
                detail.reason, review = reconcile.needs_resolving(f"{why}. The gate has no reconcile"), "open"
            return attempt.ended(status, "error", detail, review, result=value)
        written = outcomes.written(attempt.reads, attempt.writes) if gate.rewind and not gate.shadow else []
        moments, lagging = None, bool(written) and attempt.cost() != 0
        if attempt.reads:
            try:
                after = await gate.read_all(self._runner, attempt.arguments)
                moments = {"after": journal.captured(after, attempt.known)}
                if lagging and gate.rewind:
                    done = replace(action, result=ending.result, after=after)
                    with scope.only_looking():
                        shown = await outcomes.is_shown(
                            self._runner, gate.rewind, done, written, attempt.before, whole=True
                        )
                    lagging = not shown
            except GeneratorExit:
                raise
            except BaseException as error:  # the effect is real whatever becomes of this reading
                if not isinstance(error, Exception):
                    ending.error = error
        return attempt.ended("committed", "ok", Detail(), lagging=lagging, result=value, moments=moments)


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
            except reconcile.InTheWay as obstacle:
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
                        await reconcile.clear(self._runner, in_the_way)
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
                found = await reconcile.reconcile(self._runner, self._gate, recorded, attempt.known, attempt.given)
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
            found = await reconcile.ask_reconcile(self._runner, self._gate, recorded, attempt.known, attempt.given)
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


PATIENCE = 2.0

log = logging.getLogger("auditable")


async def run_in_shadow(runner: Runner, attempt: Attempt, function: Callable[[], Any]) -> Ending:
    timeout = min(PATIENCE, settings.client().timeout)
    effect = Effect(runner, attempt, function, timeout)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(await scope.acquire(runner, [alive(attempt.id)], 0, patience=timeout))
            stack.enter_context(scope.entered(attempt.frame(None), scope.current.get()._replace(judging=attempt)))
            action = await _announce(runner, attempt, effect, timeout)
        except LedgerError as error:
            log.warning("%s runs in shadow mode with no verdict: %s", attempt.gate.name, error)
        else:
            return await effect.report(action, await effect.call(action))
    ending = await effect.call(attempt.action({}, None))
    if ending.error is None:
        attempt.note("ok", result=capture(ending.result, attempt.known))
    else:
        attempt.note(status_after(ending.error), error=describe(ending.error, attempt.known))
    return ending


async def _announce(runner: Runner, attempt: Attempt, effect: Effect, timeout: float) -> Action:
    attempt.learn(await runner.blocking(settings.client().lookup, attempt.question(), timeout))
    found = await assess(runner, attempt, None)
    if attempt.seen.prior is None or attempt.key is None:
        # The key is claimed, so that a retry which spans the switch to enforcing does not act again.
        with contextlib.suppress(Conflict):
            await effect.announce(attempt.judged("running", found.verdict, found.reason, 0))
            return found.action
    attempt.key_digest = None
    reason = f"the key {attempt.key} was already used, so an enforcing gate would not have run this again"
    await effect.announce(attempt.judged("running", Verdict.BLOCK, reason, 0))
    return found.action


_TRIES = 5


async def call(runner: Runner, gate: Gate, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Ending:
    given = gate.target.arguments(instance, args, kwargs, strict=True)
    if gate.method:
        given = {gate.method.parameter: gate.method.receiver(instance, args, kwargs)} | given
    elif instance is not None and (unnamed := [name for name in gate.target.parameters[:1] if name not in given]):
        given = {unnamed[0]: instance} | given  # a function that was put on a class: its `self` is an argument
    function = functools.partial(wrapped, *args, **kwargs)
    if gate.shadow:
        return await run_in_shadow(runner, Attempt(gate, given), function)
    tries = 0
    while True:
        attempt = Attempt(gate, given)
        lifecycle = Lifecycle(runner, attempt, function)
        try:
            return await _identified(attempt, lifecycle)
        except ArgumentsChanged as changed:
            # The function gets the caller's own objects, so those are what must be judged.
            tries += changed.while_judged
            if tries == _TRIES:
                reason = f"its argument {changed.name} kept changing while it was being judged. Pass a copy, or an id."
                raise ActionBlocked(reason, gate=gate.name, action_id=attempt.action_id) from None
            continue
        except ActionBlocked:
            # Only for a call that will never run. One that is held, busy or in doubt may yet have its own effect.
            if gate.fallback is None or lifecycle.blocked is None or attempt.unfillable:
                raise
        finally:
            if runner.notices:
                await notices.deliver(runner)
        return await _fall_back(runner, attempt, lifecycle.blocked)


async def _identified(attempt: Attempt, lifecycle: Lifecycle) -> Ending:
    attempt.imply_key()
    ending = None
    try:
        ending = await lifecycle.run()
        return ending
    finally:
        if ending is None or ending.error is not None or not ending.is_settled:
            attempt.did_not_return()


async def _fall_back(runner: Runner, attempt: Attempt, action: Action) -> Ending:
    gate, outer, step_id, started_at = attempt.gate, attempt.outer, clock.new_id(), clock.now()
    assert gate.fallback is not None
    args: Args = (copy_of(action),)
    kwargs: Kwargs = {}
    if gate.fallback_is_drop_in:
        args, kwargs = gate.target.call_with({name: attempt.arguments[name] for name in gate.target.parameters})
        if gate.method and gate.method.parameter in inspect.signature(gate.fallback).parameters:
            args = (action.instance, *args)
    detail, result = Detail(edges=[Edge(step_id, attempt.id, None, "observed")]), None
    try:
        frame = Frame(outer.run, outer.agent, step_id, outer.scope, tuple(attempt.known), call=outer.call)
        with scope.entered(frame, attempt.scope):
            ending = Ending(await runner.call(gate.fallback, *args, **kwargs))
        result = capture(ending.result, attempt.known)
    except GeneratorExit:
        raise
    except BaseException as error:
        ending, detail.error = Ending(error=error), describe(error, attempt.known)
    name = getattr(gate.fallback, "__name__", "fallback")
    step = Step(step_id, status_after(ending.error), name, started_at, attempt.id, "fallback", action=action.id)
    attempt.observe(step, detail, result)
    return ending

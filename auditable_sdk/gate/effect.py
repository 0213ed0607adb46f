"""Carry out an allowed action: the intent is durable before the function runs, and the outcome before it returns."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import CoroutineType
from typing import Any, Protocol

from auditable_ledger import faults
from auditable_ledger.errors import Conflict, LedgerError
from auditable_ledger.record import Detail, Entry, Status

from ..capture import settings
from ..capture.codec import capture, describe
from ..capture.pauses import paused_before_acting, steering_status
from ..capture.recording import status_after
from . import doubt, journal, lag, scope
from .action import Action
from .attempt import Attempt
from .errors import ActionInDoubt, ActionRefused
from .outcomes import outcome_of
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
            detail.reason = doubt.needs_resolving(f"it raised {type(error).__name__} and the gate has no reconcile")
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
                detail.reason, review = doubt.needs_resolving(f"{why}. The gate has no reconcile"), "open"
            return attempt.ended(status, "error", detail, review, result=value)
        written = lag.written(attempt.reads, attempt.writes) if gate.rewind and not gate.shadow else []
        moments, lagging = None, bool(written) and attempt.cost() != 0
        if attempt.reads:
            try:
                after = await gate.read_all(self._runner, attempt.arguments)
                moments = {"after": journal.captured(after, attempt.known)}
                if lagging and gate.rewind:
                    done = replace(action, result=ending.result, after=after)
                    with scope.only_looking():
                        shown = await lag.is_shown(self._runner, gate.rewind, done, written, attempt.before, whole=True)
                    lagging = not shown
            except GeneratorExit:
                raise
            except BaseException as error:  # the effect is real whatever becomes of this reading
                if not isinstance(error, Exception):
                    ending.error = error
        return attempt.ended("committed", "ok", Detail(), lagging=lagging, result=value, moments=moments)

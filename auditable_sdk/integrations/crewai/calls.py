"""One request of a model for a tool. CrewAI may execute it once, six times, or not at all."""

import inspect
import logging
from typing import Any

from crewai.hooks import ToolCallHookContext
from crewai.tools.tool_failure import ToolFailure

from auditable_ledger.errors import LedgerError

from ..._context import HostCall
from ..._gate.errors import ActionInDoubt, ActionRefused, AlreadyDone
from ..._tracing.hosted import Hosted
from ..._tracing.tool_calls import Tool
from ..._tracing.wrapping import Target, Wrapper, declaration_of
from .._host import explain, left_in_doubt
from .agents import AgentRun
from .cache import Slot
from .places import Place
from .repeats import Retryable

log = logging.getLogger("auditable")


class ToolCall(Place):
    """Each execution is a step of its own. `step` is the latest."""

    def __init__(self, agent_run: AgentRun, context: ToolCallHookContext, function: Any) -> None:
        """`function` is that of a guarded tool. It is None for any other, whose executions are not seen."""
        self.agent_run, self.function = agent_run, function
        self.name: str = context.tool.name if context.tool else context.tool_name
        self.arguments = context.tool_input
        self.work = Retryable(agent_run.step.call or HostCall(agent_run.step.id))
        self.executed = self.failed = self.refused = self.finished = False
        # As CrewAI reported it. It reports nothing of a tool that does not exist.
        self.error: BaseException | str | None = None if context.tool else "the agent has no such tool"
        self._cache_name, self._asked_by = context.tool_name, agent_run.asker_of(context.tool_name)
        self._declaration = agent_run.declared.get(self.name) or agent_run.declared.get(context.tool_name)
        self._decorator = declaration_of(function)
        self._handler = agent_run.agent.tools_handler
        super().__init__(self._new_step(), agent_run)
        if slot := self._slot():
            slot.vet(self.step.outer.run)

    def surrounds(self) -> bool:
        return not self.finished  # also in a crew that the tool starts

    def _new_step(self) -> Hosted:
        step = Hosted("tool_call", self.name, self.agent_run.step.frame(), call=self.work, owns=self._is_the_tool)
        step.given(self.arguments)
        if self._asked_by:
            step.asked_by(self._asked_by.step.as_decision())
        return step

    def _is_the_tool(self, target: Target) -> bool:
        own = self._decorator and inspect.unwrap(self._decorator.target.function)
        return own is inspect.unwrap(target.function)

    def _slot(self) -> Slot | None:
        cache = self._handler and self._handler.cache
        return Slot(cache, self._cache_name, self.arguments) if cache else None

    def begin(self, arguments: dict[str, Any]) -> None:
        if self.executed:
            self.work.again()
            self.step = self._new_step()
        self.executed, self.failed = True, False
        self.step.given(arguments)
        self.step.declared(self._declaration, arguments)

    def returned(self, result: Any) -> None:
        if isinstance(result, ToolFailure):
            self.failed = True
            self.end(result.message)
        else:
            self.end(None, result)

    def raised(self, error: BaseException, *, is_last_try: bool) -> ToolFailure | str | None:
        """What to tell the model, where it is not for CrewAI to retry or to word."""
        self.failed = True
        error = _refusal_in(error) or error
        self.end(error, status="refused" if isinstance(error, ActionRefused) else None)
        if not isinstance(error, ActionRefused | ActionInDoubt):
            is_final = isinstance(error, AlreadyDone) or (is_last_try and isinstance(error, Exception))
            if not (is_final and (action_id := left_in_doubt(self.step))):
                self.failed = not isinstance(error, AlreadyDone)
                return explain(error) if isinstance(error, AlreadyDone) else None
            error = ActionInDoubt(f"it raised {type(error).__name__}: {error}", gate=self.name, action_id=action_id)
        self.refused = True
        return ToolFailure(message=explain(error), details={"error": type(error).__name__, "action": error.action_id})

    def may_be_cached(self, result: Any) -> bool:
        if (slot := self._slot()) is None or hasattr(self._decorator, "policy"):
            return False
        is_source = isinstance(self._decorator, Tool) and isinstance(self.function, Wrapper)
        try:
            return slot.admit(self.step, result, is_source=is_source)
        except LedgerError as error:
            log.warning("the result of %s is not cached, since its record cannot be read: %s", self.name, error)
            return False

    def finish(self, result: Any, *, blocked: bool = False) -> None:
        """CrewAI is about to show `result` to the model. `blocked`: another hook has stopped the call."""
        self.finished = True
        slot = self._slot()
        if not self.executed:
            if slot and (origin := slot.origin_of(result)):
                origin.repeat_in(self.step)
                self.end(None, result, "cached")
            elif self.error is not None:
                self.failed = True
                self.end(self.error)
            elif blocked or self.function is not None:  # by a hook, a usage limit, or the rule against identical calls
                self.end(result.message if isinstance(result, ToolFailure) else str(result), status="refused")
            else:
                self.step.declared(self._declaration, self.arguments)
                self.returned(result)
                if slot and not self.may_be_cached(result):
                    slot.vet(self.step.outer.run)
        if self.refused and self._handler:
            # Text mode would turn the same call away unasked, though a person may have approved it by then.
            self._handler.last_used_tool = None
        # CrewAI also reports a failure after the function has returned, if its result cannot be formatted or cached.
        self.work.finish(failed=self.failed or self.error is not None)
        self.agent_run.has_result(self.step.id)


def _refusal_in(error: BaseException) -> ActionRefused | ActionInDoubt | AlreadyDone | None:
    """What a task group's error comes to, if it holds only gates' answers. A doubt outweighs a refusal."""
    if not isinstance(error, BaseExceptionGroup):
        return error if isinstance(error, ActionRefused | ActionInDoubt | AlreadyDone) else None
    found = [_refusal_in(inner) for inner in error.exceptions]
    return (
        max(found, key=lambda inner: isinstance(getattr(inner, "doubt", None) or inner, ActionInDoubt))
        if all(found)
        else None
    )

"""An agent's try at a task, and the model calls that it makes.

Neither of CrewAI's two accounts of a model call is whole. A provider's events have its token counts, but a custom
model sends none. The executor's hooks see any model, but not an answer that is a list of native tool calls.
Whichever comes first opens a decision, and it is recorded before any tool that it asks for begins.
"""

from contextvars import ContextVar
from typing import Any

from crewai.types.usage_metrics import UsageMetrics
from crewai.utilities.string_utils import sanitize_tool_name

from ..._tracing.hosted import Hosted
from ..._tracing.resources import storable
from ..._tracing.span import NOTHING
from .places import Place, role_of
from .replies import basis_of, plain_messages, plain_reply


class AgentRun(Place):
    def __init__(self, agent: Any, task: Any, parent: Place) -> None:
        role = role_of(agent)
        super().__init__(Hosted("agent", role, parent.step.frame(), agent=role), parent)
        self.agent, self.task = agent, task
        self.step.given({"task": task.description})
        # Its last answer and the tool calls since. The rest of its conversation lies behind that answer.
        self.shown: list[str] = []
        self.decision: Decision | None = None
        parent.dependants.append(self)

    def decides(self, decision: "Decision") -> None:
        with self.lock:
            self.decision, decision.turn_of = decision, self
            for step_id in self.shown:
                decision.step.depends_on(step_id)

    def has_answered(self, decision: Hosted) -> None:
        behind = {edge.depends_on for edge in decision.edges}
        with self.lock:  # a planned step beside it may have added a result meanwhile
            self.shown = [decision.id, *(step_id for step_id in self.shown if step_id not in behind)]
        if self.parent and self.parent.step.kind == "task" and self.step.call:
            self.step.call.decision = decision.as_decision()  # for a gate in a callback or a guardrail

    def has_result(self, step_id: str) -> None:
        with self.lock:
            self.shown.append(step_id)

    def asker_of(self, tool: str) -> "Decision | None":
        """The decision that calls this tool, now on record. Planned steps run side by side, each with its own."""
        own = asking.get()
        if own and own.turn_of is self and own.calls_outside_the_loop(tool):
            return own
        self.settle()
        return self.decision

    def settle(self, error: BaseException | str | None = None, status: str | None = None) -> None:
        """Record the latest decision, if no hook has. Parallel tool calls all wait for this."""
        with self.lock:
            if self.decision:
                self.decision.conclude(error, status)

    def end(self, error: BaseException | str | None = None, result: Any = NOTHING, status: str | None = None) -> None:
        self.settle(error, status)
        super().end(error, result, status)


class Decision:
    def __init__(self, place: Place, llm: Any, messages: Any, executor: Any = None) -> None:
        model = str(getattr(llm, "model", None) or type(llm).__name__)
        self.step = Hosted("decision", model, place.step.frame())
        self.step.model = storable(model)
        self._llm, self._executor, self._length = llm, executor, len(messages or ())
        self._used_before = _used(llm)
        self.turn_of: AgentRun | None = None
        self._called: list[str] = []
        self.sent = executor is None  # whether a provider has said that it is making this call
        self.shown(messages)
        asking.set(self)

    def shown(self, messages: Any) -> None:
        self.step.given({"messages": plain_messages(messages)})

    def answered(self, answer: Any, usage: dict[str, Any] | None = None) -> None:
        if not self.step.ended:
            reply = plain_reply(answer, UsageMetrics.from_provider_dict(usage) or self._counted())
            self._called = [sanitize_tool_name(call["name"]) for call in reply["tool_calls"]]
            self.step.basis = basis_of(reply)
            self.step.end(None, reply)
            if self.turn_of:
                self.turn_of.has_answered(self.step)

    def calls_outside_the_loop(self, tool: str) -> bool:
        return self._executor is None and sanitize_tool_name(tool) in self._called

    def conclude(self, error: BaseException | str | None, status: str | None) -> None:
        """The executor adds native tool calls to the conversation before it makes them."""
        if self.step.ended:
            return
        since = self._executor.messages[self._length :] if self._executor else []
        if calls := next((message["tool_calls"] for message in since if message.get("tool_calls")), None):
            self.answered(calls)
        else:
            self.step.end(error or (None if status else "the model gave no answer"), status=status)

    def _counted(self) -> UsageMetrics | None:
        """What the model's running total grew by, unless another call has added to it too."""
        before, now = self._used_before, _used(self._llm)
        if not (before and now) or now.successful_requests != before.successful_requests + 1:
            return None
        fields = "prompt_tokens", "completion_tokens", "total_tokens"
        return UsageMetrics(**{field: getattr(now, field) - getattr(before, field) for field in fields})


asking: ContextVar[Decision | None] = ContextVar("auditable_crewai_decision", default=None)


def _used(llm: Any) -> UsageMetrics | None:
    summary = getattr(llm, "get_token_usage_summary", None)
    return summary() if summary else None

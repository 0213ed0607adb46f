"""Middleware for `create_agent`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware.types import AgentMiddleware, AgentState, ModelRequest, PrivateStateAttr
from langgraph.prebuilt.tool_node import ToolCallRequest

from auditable_ledger import clock

from ..._tracing.resources import Declare
from .handler import AuditHandler
from .runs import thread_id
from .tool_node import Answer, recording


class _State(AgentState[Any]):
    auditable_run: NotRequired[Annotated[str, PrivateStateAttr]]


class AuditMiddleware(AgentMiddleware[_State, Any]):
    """Records an agent's model and tool calls, and hands a gate's refusal to the model as a tool error.

    With a checkpointer, a call that is held for review pauses the agent instead.
    """

    state_schema = _State

    def __init__(self, declare: Declare | None = None) -> None:
        super().__init__()
        self._handler = AuditHandler(declare)

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        # With no thread, only the state lasts from one hook to the next.
        return None if thread_id() else {"auditable_run": clock.new_id()}

    async def abefore_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        return self.before_agent(state, runtime)

    def after_agent(self, state: _State, runtime: Any) -> None:
        with recording(self._handler, _run_in(state)):
            pass

    async def aafter_agent(self, state: _State, runtime: Any) -> None:
        self.after_agent(state, runtime)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        with recording(self._handler, _run_in(request.state), is_last=False):
            return handler(request)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        with recording(self._handler, _run_in(request.state), is_last=False):
            return await handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        with recording(self._handler, _run_in(request.state), is_last=False):
            return Answer(request).given_by(handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        with recording(self._handler, _run_in(request.state), is_last=False):
            return await Answer(request).awaited_from(handler)


def _run_in(state: Any) -> str | None:
    return state.get("auditable_run") if isinstance(state, dict) else None

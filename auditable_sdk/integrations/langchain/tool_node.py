"""A `ToolNode` that records its calls and answers refusals."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from auditable_ledger import clock

from ..._gate.errors import ReviewRequired
from ..._tracing.resources import Declare
from .answering import Answer, gathered_holds, recording, setting
from .handler import AuditHandler
from .holds import pause_for

# What the node's calls raised and it does not handle. Once it has a wrapper, a ToolNode would handle those too.
_unhandled: ContextVar[list[Exception]] = ContextVar("auditable_unhandled")


class AuditToolNode(ToolNode):
    """Takes `ToolNode`'s arguments, and `declare`. A gate's refusal goes to the model as a tool error.

    With a checkpointer, calls that are held for review pause the graph, once their siblings have finished.
    """

    def __init__(
        self, tools: Sequence[BaseTool | Callable[..., Any]], *, declare: Declare | None = None, **options: Any
    ) -> None:
        self._audit_handler = AuditHandler(declare)
        key = options.get("messages_key", "messages")
        theirs, theirs_async = options.pop("wrap_tool_call", None), options.pop("awrap_tool_call", None)

        def wrap(request: ToolCallRequest, execute: Callable[[ToolCallRequest], Any]) -> Any:
            if theirs:
                return theirs(request, lambda final: Answer(final, key).given_by(execute))
            answer = Answer(request, key)
            if not all(isinstance(error, GraphBubbleUp) for error in _unhandled.get()):
                return answer.failure("")  # the node is about to raise, and would not have begun this call
            try:
                return answer.given_by(execute)
            except Exception as error:
                return _put_off(answer, error)

        async def awrap(request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
            if theirs_async:
                return await theirs_async(request, lambda final: Answer(final, key).awaited_from(execute))
            answer = Answer(request, key)
            try:
                return await answer.awaited_from(execute)
            except Exception as error:
                return _put_off(answer, error)

        only_sync = theirs and not theirs_async  # LangGraph then uses that wrapper for async runs too
        super().__init__(tools, wrap_tool_call=wrap, awrap_tool_call=None if only_sync else awrap, **options)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._gathering():
            return super().invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._gathering():
            return await super().ainvoke(input, config, **kwargs)

    @contextlib.contextmanager
    def _gathering(self) -> Iterator[None]:
        """Raising at once would abandon an async sibling, perhaps in the middle of a payment."""
        outer = gathered_holds.get()
        holds: list[ReviewRequired] = [] if outer is None else outer
        errors: list[Exception] = []
        with (
            recording(self._audit_handler, clock.new_id()),
            setting(gathered_holds, holds),
            setting(_unhandled, errors),
        ):
            yield
        if errors:
            raise min(errors, key=lambda error: isinstance(error, GraphBubbleUp))
        if holds and outer is None:
            raise pause_for(holds)


def _put_off(answer: Answer, error: Exception) -> Any:
    _unhandled.get().append(error)
    return answer.failure("")


def audited(node: ToolNode) -> AuditToolNode:
    """A node with the same tools and settings. `ToolNode` has no public way to read its settings back."""
    return AuditToolNode(
        list(node.tools_by_name.values()),
        name=node.name,
        tags=node.tags,
        handle_tool_errors=node._handle_tool_errors,
        messages_key=node._messages_key,
        wrap_tool_call=node._wrap_tool_call,
        awrap_tool_call=node._awrap_tool_call,
    )

"""Carry out one of a model's tool calls, and answer a refusal as a tool error or a pause."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest

from ...capture.context import Frame, current
from ...capture.entries import RunEntry, note_graph
from ...capture.hosted import innermost
from ...capture.pauses import steering_status
from ...capture.resources import storable
from ...gate.errors import ActionRefused, ReviewRequired
from ..refusals import explain
from .handler import AuditHandler, attached, to_attach
from .holds import checkpointer_of, pause_for
from .messages import history_in
from .open_runs import ToolRequest, thread_id, tool_request

# Where a tool node gathers its held calls, to pause only once their siblings have finished.
gathered_holds: ContextVar[list[ReviewRequired] | None] = ContextVar("auditable_holds", default=None)


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the collector closes an abandoned coroutine in another context
            variable.reset(token)


@contextlib.contextmanager
def recording(handler: AuditHandler, run: str | None, *, is_last: bool = True) -> Iterator[None]:
    """Attach the handler to all that runs in the block. With no run around it, that is the thread's, or else `run`.

    Unless the block `is_last`, the run counts as paused until the next: no hook is told that its graph stops.
    """
    frame, host, entry, error = current.get(), innermost(), None, None
    if frame is None and host is None and (name := thread_id() or run):
        frame = Frame(storable(name, []))
        entry = RunEntry(frame.run, None)
    try:
        with setting(attached, to_attach(handler)), setting(current, frame):
            yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if frame and not host:
            note_graph(frame.run, paused=steering_status(error) == "paused" if error else not is_last)
        if entry:
            entry.end(error, [])


class Answer:
    def __init__(self, request: ToolCallRequest, messages_key: str = "messages") -> None:
        self._request = request
        self._can_pause = bool(checkpointer_of(getattr(request.runtime, "config", None)))
        self._seen = ToolRequest(request.tool_call, history_in(request.state, messages_key), self._can_pause)
        self._holds = gathered_holds.get()

    def given_by(self, execute: Callable[[ToolCallRequest], Any]) -> Any:
        try:
            with setting(tool_request, self._seen), setting(gathered_holds, None):
                return self._checked(execute(self._request))
        except ActionRefused as refusal:
            return self._refused(refusal)

    async def awaited_from(self, execute: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
        try:
            with setting(tool_request, self._seen), setting(gathered_holds, None):
                return self._checked(await execute(self._request))
        except ActionRefused as refusal:
            return self._refused(refusal)

    def _checked(self, result: Any) -> Any:
        """`handle_tool_errors`, or other middleware, may have made a message of the refusal before it reached us."""
        if isinstance(self._seen.error, ActionRefused) and isinstance(result, ToolMessage) and result.status == "error":
            raise self._seen.error
        return result

    def _refused(self, refusal: ActionRefused) -> ToolMessage:
        if refusal.doubt:
            raise refusal.doubt from refusal
        if isinstance(refusal, ReviewRequired) and self._can_pause:
            if self._holds is None:
                raise pause_for([refusal]) from None
            self._holds.append(refusal)
        return self.failure(explain(refusal))

    def failure(self, text: str) -> ToolMessage:
        call = self._request.tool_call
        return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")

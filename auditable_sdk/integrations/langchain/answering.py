"""Carry out one of a model's tool calls, and answer a refusal as a tool error or a pause."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest

from ..._context import Frame, current
from ..._gate.errors import ActionInDoubt, ActionRefused, AlreadyDone, ReviewRequired
from ..._tracing.entries import RunEntry, note_graph
from ..._tracing.hosted import innermost
from ..._tracing.resources import storable
from ..._tracing.span import steering_status
from .._host import explain, left_in_doubt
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
        frame = Frame(storable(name))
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
        except AlreadyDone as done:
            return self._repeated(done)

    async def awaited_from(self, execute: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
        try:
            with setting(tool_request, self._seen), setting(gathered_holds, None):
                return self._checked(await execute(self._request))
        except ActionRefused as refusal:
            return self._refused(refusal)
        except AlreadyDone as done:
            return self._repeated(done)

    def _checked(self, result: Any) -> Any:
        """`handle_tool_errors`, or other middleware, may have made a message of the error before it reached us."""
        if not (isinstance(result, ToolMessage) and result.status == "error"):
            return result
        if isinstance(error := self._seen.error, ActionRefused | AlreadyDone):
            raise error
        # Such a message asks the model to try again.
        doubt = error if isinstance(error, ActionInDoubt) else self._doubt(error or result.text)
        return result.model_copy(update={"content": explain(doubt)}) if doubt else result

    def _doubt(self, error: BaseException | str) -> ActionInDoubt | None:
        if not (action_id := self._seen.step and left_in_doubt(self._seen.step)):
            return None
        cause = f"it reported {error}" if isinstance(error, str) else f"it raised {type(error).__name__}: {error}"
        return ActionInDoubt(cause, gate=self._request.tool_call["name"], action_id=action_id)

    def _repeated(self, done: AlreadyDone) -> ToolMessage:
        if doubt := self._doubt(done):  # it passed out of another gated function
            raise doubt from done
        call = self._request.tool_call
        return ToolMessage(explain(done), name=call["name"], tool_call_id=call["id"])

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

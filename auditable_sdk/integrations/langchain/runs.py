"""LangChain's runs that are under way: the step that stands for each, and what identifies a call in one.

The table of runs is shared by all handlers, so that a run which two of them see is one step. A tool call or a node's
task keeps its identity when LangGraph executes it again.
"""

import re
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from ..._context import HostCall
from ..._tracing.hosted import Hosted, finders
from ..._tracing.wrapping import Target

_TASK_ID = re.compile(r":[0-9a-f-]{36}")


@dataclass
class ToolRequest:
    """A model's tool call, as a tool node or middleware sees it."""

    call: Mapping[str, Any]
    history: list[Any] | None
    is_checkpointed: bool
    # What the tool raised, which the node may turn into a message before we see it.
    error: BaseException | None = None
    step: Hosted | None = None


@dataclass
class RecordedGraph:
    """An instrumented graph that is running. It records itself and its nodes, so handlers leave those alone."""

    host: Hosted
    nodes: frozenset[str]
    run_id: UUID | None = None
    started: bool = False


@dataclass
class OpenRun:
    host: Hosted
    # False if the step belongs to an outer run, and this one is left out of the record.
    is_own: bool = True
    parent: "OpenRun | None" = None
    children: set[UUID] = field(default_factory=set)
    # True for a run of its own that may yet turn out to have a thread id.
    unnamed: bool = False
    inputs: Any = None
    shown: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None
    request: ToolRequest | None = None
    forget_task: Callable[[], object] | None = None
    # Set once it is seen to be a graph: whether one of its nodes has paused.
    paused: bool | None = None
    place: int | None = None  # in its parent, if that is a sequence
    sequence: dict[int, str] = field(default_factory=dict)

    def settled_host(self) -> Hosted:
        """Callbacks are not told `configurable`, so a plain chain's thread id shows only from inside it."""
        if self.unnamed:
            self.unnamed = False
            if thread := thread_id():
                self.host.enter_run(thread)
        return self.host


open_runs: dict[UUID | None, OpenRun] = {}
tool_request: ContextVar[ToolRequest | None] = ContextVar("auditable_tool_request", default=None)
recorded_graph: ContextVar[RecordedGraph | None] = ContextVar("auditable_graph", default=None)


def thread_id() -> str | None:
    thread = ((var_child_runnable_config.get() or {}).get("configurable") or {}).get("thread_id")
    return None if thread is None else str(thread)


def _around_here() -> Hosted | None:
    config = var_child_runnable_config.get()
    run = open_runs.get(getattr(config.get("callbacks"), "parent_run_id", None)) if config else None
    return run.settled_host() if run else None


finders.append(_around_here)


def is_the_tool(name: str, target: Target) -> bool:
    """Whether a decorated function that is being called is the tool of this name, and not one that the tool calls."""
    if target.name in (name, "_run", "_arun"):
        return True
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("auditable_sdk.", "wrapt")):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").startswith("langchain_core.tools"))


class TaskCall(HostCall):
    """`namespace` is that of the LangGraph task in which the call is made, if there is one."""

    namespace: str | None = None

    def part(self) -> str:
        metadata = (var_child_runnable_config.get() or {}).get("metadata") or {}
        return "" if metadata.get("langgraph_checkpoint_ns") in (None, self.namespace) else _place_of(metadata)

    def take(self, args_digest: str) -> int:
        return super().take(args_digest + self._attempt())

    def give_back(self, args_digest: str, ordinal: int) -> None:
        super().give_back(args_digest + self._attempt(), ordinal)

    def _attempt(self) -> str:
        """An inner task that is retried counts its calls from the start again."""
        if not self.part():
            return ""
        from langgraph.runtime import get_runtime  # a task is running, so LangGraph is installed

        info = getattr(get_runtime(), "execution_info", None)
        return f" {info.node_attempt}" if info else ""


class NodeCall(TaskCall):
    """The tool calls that a node makes for a model have ids of their own, so they share only what is `above` it."""

    above: tuple[str | int, ...] = ()


def _place_of(metadata: Mapping[str, Any]) -> str:
    """Where a task stands in its graph, and that graph in its caller. Task ids are left out, since they can change."""
    namespace = _TASK_ID.sub("", str(metadata.get("langgraph_checkpoint_ns")))
    return f"{namespace} {metadata.get('langgraph_step')} {metadata.get('langgraph_path')}"


def tool_call(outer: HostCall | None, call_id: str, use: str, metadata: Mapping[str, Any]) -> TaskCall:
    """Ids recur, so a call is also known by which `use` of its id it is, and by the call that it is made inside."""
    namespace = metadata.get("langgraph_checkpoint_ns")
    if isinstance(outer, NodeCall) and outer.namespace == namespace:
        above = outer.above
    else:  # a node can call a graph several times, and the namespace numbers those calls
        above = (*outer.identity, _TASK_ID.sub("", namespace or "")) if outer else ()
    call = TaskCall(*above, call_id, use)
    call.namespace = namespace
    return call

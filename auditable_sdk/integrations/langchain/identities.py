"""What identifies a tool call or a node's task when LangGraph executes it again."""

import re
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config

from ..._context import HostCall

_TASK_ID = re.compile(r":[0-9a-f-]{36}")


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

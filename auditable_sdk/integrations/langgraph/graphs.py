"""Copies of a builder or a compiled graph whose nodes are recorded."""

import functools
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from ..._tracing.resources import Declare, declarations
from ..langchain.handler import AuditHandler
from ..langchain.tool_node import audited
from .execution import Place
from .invocation import Channels
from .nodes import RecordedNode, functions_of
from .running import RecordingGraph
from .watching import lookups_of

G = TypeVar("G")


def instrument(graph: G, declare: Declare | None = None) -> G:
    """Return a copy of a builder or a compiled graph that records its nodes, and the models and tools inside them.

    `declare` gives reads and writes by the name of a node or a tool. A node's templates fill from its state.
    """
    declarations(declare)
    if isinstance(graph, StateGraph):
        builder = _recast(graph, _Builder)
        vars(builder).update({name: part.copy() for name, part in vars(graph).items() if isinstance(part, dict | set)})
        builder.branches.update({name: dict(branches) for name, branches in graph.branches.items()})
        builder._declare = {**getattr(graph, "_declare", {}), **(declare or {})}
        return cast(G, builder)
    if isinstance(graph, Pregel):
        return cast(G, _instrumented(graph, declare or {}))
    remedy = "Instrument its graph, or use AuditToolNode" if isinstance(graph, ToolNode) else "Try AuditHandler"
    raise TypeError(f"instrument takes a StateGraph or a compiled graph, not {type(graph).__name__!r}. {remedy}.")


def _recast(original: Any, mixin: type) -> Any:
    """A shallow copy, of a subclass. LangGraph copies a graph by its class, so that lasts through `with_config`."""
    twin = object.__new__(_subclass(original.__class__, mixin))
    vars(twin).update(vars(original))
    return twin


@functools.cache
def _subclass(cls: type, mixin: type) -> Any:
    return cls if issubclass(cls, mixin) else type(cls.__name__, (mixin, cls), {"__module__": cls.__module__})


def _instrumented(graph: Any, declare: Declare) -> Any:
    declare = {**getattr(graph, "_declare", {}), **declare}
    channels, declared, handler = Channels(graph.channels), declarations(declare), AuditHandler(declare)
    branches = getattr(getattr(graph, "builder", None), "branches", {})
    routers = [(branch.ends, _read_by(branch.path, channels)) for some in branches.values() for branch in some.values()]
    nodes = dict(graph.nodes)
    for name, node in graph.nodes.items():
        if name == START:
            continue
        bound = node.bound.bound if isinstance(node.bound, RecordedNode) else node.bound
        if is_subgraph := isinstance(bound, Pregel):
            bound = _instrumented(bound, declare)
        tools = _with_audited_tools(bound)
        bound = tools or bound
        offered = channels.names & frozenset([node.channels] if isinstance(node.channels, str) else node.channels)
        routed_on = frozenset().union(*(read for ends, read in routers if not ends or name in ends.values()))
        grade: Any = "inferred" if offered == channels.names else "declared"
        has_router = bool(branches.get(name))
        place = Place(name, offered, grade, has_router, routed_on, is_subgraph, declared.get(name), handler)
        place.wraps_tools = tools is not None and not isinstance(tools, ToolNode)
        nodes[name] = node.copy({"bound": RecordedNode(bound, place)})
    twin = _recast(graph, RecordingGraph)
    twin.nodes, twin._declare, twin._channels = nodes, declare, channels
    return twin


def _with_audited_tools(runnable: Any) -> Any:
    """If it is a ToolNode, perhaps behind bindings, retries or fallbacks, the same with refusals answered."""
    if isinstance(runnable, ToolNode):
        return audited(runnable) if type(runnable) is ToolNode else runnable
    for cls, field in (RunnableBindingBase, "bound"), (RunnableWithFallbacks, "runnable"):
        if isinstance(runnable, cls) and (inner := _with_audited_tools(getattr(runnable, field))):
            return cast(Any, runnable).model_copy(update={field: inner})
    return None


def _read_by(router: Any, channels: Channels) -> frozenset[str]:
    found = [lookups_of(function) for function in functions_of(router)]
    named = found[0].named if len(found) == 1 and found[0] else None
    return channels.names if named is None or not named <= channels.names else frozenset(named)


class _Builder:
    _declare: Declare

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        return _instrumented(super().compile(*args, **kwargs), self._declare)  # type: ignore[misc]

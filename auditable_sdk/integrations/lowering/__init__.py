"""Turn a LangGraph graph or a CrewAI crew into a plan, without running it."""

from typing import Any

from ...analysis.plan import PlanError
from .calls import Calls, Draft, Part
from .uses import instance_of

__all__ = ["lower"]


def lower(graph_or_crew: Any) -> dict[str, Any]:
    """The plan of a LangGraph builder or compiled graph, or of a crew, for `analyze_plan`. Instrumented or not."""
    draft = Draft()
    return draft.plan(_whole(Calls(draft, _whole), graph_or_crew, ""))


def _whole(calls: Calls, value: Any, name: str) -> Part:
    """`name` is that of the node which runs it, and empty for the outermost."""
    if instance_of(value, "langgraph.graph.state", "StateGraph", "CompiledStateGraph"):
        from .graphs import lower_graph

        return lower_graph(calls, value, name)
    if instance_of(value, "crewai.crew", "Crew"):
        from .crews import lower_crew

        return lower_crew(calls, value, name)
    if instance_of(value, "langchain_core.runnables.base", "RunnableBindingBase"):
        return _whole(calls, value.bound, name)
    is_functional = instance_of(value, "langgraph.pregel", "Pregel")
    what = (
        "a graph with no declared edges, as @entrypoint makes" if is_functional else f"of type {type(value).__name__}"
    )
    raise PlanError(f"this is {what}. Name a LangGraph StateGraph, a graph compiled from one, or a CrewAI Crew.")

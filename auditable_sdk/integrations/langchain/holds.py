"""Turn a call that is held for review into a LangGraph interrupt.

It is raised directly and not through `interrupt()`, whose answers are matched by position: a held call takes no
answer, so it cannot be given another's, nor shift the answers to the graph's own questions.
"""

from collections.abc import Iterable
from hashlib import sha256

from langchain_core.runnables import RunnableConfig
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from ..._gate.errors import ReviewRequired


def checkpointer_of(config: RunnableConfig | None) -> object:
    return ((config or {}).get("configurable") or {}).get(CONFIG_KEY_CHECKPOINTER) or None


def pause_for(holds: Iterable[ReviewRequired]) -> GraphInterrupt:
    reasons = {str(hold.action_id): hold.reason for hold in holds}
    return GraphInterrupt(
        [Interrupt({"action_id": id, "reason": reason}, _interrupt_id(id)) for id, reason in sorted(reasons.items())]
    )


def is_hold(interrupt: Interrupt) -> bool:
    return isinstance(interrupt.value, dict) and interrupt.id == _interrupt_id(str(interrupt.value.get("action_id")))


def _interrupt_id(action_id: str) -> str:
    return sha256(action_id.encode()).hexdigest()[:32]  # the shape that LangGraph takes for an id in a resume map

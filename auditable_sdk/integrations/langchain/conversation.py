"""What this process remembers of a run, to link a decision to what it was shown and a tool call to its decision."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from auditable_ledger.tlog.record import Decision

from .messages import Reply, times_answered

_KEPT = 1000
_RECOGNISED_BY = 200  # characters of a document


class Conversation:
    def __init__(self) -> None:
        self.secrets: list[str] = []
        self.asked: dict[str, tuple[Decision, int]] = {}  # by tool-call id, with which use of that id it was
        self._answered: dict[str, str] = {}
        self._replies: dict[str, str] = {}
        self._retrievals: deque[tuple[str, list[str]]] = deque(maxlen=16)

    def decided(self, decision: Decision, shown: Sequence[BaseMessage], reply: Reply) -> None:
        if reply.message.id:
            _keep(self._replies, reply.message.id, decision.step)
        for call in reply.tool_calls:
            _keep(self.asked, call["id"], (decision, times_answered(shown, call["id"])))

    def answered(self, call_id: str, step_id: str) -> None:
        _keep(self._answered, call_id, step_id)

    def retrieved(self, step_id: str, texts: list[str]) -> None:
        self._retrievals.append((step_id, [head for text in texts if (head := text.strip()[:_RECOGNISED_BY])]))

    def behind(self, shown: Sequence[BaseMessage]) -> Iterator[str]:
        """The steps whose output is new in this prompt. Older ones lie behind the previous decision."""
        fresh = []
        for message in reversed(shown):
            if isinstance(message, AIMessage):
                if step_id := self._replies.get(message.id or ""):
                    yield step_id
                break
            fresh.append(message)
            if isinstance(message, ToolMessage) and (step_id := self._answered.get(message.tool_call_id)):
                yield step_id
        if self._retrievals:
            prompt = "\n".join(str(message.text) for message in (*fresh, *shown[:1]))
            yield from (step_id for step_id, heads in list(self._retrievals) if any(head in prompt for head in heads))


def _keep(memory: dict[str, Any], key: str, value: Any) -> None:
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > 2 * _KEPT:
        for old in list(memory)[:_KEPT]:
            memory.pop(old, None)


@functools.lru_cache(maxsize=1024)
def conversation(run: str) -> Conversation:
    return Conversation()

"""Which requests the user did not agree to, where the server asks with a request of its own (before 2026-07-28).

Over stdio such a question does not say which call it belongs to, unless that is a task. So a no counts against every
request that was open when the question was asked, and still is.
"""

import threading
from collections.abc import Iterable

from ..mcp_steps import ELICIT, Json, is_declined, mapping
from .messages import CANCELLED, Id, id_of

_RELATED_TASK = "io.modelcontextprotocol/related-task"


def task_owner(task_id: object) -> Id:
    return f"task\0{task_id}"


class Elicitations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unanswered: dict[Id, set[Id]] = {}  # each question, with the open requests that may have asked it
        self._declined: set[Id] = set()

    def from_server(self, message: Json, open_requests: Iterable[Id]) -> None:
        method, params = message.get("method"), mapping(message.get("params"))
        if method == ELICIT and (id := id_of(message)) is not None:
            task = mapping(mapping(params.get("_meta")).get(_RELATED_TASK)).get("taskId")
            with self._lock:
                self._unanswered[id] = set(open_requests) if task is None else {task_owner(task)}
        elif method == CANCELLED:  # it has stopped waiting
            self._end(id_of(params, "requestId"), declined=True)

    def from_client(self, answer: Json) -> None:
        self._end(id_of(answer), declined="result" not in answer or is_declined(answer["result"]))

    def _end(self, question: Id | None, *, declined: bool) -> None:
        with self._lock:
            if question is not None and (owners := self._unanswered.pop(question, None)) and declined:
                self._declined |= owners

    def close(self, request: Id) -> bool:
        """The request is over. True if it met a no, or leaves a question unanswered that can only be its own."""
        with self._lock:
            declined = request in self._declined or {request} in self._unanswered.values()
            self._declined.discard(request)
            for owners in self._unanswered.values():
                owners.discard(request)
        return declined

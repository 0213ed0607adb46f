"""What the protocol says of the gates that run inside one request: a no from the user, a question, or an error."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types

from auditable_ledger.errors import LedgerError
from auditable_ledger.tlog.record import Status

from ..._gate import scope
from ..._gate.definition import Gate
from ..._gate.recorded import load_one
from ..._gate.request import Request
from ..mcp_steps import DECLINED, RETRY_CODES, Json, error_in, is_declined, mapping
from .client import wire


def asks_for_a_retry(error: BaseException) -> bool:
    is_the_sdks = any(cls.__module__ == "mcp.shared.exceptions" for cls in type(error).__mro__)
    return is_the_sdks and getattr(getattr(error, "error", None), "code", None) in RETRY_CODES


def _as_result(value: Any) -> Json | None:
    """The wire form of what a function returned, if it used the SDK's own types."""
    if isinstance(value, types.Result):
        return wire(value)
    content, structured = value if type(value) is tuple and len(value) == 2 else (value, None)  # as 1.x allows
    blocks = content if isinstance(content, list) else [content]
    texts = [wire(block) for block in blocks if isinstance(block, types.TextContent)]
    return {"content": texts, "structuredContent": structured} if texts else None


class Outcomes:
    """The gate's `Host`. `tool` gives the gate that is the tool itself, if there is one."""

    def __init__(self, params: Json, tool: Callable[[], Gate | None]) -> None:
        self._tool = tool
        self.declined = any(map(is_declined, mapping(params.get("inputResponses")).values()))
        self._declined_inside: set[str] = set()
        self._raised: list[str] = []
        self.asked_under_a_key = False

    async def elicit(self, answer: Awaitable[Any]) -> Any:
        """Await the answer to a question. One that never comes is no yes either."""
        agreed = False
        try:
            result = await answer
            agreed = not is_declined(wire(result))
            return result
        finally:
            if not agreed:
                self.declined = True
                self._declined_inside.update(scope.current.get().enclosing)

    def outcome_of(self, request: Request, action_id: str, result: Any) -> tuple[Status, str] | None:
        gate, said = request.gate, _as_result(result) or {}
        if said.get("resultType") == "input_required":
            if gate.key and not gate.shadow:  # to free the key, it would have to be known that nothing happened
                self.asked_under_a_key = True
                return "in_doubt", "it returned a question for the user, after it may have acted"
            return "failed", "it returned a question for the user. The next round is an action of its own"
        if gate.succeeded:
            return None
        # A function that is called after a no, and cannot see it, is called on purpose.
        sees_answers = gate is self._tool() or request.given.is_partial
        if action_id in self._declined_inside or (self.declined and sees_answers):
            return "in_doubt", f"{DECLINED}. Give the gate succeeded= to decide"
        if said and (look := error_in(said)):
            return "in_doubt", f"it returned {look}, which looks like an error. Give the gate succeeded= to decide"
        return None

    def is_clean(self, error: BaseException) -> bool:
        return asks_for_a_retry(error)

    def raised_in_doubt(self, action_id: str) -> None:
        self._raised.append(action_id)

    def unsettled(self) -> str | None:
        """An action whose function raised, and that the tool has not settled since."""
        for action_id in self._raised:
            with contextlib.suppress(LedgerError, LookupError):
                if load_one(action_id).stored.status != "in_doubt":
                    continue
            return action_id
        return None

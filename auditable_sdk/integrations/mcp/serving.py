"""The server's side, as far as the two SDKs agree: the run of a request, its step, and what a refusal says."""

import inspect
from collections import OrderedDict
from contextvars import ContextVar
from typing import Any, Self

from auditable_ledger import clock

from ..._context import Frame, HostCall
from ..._gate import definition
from ..._gate import outcomes as effect
from ..._gate.errors import ActionInDoubt, ActionRefused, AlreadyDone
from ..._tracing.hosted import locate
from ..._tracing.wrapping import Target, declaration_of
from ..mcp_steps import (
    CALL,
    Exchange,
    Json,
    Peer,
    already_ran_result,
    doubt_result,
    frame_from,
    is_complete,
    refusal_result,
    with_warning,
)
from .client import wire
from .outcomes import Outcomes

_MOST_SESSIONS = 10_000
_PART_RAN = "{} stopped, because {} Do not do that part again, nor another way."
_RETURNED = "{} may have run, but its result could not be given. Do not try it another way."


class Sessions:
    """A run for each session. No SDK says when one ends, so the least recently used is forgotten."""

    def __init__(self) -> None:
        self._runs: OrderedDict[int, tuple[object, str]] = OrderedDict()

    def frame(self, meta: Any, session: object | None) -> Frame:
        """`session` is any object that lasts as long as the session does, or None if there are no sessions."""
        run = clock.new_id()
        if session is not None:
            _, run = self._runs[id(session)] = self._runs.pop(id(session), (session, run))
            if len(self._runs) > _MOST_SESSIONS:
                self._runs.popitem(last=False)
        around = locate()
        return frame_from(meta, around if around and not around.silent else Frame(run))


class Serving:
    """One request, while its handler runs. `high` is the high-level server, if there is one."""

    request: object = None

    def __init__(
        self, peer: Peer, high: Any, method: str, params: Json, outer: Frame, call: HostCall | None = None
    ) -> None:
        self._is_call, name = method == CALL, str(params.get("name"))
        tools = getattr(high, "_tool_manager", None)  # nothing public says which function a tool is
        self._tool = tools.get_tool(name) if tools and self._is_call else None
        if self._tool:
            peer.annotations[name] = wire(self._tool.annotations or {})
        self.exchange = Exchange(peer, method, params, outer, call=call, owns=self._owns if self._is_call else None)
        self.gate: definition.Gate | None = None  # set if the tool itself proves to be a gate that enforces
        self.raised: BaseException | None = None  # what the SDK turned into a tool error
        self.outcomes = Outcomes(params, lambda: self.gate)

    def _owns(self, target: Target) -> bool:
        if self._tool is None:  # a low-level server has one handler for all its tools
            owned = target.name == self.exchange.name
        else:
            owned = bool(inspect.unwrap(target.function) == inspect.unwrap(self._tool.fn))
        if owned:
            known = [declaration_of(self._tool.fn)] if self._tool else list(definition.registry.values())
            found = next((each for each in known if each and (self._tool or each.target is target)), None)
            if isinstance(found, definition.Gate):
                self.gate = None if found.shadow else found
                self.exchange.described |= bool(found.reads or found.writes)
            elif found:
                self.exchange.described |= bool(found.resources)
        return owned

    def __enter__(self) -> Self:
        self._tokens = serving.set(self), effect.host.set(self.outcomes)
        self.exchange.host.__enter__()
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self.exchange.host.__exit__()
        serving.reset(self._tokens[0])
        effect.host.reset(self._tokens[1])
        if error is not None:
            self.exchange.failed(error)

    def doubt(self) -> str | None:
        latest = {call.action_id: call.outcome for call in self.exchange.host.gates}
        return next((action for action, outcome in latest.items() if outcome == "in_doubt"), None)

    def finish(self, result: Json) -> Json | None:
        """Record the answer. Returns the one to give instead, if the model must be told more."""
        error, better = self.raised if self._is_call and result.get("isError") else None, None
        if isinstance(error, ActionRefused | ActionInDoubt):
            better = refusal_result(error)
        elif isinstance(error, AlreadyDone):
            better = already_ran_result(error)
            if not self.gate:  # the rest of the tool did not run
                better["content"] = [{"type": "text", "text": _PART_RAN.format(self.exchange.name, error)}]
        if error and (action_id := self.doubt()):  # another gate's refusal, too, if it came out through this one
            better = doubt_result(better or result, self.exchange.name, action_id)
        elif error and self.gate and all(c.error is None for c in self.exchange.host.gates):  # as when its result fails the output schema
            better = with_warning(better or result, _RETURNED.format(self.exchange.name))
        elif self._is_call and not error and is_complete(result) and (action_id := self.doubt()):
            better = doubt_result(result, self.exchange.name, action_id)  # the tool caught its gate's exception
        if error and not better:
            self.exchange.failed(error)  # 2.x keeps its text from the client, but the ledger should have it
        else:
            self.exchange.answered(better or result)
        return better


serving: ContextVar[Serving | None] = ContextVar("auditable_mcp_serving", default=None)

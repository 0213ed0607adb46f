"""Servers on SDK 1.x, which has no middleware. The seam is the table of request handlers."""

import functools
import sys
from collections import UserDict
from typing import Any

from mcp import types

from ..mcp_steps import CALL, ELICIT, LIST, READ, Peer
from .client import MARK, wire
from .failures import cause_of
from .serving import Serving, Sessions, serving

_METHODS: dict[type, str] = {types.CallToolRequest: CALL, types.ReadResourceRequest: READ, types.ListToolsRequest: LIST}


class _Handlers(UserDict[type, Any]):
    """A view of the server's own table, so that it also covers handlers which are registered later."""

    def __init__(self, low: Any, high: Any, peer: Peer) -> None:
        self.data = low.request_handlers
        self._low, self._high, self._peer, self._sessions = low, high, peer, Sessions()

    def __getitem__(self, kind: type) -> Any:
        handler = self.data[kind]
        if (method := _METHODS.get(kind)) is None:
            return handler

        async def recorded(request: Any) -> Any:
            if method == LIST:
                self._peer.learn(method, wire(result := await handler(request)))
                return result
            if (outer_call := serving.get()) and outer_call.request is request:
                return await handler(request)  # a newer handler is passing the request on to an older one
            params = dict(request.params)
            outer = self._sessions.frame(wire(params["meta"] or {}), self._session())
            with Serving(self._peer, self._high, method, params, outer) as served:
                served.request = request
                result = await handler(request)
                better = served.finish(wire(result))
            return types.ServerResult(types.CallToolResult.model_validate(better)) if better else result

        return recorded

    def _session(self) -> object | None:
        try:
            session = self._low.request_context.session
        except LookupError:  # the handler was called directly
            return None
        if MARK not in vars(session):
            vars(session)[MARK] = self._peer
            _watch_questions(session)
        found: object = session.client_params
        return found


def _watch_questions(session: Any) -> None:
    send = session.send_request

    @functools.wraps(send)
    async def send_request(request: Any, *args: Any, **kwargs: Any) -> Any:
        answer, served = send(request, *args, **kwargs), serving.get()
        is_question = getattr(getattr(request, "root", request), "method", None) == ELICIT
        return await (served.outcomes.elicit(answer) if served and is_question else answer)

    session.send_request = send_request


def attach(low: Any, high: Any, peer: Peer) -> None:
    low.request_handlers = _Handlers(low, high, peer)
    make = low._make_error_result

    def make_error_result(message: str) -> Any:
        """The SDK's handler keeps only an exception's text. This is the one call that it makes while it has both."""
        if served := serving.get():
            served.raised = cause_of(sys.exception())
        return make(message)

    low._make_error_result = make_error_result

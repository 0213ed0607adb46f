"""Servers on SDK 2.x. The seam is middleware."""

import dataclasses
import functools
import importlib
import json
from typing import Any

from msgspec.structs import replace

from auditable_ledger import clock

from ..._context import HostCall
from ..._gate.errors import ActionInDoubt, ActionRefused, AlreadyDone
from .._host import explain
from ..mcp_steps import CALL, ELICIT, READ, RUN, Json, Peer, frame_from, mapping, tool_error
from .client import wire
from .failures import cause_of
from .serving import Serving, Sessions, serving

_FIRST_STATELESS_VERSION = "2026"
_OURS = "auditable:"
_TOLD_TO_THE_MODEL = ActionRefused, ActionInDoubt, AlreadyDone
_ONLY_STREAM = object()
_ASKED_INSIDE = (
    "{} asked for input from inside a gate with a key, whose action is now in doubt. "
    "The server must ask in a plain tool, and call the gated function from there."
)


def attach(server: Any, is_high: bool, peer: Peer) -> None:
    sessions, high = Sessions(), server if is_high else None

    async def middleware(ctx: Any, call_next: Any) -> Any:
        if ctx.method not in (CALL, READ) or ctx.request_id is None:
            result = await call_next(ctx)
            peer.learn(ctx.method, mapping(result))
            return result
        params = dict(ctx.params or {})
        stateless = ctx.protocol_version >= _FIRST_STATELESS_VERSION
        outer = sessions.frame(params.get("_meta"), _session(ctx, stateless))
        identity, declined = clock.new_id(), False
        if resumed := _resumed(params):
            identity, run, declined = resumed
            ctx = dataclasses.replace(ctx, params=params)
            if RUN not in mapping(params.get("_meta")):
                outer = replace(outer, run=frame_from({RUN: run}, outer).run)
        with Serving(peer, high, ctx.method, params, outer, HostCall(identity) if stateless else None) as served:
            served.outcomes.declined |= declined
            try:
                result = await call_next(ctx)
            except Exception as error:  # a low-level server would answer with a protocol error, which no model reads
                served.raised = cause = cause_of(error)
                if ctx.method != CALL or not (isinstance(cause, _TOLD_TO_THE_MODEL) or served.doubt()):
                    raise
                result = tool_error(f"Error executing tool {served.exchange.name}")
            answer = wire(result or {})
            if better := served.finish(answer):
                return _complete(answer | better, stateless)
        if answer.get("resultType") != "input_required":
            return result
        if served.outcomes.asked_under_a_key:
            return _complete(tool_error(_ASKED_INSIDE.format(served.exchange.name)), stateless)
        # The client will send the call again, under a new id. A gate that is the tool itself must then run again.
        state = [
            clock.new_id() if served.gate else identity,
            outer.run,
            served.outcomes.declined,
            answer.get("requestState"),
        ]
        return answer | {"requestState": _OURS + json.dumps(state)}

    server.middleware.append(middleware)
    if outgoing := getattr(importlib.import_module("mcp.server"), "OutgoingMiddleware", None):  # it is provisional
        server.middleware.append(outgoing(_watch_questions))
    if high:
        _keep_exceptions(high)


async def _watch_questions(message: Any, call_next: Any) -> Any:
    answer, served = call_next(message), serving.get()
    return await (served.outcomes.elicit(answer) if served and message.method == ELICIT else answer)


def _session(ctx: Any, stateless: bool) -> object | None:
    """`ctx.session` is new for each request. On a stateless connection, only a stream such as stdio has one client."""
    if stateless and ctx.request is not None:
        return None
    found: object = ctx.lifespan_context if stateless else ctx.session.client_params
    return _ONLY_STREAM if stateless and found is None else found


def _resumed(params: Json) -> tuple[str, Any, bool] | None:
    """The identity, run and any no that earlier rounds left in `requestState`. Puts the server's own state back."""
    state = params.get("requestState")
    if not (isinstance(state, str) and state.startswith(_OURS)):
        return None
    try:
        identity, run, declined, theirs = json.loads(state.removeprefix(_OURS))
    except (ValueError, TypeError, RecursionError):
        return None
    del params["requestState"]
    params.update({} if theirs is None else {"requestState": theirs})
    return str(identity), run, bool(declined)


def _complete(result: Json, stateless: bool) -> Json:
    return result | {"resultType": "complete"} if stateless else result


def _keep_exceptions(high: Any) -> None:
    """The high-level server hides an exception from middleware, and would log a refusal as a crash."""
    call, tool_failure = high.call_tool, importlib.import_module("mcp.server.mcpserver.exceptions").ToolError

    @functools.wraps(call)
    async def call_tool(*args: Any, **kwargs: Any) -> Any:
        try:
            return await call(*args, **kwargs)
        except Exception as error:
            cause = cause_of(error)
            if served := serving.get():
                served.raised = cause
            if isinstance(cause, _TOLD_TO_THE_MODEL):
                raise tool_failure(str(cause) if isinstance(cause, AlreadyDone) else explain(cause)) from cause
            raise

    high.call_tool = call_tool

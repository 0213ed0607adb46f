"""JSON-RPC, a message to a line. What a client sends is read strictly, so that no server can read it another way."""

import json
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

from ..steps import CALL, READ, RETRY_CODES, Json, is_unfinished, mapping, text_of

MAX_LINE = 64 << 20
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, SERVER_ERROR = -32700, -32600, -32601, -32602, -32000
CANCELLED, LIST_CHANGED, TASK_RESULT = "notifications/cancelled", "notifications/tools/list_changed", "tasks/result"
VERSION = "io.modelcontextprotocol/protocolVersion"
# From 2026-07-28 there is no handshake, and each request says these itself.
ENVELOPE = VERSION, "io.modelcontextprotocol/clientInfo", "io.modelcontextprotocol/clientCapabilities"

Id = str | int

_BOM = b"\xef\xbb\xbf"


class Rejected(ValueError):
    """A line that is not passed on. `id` is its request's, if that could be told."""

    def __init__(self, code: int, why: str, id: Id | None = None) -> None:
        super().__init__(why)
        self.code, self.id = code, id


def cleaned(line: bytes) -> bytes:
    """In JSON a carriage return is only space, but some readers would begin a new message there."""
    return line.removeprefix(_BOM).strip().replace(b"\r", b" ")


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    found: Json = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the key {name[:80]!r} appears twice")
        found[name] = value
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def strict_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def id_of(message: Json, field: str = "id") -> Id | None:
    found = message.get(field)
    return found if type(found) in (str, int) else None


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def lookalike(names: Iterable[str], known: Collection[str]) -> tuple[str, str] | None:
    """A name that a lenient server might take for a known one, and that one."""
    loose = {_loosely(name): name for name in known}
    return next(
        ((name, loose[_loosely(name)]) for name in names if name not in known and _loosely(name) in loose), None
    )


def from_client(line: bytes) -> Json:
    try:
        message = strict_json(line.decode())
    except ValueError as error:
        raise Rejected(PARSE_ERROR, f"this is not sound JSON: {error}", _id_if_any(line)) from None
    if not isinstance(message, dict):
        raise Rejected(INVALID_REQUEST, "a message is one JSON object. MCP has no batches: send one to a line")
    id, method = id_of(message) if "method" in message else None, message.get("method")
    if alike := lookalike(message, ("id", "method", "params")) or lookalike([str(method)], (CALL, READ)):
        raise Rejected(INVALID_REQUEST, "{!r} is spelt {!r}".format(*alike), id)
    if "method" not in message and ("result" in message or "error" in message):
        return message
    if not isinstance(method, str) or message.get("jsonrpc") != "2.0" or (id is None and "id" in message):
        raise Rejected(INVALID_REQUEST, 'a request has "jsonrpc": "2.0", a method, and a string or integer id', id)
    if method == CALL:
        params = mapping(message.get("params"))
        if id is None:
            raise Rejected(INVALID_REQUEST, "a tool call needs an id, or nobody would learn its outcome")
        if alike := lookalike(params, ("name", "arguments", "task")):
            raise Rejected(INVALID_PARAMS, "{!r} is spelt {!r}".format(*alike), id)
        if not (isinstance(params.get("name"), str) and isinstance(params.get("arguments"), dict | None)):
            raise Rejected(INVALID_PARAMS, "a tool call has a name, and its arguments are an object", id)
    return message


def _id_if_any(line: bytes) -> Id | None:
    try:
        message = mapping(json.loads(line.decode(errors="replace")))
    except (ValueError, RecursionError):
        return None
    return id_of(message) if "method" in message else None


def from_server(line: bytes) -> list[tuple[Json, bytes]]:
    """The messages in a line, each with its own line. None, if it is a banner or a log."""
    try:
        parsed = json.loads(line.decode(errors="replace"))
    except json.JSONDecodeError:
        return []
    except (ValueError, RecursionError):  # too long a number or too deep for us, but perhaps not for the client
        return [({}, line)] if line.startswith(b"{") and b'"jsonrpc"' in line else []
    if isinstance(parsed, list):
        return [(part, encoded(part)) for part in parsed if mapping(part).get("jsonrpc") == "2.0"]
    return [(parsed, line)] if mapping(parsed).get("jsonrpc") == "2.0" else []


def encoded(message: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0"} | message, separators=(",", ":")).encode()


def error_reply(id: Id | None, code: int, text: str) -> bytes:
    return encoded({"id": id, "error": {"code": code, "message": text}})


def is_stateless(params: Json) -> bool:
    return VERSION in mapping(params.get("_meta"))


def tool_reply(request: Json, result: Json) -> bytes:
    """An answer of the proxy's own, in the form that this request's protocol version needs."""
    params = request["params"]
    if params.get("task") is not None:  # it expects a task, and there is none
        error = {"code": SERVER_ERROR, "message": text_of(result), "data": result}
        return encoded({"id": request["id"], "error": error})
    kind = {"resultType": "complete"} if is_stateless(params) else {}
    return encoded({"id": request["id"], "result": result | kind})


class ToolFailed(Exception):
    """The server answered with an error, or not with a final result."""


class RetryRequired(Exception):
    """The server did not process the request, and its `error` tells the client what to do before it tries again."""

    def __init__(self, error: Json) -> None:
        super().__init__(str(error.get("message") or error["code"]))
        self.error = error


def raise_if_retry_required(reply: Json) -> None:
    if "result" not in reply and (error := mapping(reply.get("error"))).get("code") in RETRY_CODES:
        raise RetryRequired(error)


def failure_text(reply: Json) -> str | None:
    """What a reply says went wrong, as a protocol error or a tool error. None if it is a result."""
    if not isinstance(result := reply.get("result"), dict):
        return str(mapping(reply.get("error")).get("message") or "the server's reply held no result")
    return (text_of(result) or _json_text(result) or "the tool reported an error") if result.get("isError") else None


def _json_text(result: Json) -> str:
    structured = result.get("structuredContent")
    return "" if structured is None else json.dumps(structured, ensure_ascii=False)


def texts_of(reply: Json) -> list[str]:
    """What a config's patterns are matched against: the reply's text, then its structured content as JSON."""
    result = mapping(reply.get("result"))
    return [text for text in (failure_text(reply) or text_of(result), _json_text(result)) if text]


def result_of(reply: Json) -> Json:
    if (failure := failure_text(reply)) is not None:
        raise ToolFailed(failure)
    if is_unfinished(result := reply["result"]):
        raise ToolFailed("the tool asked for input or started a task, and the proxy has nobody to ask")
    return mapping(result)

"""What a server's reply says: its failure, or its result."""

import json

from ..mcp_steps import RETRY_CODES, Json, is_unfinished, mapping, text_of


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

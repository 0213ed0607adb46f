"""MCP requests as steps, for servers, clients and the proxy alike. Works on wire JSON, and imports no MCP SDK."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from auditable_ledger import clock
from auditable_ledger.errors import LedgerError

from ..._config import settings
from ..._context import RUN_SCOPE, Frame, GateCall, HostCall
from ..._gate.errors import ActionInDoubt, ActionRefused
from ..._gate.outcomes import looks_like_an_error
from ..._tracing.hosted import Hosted
from ..._tracing.resources import MAX_NAME, Declaration, storable
from ..._tracing.wrapping import Target
from .._host import Outcome

Json = dict[str, Any]

CALL, READ, LIST, ELICIT = "tools/call", "resources/read", "tools/list", "elicitation/create"
RUN, AGENT, STEP, LEDGER = "auditable/run", "auditable/agent", "auditable/step", "auditable/ledger"
SNAPSHOT, REFUSAL, ERROR = "auditable/snapshot", "auditable/refusal", "auditable/error"
# The protocol's errors for a request that was not processed, and that the client can put right and send again:
# headers that do not match, a missing capability, an unsupported version, and a URL that the user must visit.
RETRY_CODES = -32020, -32021, -32022, -32042

ALREADY_RAN = "This call has already run. Do not make it again."
DECLINED = "the user did not agree to the server's question"
_MAY_HAVE_RUN = "{} may have run, although it failed. Do not try it another way: the action must be settled first."
_STEP_ID = re.compile(r"[\w-]{8,64}", re.ASCII)


def mapping(value: Any) -> Json:
    """A part of a peer's message that should be an object."""
    return value if isinstance(value, dict) else {}


@functools.cache
def _digest_of(host: str, place: str) -> str:
    return sha256(f"{host}\0{place}".encode(errors="surrogatepass")).hexdigest()[:16]


def _this_ledger() -> str | None:
    try:
        directory = settings.client().directory
        if directory.store:  # the same from every host
            return _digest_of("", directory.shown)
        return _digest_of(os.uname().nodename, os.path.realpath(directory.path))
    except (LedgerError, ValueError):
        return None


def meta_for(frame: Frame) -> Json:
    """What a request's `_meta` says of where it comes from."""
    meta: Json = {} if frame.scope == RUN_SCOPE else {SNAPSHOT: False}  # a gate's own read is not the agent's
    if not frame.silent:
        meta |= {RUN: frame.run, AGENT: frame.agent, STEP: frame.step, LEDGER: _this_ledger()}
    return {name: value for name, value in meta.items() if value is not None}


def _name(value: Any) -> str | None:
    return storable(value) if isinstance(value, str) and 0 < len(value) <= MAX_NAME else None


def frame_from(meta: Any, otherwise: Frame) -> Frame:
    """Where a peer's request belongs. What is malformed is ignored, and nothing in it can switch recording off."""
    meta = mapping(meta)
    scope = None if meta.get(SNAPSHOT) is False else RUN_SCOPE
    if (run := _name(meta.get(RUN))) is None:
        return otherwise if scope else Frame(otherwise.run, otherwise.agent, scope=None)
    step = meta.get(STEP)
    is_here = isinstance(step, str) and _STEP_ID.fullmatch(step) and meta.get(LEDGER, "") == _this_ledger()
    return Frame(run, _name(meta.get(AGENT)), step if is_here else None, scope)


def text_of(result: Mapping[str, Any]) -> str:
    content = result.get("content")
    texts = [mapping(block).get("text") for block in content] if isinstance(content, list) else []
    return "\n".join(text for text in texts if isinstance(text, str))


def is_complete(result: Mapping[str, Any]) -> bool:
    """Some encoders write a field that was left unset as null or as empty text."""
    return (result.get("resultType") or "complete") == "complete"


def is_unfinished(result: Mapping[str, Any]) -> bool:
    """The server asks for input, or has started a task."""
    return not is_complete(result) or "taskId" in mapping(result.get("task"))


def is_declined(answer: Any) -> bool:
    """Whether a client's answer to a server's request is a no. A form that is sent with every box unticked is one."""
    action, form = mapping(answer).get("action"), mapping(mapping(answer).get("content"))
    return action not in (None, "accept") or (bool(form) and all(value is False for value in form.values()))


def payload(result: Mapping[str, Any]) -> Json:
    return {name: value for name, value in result.items() if name not in ("_meta", "resultType")}


def value_of(result: Json) -> Any:
    """Any JSON value. A null beside content is passed over, since some encoders write an unset field that way."""
    structured, content = result.get("structuredContent"), result.get("content")
    if structured is not None or ("structuredContent" in result and not content):
        return structured
    if not isinstance(content, list) or any(mapping(block).get("type") != "text" for block in content):
        return {"content": content}
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text_of(result)), dict):
            return parsed
    return {"text": text_of(result)}


def bare(value: Any) -> Any:
    """As the tool's own code returned it: without the object that an SDK or `value_of` put around it, and parsed."""
    if isinstance(value, dict) and [*value] in (["result"], ["text"]):
        (value,) = value.values()
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        return value.strip()
    return value


def error_in(result: Json) -> str | None:
    """What about a result that is not marked as an error suggests one, in its value or in any of its texts."""
    blocks = content if isinstance(content := result.get("content"), list) else []
    parts = value_of(result), *(mapping(block).get("text") for block in blocks)
    return next(filter(None, (looks_like_an_error(bare(part)) for part in parts)), None)


def tool_error(text: str) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": True}


def outcome_result(outcome: Outcome) -> Json:
    """A gate's answer as a tool error. The text is for the model, and `_meta` for the program around it."""
    assert outcome.error and outcome.text
    facts = {"error": type(outcome.error).__name__, "action_id": outcome.error.action_id}
    if isinstance(outcome.error, ActionRefused):
        facts["verdict"] = outcome.error.verdict.value
    # It quotes nothing of a partial result, since a model would take a placeholder for the real thing.
    text = f"{ALREADY_RAN} Its result cannot be given again." if outcome.kind == "already_done" else outcome.text
    return tool_error(text) | {"_meta": {REFUSAL: facts}}


def with_warning(result: Json, warning: str) -> Json:
    return result | {"content": [*result.get("content", []), {"type": "text", "text": warning}]}


def doubt_result(failure: Json, tool: str, action_id: str | None) -> Json:
    """A tool's own error, after which its action is in doubt."""
    facts = {REFUSAL: {"error": ActionInDoubt.__name__, "action_id": action_id}}
    return with_warning(failure, _MAY_HAVE_RUN.format(tool)) | {"_meta": mapping(failure.get("_meta")) | facts}


class Peer:
    """What is known of one server: its name, the user's declarations, and its tools' annotations."""

    def __init__(self, declared: dict[str, Declaration], name: str | None = None) -> None:
        self.declared, self.name = declared, name
        self.annotations: dict[str, Json] = {}
        self._unnamed = clock.new_id()

    def learn(self, method: str, result: Mapping[str, Any]) -> None:
        info = result.get("serverInfo") or mapping(result.get("_meta")).get("io.modelcontextprotocol/serverInfo")
        self.name = self.name or _name(mapping(info).get("name"))
        if method == LIST and isinstance(tools := result.get("tools"), list):
            for tool in map(mapping, tools):
                if isinstance(name := tool.get("name"), str):
                    self.annotations[name] = mapping(tool.get("annotations"))

    @property
    def resource(self) -> str:
        """Annotations do not say what a tool touches, so the whole server stands for it."""
        return "mcp/" + (self.name or self._unnamed).replace("%", "%25").replace("/", "%2F")

    def mode(self, tool: str) -> str | None:
        hints = self.annotations.get(tool, {})
        if hints.get("readOnlyHint") is True:
            return "read"
        said = any(hints.get(hint) is not None for hint in ("readOnlyHint", "destructiveHint", "idempotentHint"))
        return "write" if said else None


class Exchange:
    """One tool call or resource read, from its request to its answer."""

    def __init__(
        self,
        peer: Peer,
        method: str,
        params: Mapping[str, Any],
        outer: Frame,
        *,
        call: HostCall | None = None,
        owns: Callable[[Target], bool] | None = None,
    ) -> None:
        self._peer = peer
        self._uri = str(params.get("uri")) if method == READ else None
        self.name = "read_resource" if self._uri else str(params.get("name"))
        self.arguments = {"uri": self._uri} if self._uri else mapping(params.get("arguments"))
        self.host = Hosted("tool_call", self.name, outer, call=call, owns=owns)
        self.host.given(self.arguments)
        self.host.declared(peer.declared.get(self.name), self.arguments)
        # Something better than an annotation says what it touches.
        self.described = self.name in peer.declared

    def answered(self, result: Mapping[str, Any], status: str | None = None) -> None:
        facts = mapping(mapping(result.get("_meta")).get(REFUSAL))
        if facts.get("error") == ActionInDoubt.__name__ and (action_id := _name(facts.get("action_id"))):
            for calls in self.host.outer.gates:  # the server's gate cannot tell the tool calls around this one
                calls.append(GateCall(self.name, action_id, "in_doubt", None))
        if result.get("isError"):
            self.failed(text_of(result) or "the tool reported an error", "refused" if facts.get("verdict") else None)
        elif is_unfinished(result):
            self._infer(reads=False)
            self.host.end(status="paused")
        else:
            if self._uri:
                self.host.reads(self._uri, "observed")
            self._infer(reads=True)
            self.host.end(result=payload(result), status=status)

    def failed(self, error: BaseException | str, status: str | None = None) -> None:
        if status != "refused":  # any other error is no proof that nothing was written
            self._infer(reads=False)
        elif self.host.taken_over:
            self.host.touches.clear()
        self.host.end(error, status=status)

    def _infer(self, *, reads: bool) -> None:
        mode = None if self.described or self._uri or self.host.ended else self._peer.mode(self.name)
        if mode == "write":
            self.host.writes(self._peer.resource, "inferred")
        elif mode and reads:
            self.host.reads(self._peer.resource, "inferred")

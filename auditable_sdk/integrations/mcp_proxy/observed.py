"""Calls that pass through with no gate, and are recorded on the way."""

import contextlib
import logging

from ..._context import Frame
from ..._tracing.resources import Unfillable
from ..._values.encode import capture
from ..mcp_steps import CALL, Exchange, Json, Peer, is_unfinished, mapping
from .child import NoReply, Reply
from .paths import resolved
from .replies import ToolFailed, failure_text
from .rules import Rules
from .states import note_seen

log = logging.getLogger("auditable")


class Observed:
    def __init__(self, rules: Rules, peer: Peer, method: str, params: Json, outer: Frame) -> None:
        self._source = rules.sources.get(params["name"]) if method == CALL else None
        if method == CALL:
            params = params | {"arguments": resolved(params.get("arguments") or {}, rules.config.paths, acting=False)}
        self.exchange = Exchange(peer, method, params, outer)
        self.exchange.described |= self._source is not None

    def end(self, answer: Reply | NoReply, status: str = "interrupted") -> None:
        """Before the client hears, so that a gate which follows has this read."""
        if isinstance(answer, NoReply):
            self.exchange.failed(f"{answer}, so the outcome is unknown", status)
            return
        result = answer.message.get("result")
        if self._source and not is_unfinished(mapping(result)):
            self._note_read(answer.message)
        if isinstance(result, dict):
            self.exchange.answered(result)
        else:
            self.exchange.failed(failure_text(answer.message) or "")

    def _note_read(self, reply: Json) -> None:
        source, arguments, host = self._source, self.exchange.arguments, self.exchange.host
        assert source
        capture(arguments, known := list[str](), arguments=True)
        try:
            resource = source.template.fill(arguments, known)[1]
        except Unfillable as error:
            log.warning("%s is recorded without %s: %s.", source.tool, source.template.text, error)
            return
        with contextlib.suppress(ToolFailed):
            if source.reads_it_all(arguments):
                note_seen(host.outer, host.id, resource, host.started_at, source.state(reply, known), known)
                return
        host.reads(resource, "declared")

"""Turn records into spans: a trace for each run, and a span for each step once it has ended.

Ids derive from the ledger's own, so a span that is sent twice is the same span. Receivers
hide or drop a span whose parent never comes, so a step that never ends is sent unfinished.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf

from msgspec.structs import replace

from auditable_ledger import clock, queries
from auditable_ledger.queries import Row, first
from auditable_ledger.reader import Query

from . import conventions
from .conventions import Attributes
from .cursor import Awaited, Position
from .records import Stored, record_at
from .rows import gate_of

PATIENCE = 3600.0  # seconds that an export which will go on waits for a step to end
_MOST_LISTED = 128


@dataclass
class Span:
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    name: str
    start: str
    end: str
    attributes: Attributes
    error: str | None = None
    links: list[tuple[bytes, bytes]] = field(default_factory=list)


def _id(size: int, *parts: str) -> bytes:
    return sha256("\0".join(parts).encode()).digest()[:size]


def _whole_at(step: Row) -> float:
    """The `seq` of the record that makes a step whole. Its end can reach the ledger before its start."""
    return float(max(step["seq"], step["end_seq"])) if step.get("name") is not None and step["end_seq"] else inf


class Tracer:
    """A sink. If this is the `final` export, nothing will send the steps that are still running but this."""

    def __init__(self, send: Callable[[list[Span]], None], payloads: bool, final: bool) -> None:
        self._send, self._payloads, self._final = send, payloads, final

    def deliver(self, query: Query, page: list[Stored], position: Position) -> Position:
        builder = _Builder(query, self._payloads, page, dict(position.awaited))
        spans = [span for record in page for span in builder.spans_of(record)]
        if not page:
            spans += builder.overdue(self._final)
        if spans:
            self._send(spans)
        return replace(position, awaited=builder.awaited)


class _Builder:
    def __init__(self, query: Query, payloads: bool, page: list[Stored], awaited: dict[str, Awaited]) -> None:
        self._query, self._payloads, self.awaited = query, payloads, awaited
        self._page = {record.body.seq: record for record in page}
        self._ledger = first(query, queries.records.ID_AT, 0).get("record_id", "")
        self._runs: dict[str, Row] = {}

    def spans_of(self, record: Stored) -> Iterator[Span]:
        body = record.body
        if body.run is not None and (run := self._run(body.run)).get("seq") == body.seq and not run["bare"]:
            yield self._root(body.run, run)
        if body.step and body.run is not None:
            step = self._step(body.step.id)
            if _whole_at(step) == body.seq:
                self.awaited.pop(body.step.id, None)
                yield self._of_step(step)
            elif _whole_at(step) > body.seq:
                self.awaited.setdefault(body.step.id, Awaited(body.run, body.at))
            if (parent := body.step.parent) and _whole_at(self._step(parent)) > body.seq:
                self.awaited[parent] = Awaited(body.run, body.at)
        elif body.kind not in ("ledger", "run", "run_end", "touch", "settled"):
            yield self._of_event(record)

    def overdue(self, final: bool) -> Iterator[Span]:
        now = clock.now()
        for step_id, awaited in list(self.awaited.items()):
            step = self._step(step_id)
            if final or (_whole_at(step) == inf and clock.seconds_between(awaited.since, now) > PATIENCE):
                del self.awaited[step_id]
                yield self._of_step(step) if step.get("name") is not None else self._unrecorded(step_id, awaited)

    def _step(self, step_id: str) -> Row:
        return first(self._query, queries.steps.BRIEF, step_id)

    def _record(self, seq: int) -> Stored:
        return self._page.get(seq) or record_at(self._query, seq)

    def _run(self, run_id: str) -> Row:
        """A `bare` run is one call made outside any run, and that call is its root."""
        if run_id not in self._runs:
            self._runs[run_id] = first(self._query, queries.runs.WITH_FIRST_RECORD, run_id)
        return self._runs[run_id]

    def _trace_id(self, run_id: str) -> bytes:
        return _id(16, self._ledger, run_id)

    def _span_id(self, step_id: str) -> bytes:
        return _id(8, self._ledger, "step", step_id)

    def _root_id(self, run_id: str) -> bytes:
        return self._span_id(run_id) if self._run(run_id).get("bare") else _id(8, self._ledger, "run", run_id)

    def _span(
        self, run_id: str, span_id: bytes, parent: str | None, named: tuple[str, Attributes], start: str, end: str
    ) -> Span:
        parent_id = self._span_id(parent) if parent else self._root_id(run_id)
        attributes = named[1] | {"gen_ai.conversation.id": run_id, "auditable.run.id": run_id}
        parent_id = b"" if parent_id == span_id else parent_id
        return Span(self._trace_id(run_id), span_id, parent_id, named[0], start, max(start, end), attributes)

    def _root(self, run_id: str, run: Row) -> Span:
        end = max(first(self._query, queries.steps.LAST_TIME, run_id)["at"] or "", run["ended_at"] or "")
        named = conventions.operation("agent", None, run["agent"], None)
        span = self._span(run_id, self._root_id(run_id), None, named, run["started_at"], end)
        self._mark_failure(span, run["status"], run["error"])
        return span

    def _mark_failure(self, span: Span, status: str, error: str | None) -> None:
        if failure := conventions.error_type(status, error):
            span.attributes["error.type"] = failure
            span.error = (self._payloads and error) or failure

    def _unrecorded(self, step_id: str, awaited: Awaited) -> Span:
        """A decorated call is recorded when it ends, so one that died is known only from the calls inside it."""
        start = first(self._query, queries.steps.FIRST_TIME_INSIDE, awaited.run, step_id)["at"] or awaited.since
        named = conventions.operation("unfinished", None, None, None)
        span = self._span(awaited.run, self._span_id(step_id), None, named, start, awaited.since)
        span.attributes |= {"auditable.step.id": step_id, "auditable.step.status": "running"}
        return span

    def _of_step(self, step: Row) -> Span:
        start, end = self._record(step["seq"]), self._record(step["end_seq"] or step["seq"])
        named = conventions.operation(step["kind"], step["name"], step["agent"], step["model"])
        times = step["started_at"] or start.body.at, end.body.at
        span = self._span(step["run_id"], self._span_id(step["step_id"]), step["parent_id"], named, *times)
        span.attributes |= {f"auditable.step.{name}": step[name] for name in ("kind", "name", "status")}
        span.attributes |= {"auditable.step.id": step["step_id"], "auditable.action.id": step["action_id"]}
        if step["kind"] == "decision":
            span.attributes |= conventions.usage(end)
        self._mark_failure(span, step["status"], end.detail.error)
        for row in self._query(queries.resources.STEP_EDGES, [step["step_id"], _MOST_LISTED]):
            span.links.append((self._trace_id(row["run_id"]), self._span_id(row["step_id"])))
        for mode in ("read", "write") if self._payloads else ():
            rows = self._query(queries.resources.STEP_RESOURCES, [step["step_id"], mode, _MOST_LISTED])
            span.attributes[f"auditable.{mode}s"] = [row["resource"] for row in rows]
        return self._described(span, start, end)

    def _of_event(self, record: Stored) -> Span:
        """A review, a ruling, a gap and the like take no time. An action's go beneath the call that began it."""
        body, span_id = record.body, _id(8, self._ledger, "record", record.record_id)
        kind = "reversal" if body.kind == "compensation" else body.kind  # a note on one, not the call itself
        named = conventions.operation(kind, gate_of(self._query, record), body.agent, None)
        if body.run is not None and self._run(body.run):
            call = first(self._query, queries.steps.FIRST_CALL, body.run, body.action and body.action.id).get("step_id")
            span = self._span(body.run, span_id, call, named, body.at, body.at)
        else:
            span = Span(_id(16, self._ledger, record.record_id), span_id, b"", named[0], body.at, body.at, named[1])
        if body.facts:
            span.attributes["auditable.facts"] = json.dumps(body.facts, ensure_ascii=False)
        if body.kind == "gap":
            span.error = span.attributes["error.type"] = "gap"
        return self._described(span, record, record)

    def _described(self, span: Span, start: Stored, end: Stored) -> Span:
        span.attributes |= {"auditable.record.seq": end.body.seq, "auditable.record.id": end.record_id}
        span.attributes |= conventions.verdicts(start, end)
        if start.erased or end.erased:
            span.attributes["auditable.erased"] = True
        if self._payloads:
            span.attributes |= conventions.payload(span.attributes["gen_ai.operation.name"], start, end)
        return span

"""OpenTelemetry GenAI spans, as OTLP JSON or as the SDK's console exporter prints them. A trace is a run."""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from ..files import parsed
from ..trace import Record, Step, Trace, TraceError
from .messages import a_list, a_name, an_object, error_in, fields, label, text_of

_KINDS = {
    **dict.fromkeys(["chat", "text_completion", "generate_content"], "decision"),
    **dict.fromkeys(["invoke_agent", "create_agent"], "agent"),
    **dict.fromkeys(["execute_tool", "embeddings"], "tool_call"),
    "invoke_workflow": "chain",
    "retrieval": "retrieval",
    "handoff": "handoff",
}
_NAMES = "tool.name", "workflow.name", "data_source.id", "request.model"
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass
class _Span:
    where: str
    trace: str
    id: str
    parent: str | None
    start: int
    name: str
    attributes: dict[str, Any]
    error: str | None

    def get(self, name: str) -> Any:
        return parsed(self.attributes.get(f"gen_ai.{name}"))

    @property
    def kind(self) -> str | None:
        """None for a span that is not about GenAI, such as an HTTP request."""
        operation = (label(self.get("operation.name")) or "").lower()
        known = _KINDS.get(operation) or _KINDS.get(self.name.partition(" ")[0])
        return known or ("chain" if operation else "decision" if self.get("request.model") else None)


class OpenTelemetry:
    name = "otel"

    def detect(self, value: Any) -> bool:
        found = fields(value[0] if isinstance(value, list) and value else value)
        if {"messages", "role"} & {*found}:  # a log of messages may say which span wrote it
            return False
        return bool({"resourcespans", "spans", "spanid"} & {*found}) or "spanid" in fields(found.get("context"))

    def read(self, records: Iterable[Record]) -> Iterator[Trace]:
        traces: dict[str, dict[str, _Span]] = defaultdict(dict)
        where = "line 1"
        for record in records:
            where = record.where
            for span in map(_span, _unwrapped(record)):
                traces[span.trace][span.id] = span  # an exporter that retries sends a span twice
        runs = {id: spans for id, spans in traces.items() if any(span.kind for span in spans.values())}
        if not runs:
            raise TraceError(f"{where}: the file ends, and no span has the attribute gen_ai.operation.name.")
        return (_trace(id, spans) for id, spans in runs.items())


def _unwrapped(record: Record) -> Iterator[Record]:
    where, value = record
    spans = value if isinstance(value, list) else None
    if spans is None and "resourcespans" in (found := an_object(value, where, "a span")):
        resources = (an_object(r, where, "each of `resourceSpans`") for r in a_list(found, "resourceSpans", where))
        scopes = (s for resource in resources for s in a_list(resource, "scopeSpans", where, required=False))
        groups = (an_object(scope, where, "each of `scopeSpans`") for scope in scopes)
        spans = [span for group in groups for span in a_list(group, "spans", where, required=False)]
    elif spans is None and "spans" in found:
        spans = a_list(found, "spans", where)
    return iter([record]) if spans is None else (Record(f"{where}, span {n}", span) for n, span in enumerate(spans))


def _span(record: Record) -> _Span:
    where, span = record.where, an_object(record.value, record.where, "a span")
    ids = span | fields(span.get("context"))
    attributes = _attributes(span.get("attributes"), where)
    status = fields(span.get("status"))
    error = label(attributes.get("error.type"))
    code = (label(status.get("code", status.get("statuscode"))) or "").upper()
    if error or code == "2" or code.endswith("ERROR"):
        error = label(status.get("message") or status.get("description")) or error or "error"
    return _Span(
        where,
        a_name(label(ids.get("traceid")), where, "the span's trace id").lower(),
        a_name(label(ids.get("spanid")), where, "the span's id").lower(),
        (label(span.get("parentspanid") or span.get("parentid")) or "").lower() or None,
        _nanoseconds(span.get("starttimeunixnano", span.get("starttime")), where),
        label(span.get("name")) or "",
        attributes,
        error,
    )


def _nanoseconds(value: Any, where: str) -> int:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return round(value * 1e9 if value < 1e11 else value) if isinstance(value, float) else int(value or 0)
    try:
        moment = datetime.fromisoformat(str(value).strip())
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    except (ValueError, OverflowError):
        raise TraceError(f"{where}: the start time {str(value)[:40]!r} is neither nanoseconds nor ISO 8601.") from None


def _attributes(value: Any, where: str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    pairs = a_list({"attributes": value}, "attributes", where, required=False)
    entries = (an_object(pair, where, "an attribute") for pair in pairs)
    return {a_name(e.get("key"), where, "an attribute's `key`"): _plain(e.get("value"), where) for e in entries}


def _plain(value: Any, where: str) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not isinstance(value, dict):
        return value
    kind, inner = next(iter(fields(value).items()), ("", None))
    if kind == "arrayvalue":
        return [_plain(item, where) for item in a_list(fields(inner), "values", where, required=False)]
    return _attributes(fields(inner).get("values"), where) if kind == "kvlistvalue" else inner


def _in_order(spans: dict[str, _Span]) -> Iterator[_Span]:
    """By start, but never before a parent: clocks differ between hosts."""
    children: dict[str | None, list[tuple[int, int, str]]] = defaultdict(list)
    for place, span in enumerate(spans.values()):
        children[span.parent if span.parent in spans else None].append((span.start, place, span.id))
    ready = sorted(children.pop(None, []))
    while ready:
        *_, id = heapq.heappop(ready)
        yield spans[id]
        for child in children.pop(id, []):
            heapq.heappush(ready, child)
    for stranded in children.values():
        span = spans[stranded[0][2]]
        raise TraceError(f"{span.where}: the parents of span {span.id} go round in a circle.")


def _trace(id: str, spans: dict[str, _Span]) -> Trace:
    trace = Trace([], id)
    holder: dict[str | None, int | None] = {}  # by span: its own step, or else the nearest above it
    deciding: dict[int | None, int] = {}
    told: dict[str, None] = {}
    for span in _in_order(spans):
        parent = holder[span.id] = holder.get(span.parent)
        if (kind := span.kind) is None:
            continue
        idx = holder[span.id] = len(trace.steps)
        agent = label(span.get("agent.name")) or (None if parent is None else trace.steps[parent].agent)
        names = (label(span.get(name)) for name in (("agent.name",) if kind == "agent" else _NAMES))
        name = next(filter(None, names), None) or span.name.partition(" ")[2] or span.name
        step = Step(kind, name, agent, parent=parent, message=idx, step_id=span.id)
        if kind == "decision":
            deciding[parent] = idx
            step.text = "\n".join(_said(span.get("output.messages")))
            told |= dict.fromkeys(_said(span.get("input.messages"), "user", "system"))
        elif kind in ("tool_call", "retrieval"):
            step.args = span.get("tool.call.arguments" if kind == "tool_call" else "retrieval.query.text")
            step.result = span.get("tool.call.result" if kind == "tool_call" else "retrieval.documents")
            step.asked_by = deciding.get(parent)
        step.error = span.error or error_in(step.result)
        # Our own export says more than the conventions can, such as that a gate ran nothing.
        step.status = label(span.attributes.get("auditable.step.status")) or ("error" if step.error else "ok")
        trace.steps.append(step)
    trace.task, trace.messages = "\n".join(told), len(trace.steps)
    return trace


def _said(messages: Any, *roles: str) -> Iterator[str]:
    for message in map(fields, messages if isinstance(messages, list) else ()):
        if not roles or message.get("role") in roles:
            yield text_of(message.get("parts", message.get("content")))

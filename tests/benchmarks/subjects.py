"""The things that are timed. Each runs in a process of its own: subjects.py NAME PAYLOAD FOLDER

A subject reads a number of calls from each line of its input, and answers with each call's nanoseconds.
Every call gets a payload of its own, which is made outside the timer.
"""

import itertools
import json
import sqlite3
import sys
import time

PROSE = "Please settle the March invoice from our usual vendor, and keep the receipt on file for the audit. " * 12
# Its colons, dashes, underscores, address and long identifier each send the search for secrets a longer way.
MAIL = (
    "From: jane.doe@example.com\nSubject: Re: invoice INV-2026-0317\n\nI checked it against purchase_order 4471, "
    "due 2026-04-01 at 17:00. A follow-up is at https://example.com/billing?page=2 under the reference "
    "550e8400-e29b-41d4-a716-446655440000. Please settle it, and keep the receipt on file for the audit.\n"
) * 5


def _text(source, number):
    start = number % 97
    return f"{number:07} {source[start : start + 1002]}"


def _fields(text):
    return {f"field_{n:02}": text[n * 36 : n * 36 + 36] for n in range(20)}


MAKERS = {
    "fields": lambda number: _fields(_text(PROSE, number)),
    "text": lambda number: {"message": _text(PROSE, number)},
    "mail": lambda number: {"message": _text(MAIL, number)},
    "growing": lambda number: {f"order_{number // 10}": f"paid {number}"},  # ever new keys, to fill any cache
}
PAYLOADS = {name: make(0) for name, make in MAKERS.items()}


def work(request):
    return {"ok": True}


def timed(call, payloads, count):
    times = []
    for payload in itertools.islice(payloads, count):
        start = time.perf_counter_ns()
        call(payload)
        times.append(time.perf_counter_ns() - start)
    return times


def ours(payloads, folder, make_call):
    import auditable_sdk as audit

    audit.configure(dir=folder, mode="sidecar")
    call = make_call(audit)

    def measure(count):
        audit.flush()  # starts the sidecar again if it went idle
        times = timed(call, payloads, count)
        audit.flush()  # so that its backlog does not slow the next subject
        return times

    return measure


def observed(payloads, folder):
    return ours(payloads, folder, lambda audit: audit.tool(work))


def gated(payloads, folder):
    """The least that a gate does: a policy, a key, and two durable records."""

    def make_call(audit):
        act = audit.gate(policy=lambda state, action: (True, "ok"), key="act/{n}")(lambda n, request: work(request))
        numbers = itertools.count()
        return lambda payload: act(next(numbers), payload)

    return ours(payloads, folder, make_call)


def gated_fully(payloads, folder):
    """Also two resources, a snapshot, live reads before and after, and a watch."""

    def make_call(audit):
        get_budget = audit.source("budget/{team}")(lambda team: {"remaining": 10**9})
        act = audit.gate(
            policy=lambda state, action: (state["budget"]["remaining"] > 0, "ok"),
            reads={"budget": "budget/{team}"},
            writes=["budget/{team}", "payment/{n}"],
            key="act/{n}",
            watch="7d",
            rewind=lambda state, action: state,
        )(lambda team, n, request: work(request))
        numbers = itertools.count()
        audit.run("bench").__enter__()
        get_budget("ops")
        return lambda payload: act("ops", next(numbers), payload)

    return ours(payloads, folder, make_call)


def otel_span(payloads, folder):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class Discard(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard()))
    tracer = provider.get_tracer("bench")

    def call(payload):
        with tracer.start_as_current_span("work") as span:
            span.set_attribute("arguments", json.dumps({"request": payload}))
            span.set_attribute("result", json.dumps(work(payload)))

    return lambda count: timed(call, payloads, count)


def auditable_file(payloads, folder):
    from auditable import Action, DependencySnapshot, FileSink, audit

    sink = FileSink(f"{folder}/log.jsonl")

    def call(payload):
        with audit("work", snapshot=DependencySnapshot(state={}), sink=sink) as decision:
            decision.act(Action("work", {"request": payload}))
            decision.model("", output=work(payload))

    return lambda count: timed(call, payloads, count)


def dbos_step(payloads, folder):
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{folder}/dbos.sqlite", "log_level": "ERROR"})
    step = DBOS.step()(work)

    @DBOS.workflow()
    def measure(count):
        return timed(step, payloads, count)

    DBOS.launch()
    return measure


def two_commits(payloads, folder):
    db = sqlite3.connect(f"{folder}/bare.db", isolation_level=None)
    db.executescript("pragma journal_mode = wal; pragma synchronous = full; create table log (body)")

    def call(payload):
        db.execute("insert into log values (?)", [json.dumps(payload)])
        db.execute("insert into log values (?)", [json.dumps(work(payload))])

    return lambda count: timed(call, payloads, count)


if __name__ == "__main__":
    name, payload, folder = sys.argv[1:]
    measure = globals()[name](map(MAKERS[payload], itertools.count()), folder)
    for line in sys.stdin:
        print(json.dumps(measure(int(line))), flush=True)

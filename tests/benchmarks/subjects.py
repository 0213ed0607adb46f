"""The things that are timed. Each runs in a process of its own: subjects.py NAME PAYLOAD FOLDER

A subject reads a number of calls from each line of its input, and answers with each call's nanoseconds.
"""

import itertools
import json
import sqlite3
import sys
import time

PROSE = "Please settle the March invoice from our usual vendor, and keep the receipt on file for the audit. " * 11
PAYLOADS = {
    "fields": {f"field_{n:02}": PROSE[n * 36 : n * 36 + 36] for n in range(20)},
    "text": {"message": PROSE[:1010]},
}


def work(request):
    return {"ok": True}


def timed(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter_ns()
        call()
        times.append(time.perf_counter_ns() - start)
    return times


def ours(folder, make_call):
    import auditable_sdk as audit

    audit.configure(dir=folder, mode="sidecar")
    call = make_call(audit)

    def measure(count):
        audit.flush()  # starts the sidecar again if it went idle
        times = timed(call, count)
        audit.flush()  # so that its backlog does not slow the next subject
        return times

    return measure


def observed(payload, folder):
    def make_call(audit):
        tool = audit.tool(work)
        return lambda: tool(payload)

    return ours(folder, make_call)


def gated(payload, folder):
    """The least that a gate does: a policy, a key, and two durable records."""

    def make_call(audit):
        act = audit.gate(policy=lambda state, action: (True, "ok"), key="act/{n}")(lambda n, request: work(request))
        numbers = itertools.count()
        return lambda: act(next(numbers), payload)

    return ours(folder, make_call)


def gated_fully(payload, folder):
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
        return lambda: act("ops", next(numbers), payload)

    return ours(folder, make_call)


def otel_span(payload, folder):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class Discard(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard()))
    tracer = provider.get_tracer("bench")

    def call():
        with tracer.start_as_current_span("work") as span:
            span.set_attribute("arguments", json.dumps({"request": payload}))
            span.set_attribute("result", json.dumps(work(payload)))

    return lambda count: timed(call, count)


def auditable_file(payload, folder):
    from auditable import Action, DependencySnapshot, FileSink, audit

    sink = FileSink(f"{folder}/log.jsonl")

    def call():
        with audit("work", snapshot=DependencySnapshot(state={}), sink=sink) as decision:
            decision.act(Action("work", {"request": payload}))
            decision.model("", output=work(payload))

    return lambda count: timed(call, count)


def dbos_step(payload, folder):
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{folder}/dbos.sqlite", "log_level": "ERROR"})
    step = DBOS.step()(work)

    @DBOS.workflow()
    def measure(count):
        return timed(lambda: step(payload), count)

    DBOS.launch()
    return measure


def two_commits(payload, folder):
    db = sqlite3.connect(f"{folder}/bare.db", isolation_level=None)
    db.executescript("pragma journal_mode = wal; pragma synchronous = full; create table log (body)")

    def call():
        db.execute("insert into log values (?)", [json.dumps(payload)])
        db.execute("insert into log values (?)", [json.dumps(work(payload))])

    return lambda count: timed(call, count)


if __name__ == "__main__":
    name, payload, folder = sys.argv[1:]
    measure = globals()[name](PAYLOADS[payload], folder)
    for line in sys.stdin:
        print(json.dumps(measure(int(line))), flush=True)

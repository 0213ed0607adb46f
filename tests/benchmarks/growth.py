"""What ingest, a gated call and indexed queries cost at a million records, in turns with a hundred thousand."""

import contextlib
import itertools
import statistics
from collections import defaultdict

from msgspec import Raw
from subjects import PAYLOADS
from workers import Worker, ingest

from auditable_ledger import clock
from auditable_ledger.directory import Directory
from auditable_ledger.sqlite.sequencer import SqliteWriter
from auditable_ledger.tlog.record import Body, Change, Detail, Entry, Step, Touch, encode
from report import heading, ratio, stop_ledger

CLIENTS = 4
ROUNDS = 5
RUN_RECORDS = 20
ARGS = Raw(encode({"request": PAYLOADS["fields"]}))
# Queries a round. The second keeps one connection open, and so shows little but the lookup itself.
WAYS = {"audit.query": 50, "sqlite3": 500}
QUERIES = {
    "a run's steps": "select * from steps where run_id = 'run-' || ?",
    "a run's actions": "select * from actions where run_id = 'run-' || ?",
    "a resource's history": "select * from touches where resource = 'customer/' || ?",
    "a step's dependencies": "select * from dependencies where step_id = 'last-' || ?",
}


def run_of(number):
    """An action with a key, which writes a resource, and then calls that read it."""
    run, resource, id, now = f"run-{number}", f"customer/{number}", clock.new_id(), clock.now()
    change = Change(id, "running", 0, id, "ALLOW", gate="pay", key_digest=run, args_digest=run)
    detail = Detail([Touch(id, resource, "write", "declared", now)], key=f"pay/{number}")
    step = Step(id, "running", "pay", now, action=id)
    yield Entry(Body("action", id, now, run, "payables", step, change), detail, ARGS)
    change = Change(id, "committed", holder=id, gate="pay")
    yield Entry(Body("outcome", clock.new_id(), now, run, None, Step(id, "ok"), change), Detail())
    for left in reversed(range(RUN_RECORDS - 2)):
        id, now = clock.new_id() if left else f"last-{number}", clock.now()
        detail = Detail([Touch(id, resource, "read", "declared", now)])
        yield Entry(Body("step", id, now, run, "payables", Step(id, "ok", "look_up", now)), detail, ARGS)


def build(directory, runs):
    directory.create()
    with contextlib.closing(SqliteWriter(directory)) as writer:
        for first in range(0, runs, 100):
            assert not writer.commit([entry for number in range(first, first + 100) for entry in run_of(number)])


def warm(path):
    """Have the system's cache hold the file. A page that must come from the disk costs more than a whole query."""
    block = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(block):
            pass


def main(folder, quick):
    sizes = (10_000, 100_000) if quick else (100_000, 1_000_000)
    heading(f"A ledger of {sizes[1]:,} records, beside one of {sizes[0]:,} (medians, files cached)")
    batch = sizes[0] // 10  # so that the smaller ledger grows by only a half
    costs = defaultdict(lambda: {size: [] for size in sizes})
    with contextlib.ExitStack() as stack:
        readers, agents = {}, {}
        for size in sizes:
            directory = Directory(folder / str(size))
            stack.callback(stop_ledger, directory.path)
            build(directory, size // RUN_RECORDS)
            readers[size] = Worker(stack, "Reader", directory, size // RUN_RECORDS)
            agents[size] = [Worker(stack, "Agent", directory) for _ in range(CLIENTS)]
        for size in sizes:
            agents[size][0].ask("gate", 200)
        for _ in range(ROUNDS):
            for size in reversed(sizes):
                warm(Directory(folder / str(size)).database)
            for (way, count), (label, sql), size in itertools.product(WAYS.items(), QUERIES.items(), sizes):
                costs[f"{way}, {label}"][size] += readers[size].ask("query", way, sql, count)
            for size in sizes:
                costs["gated call"][size] += agents[size][0].ask("gate", 200)
            for size in sizes:
                costs["ingest, a record"][size].append(ingest(agents[size], batch) / batch * 1e9)
    for label, found in costs.items():
        small, large = (statistics.median(found[size]) / 1000 for size in sizes)
        ratio(f"{label}: {large:,.1f} us / {small:,.1f} us", large / small, 1.3)

"""Sustained durable ingest from four clients, in turns with bare SQLite, and what it takes of memory and disk."""

import contextlib

from workers import Worker, ingest

from auditable_ledger.client.client import Client
from auditable_ledger.directory import Directory
from report import figure, heading, megabytes, ratio, stop_ledger

CLIENTS = 4


def main(folder, quick):
    rounds, each = (3, 40_000) if quick else (10, 100_000)
    total = rounds * each
    heading(f"Ingest of {total:,} observed 1 KB calls from {CLIENTS} clients, until all are durable")
    directory = Directory(folder / "ledger")
    with contextlib.ExitStack() as stack:
        stack.callback(stop_ledger, directory.path)
        clients = [Worker(stack, "Agent", directory) for _ in range(CLIENTS)]
        ingest(clients, CLIENTS)  # starts the sidecar
        limit = Worker(stack, "Bare", directory.database, folder / "bare.db")
        ours, bare, peak = [], [], 0
        for _ in range(rounds):
            ours.append(ingest(clients, each))
            status = Client(directory).status()
            peak = max(peak, megabytes(status.pid, peak=True))
            bare.append(limit.ask("insert", each))
        assert status.records == 1 + CLIENTS + total
    figure("ledger", total / sum(ours), "records/s")
    figure("bare executemany of records and payloads", total / sum(bare), "records/s")
    ratio("ledger / bare", sum(bare) / sum(ours), at_least=0.5)
    turns = sorted(theirs / spent for spent, theirs in zip(ours, bare, strict=True))
    print(f"  (from {turns[0]:.2f} to {turns[-1]:.2f} in {rounds} turns)")
    ratio("sidecar's peak resident memory, MB", peak, 150)
    figure("on disk", directory.database.stat().st_size / total, "bytes a record")

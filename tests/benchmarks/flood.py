"""A gated call beside a client that records as fast as it can."""

import contextlib
import statistics

from workers import Worker, during

from auditable_ledger.client.client import Client
from auditable_ledger.directory import Directory
from report import heading, latency, megabytes, p99, ratio, stop_ledger

# Calls at a time, and the seconds before each lot.
PACES = {"one after another": (10, 0), "a tenth of a second apart": (1, 0.1)}


def main(folder, quick):
    rounds, each = (2, 40_000) if quick else (6, 100_000)
    directory = Directory(folder / "ledger")
    with contextlib.ExitStack() as stack:
        stack.callback(stop_ledger, directory.path)
        gates, flood = Worker(stack, "Agent", directory), Worker(stack, "Agent", directory)
        gates.ask("gate", 200)
        for title, pace in PACES.items():
            heading(f"Gated calls {title}, beside a client that floods with observed 1 KB calls")
            idle, beside = [], []
            for _ in range(rounds):
                idle += [time for _ in range(20) for time in gates.ask("gate", *pace)]
                beside += during(flood, ("observe", each), gates, ("gate", *pace))
                flood.ask("flush")
            latency("on an idle ledger", idle)
            latency("beside the flood", beside)
            ratio("beside / idle, of the medians", statistics.median(beside) / statistics.median(idle), 10)
            ratio("beside / idle, of the p99s", p99(beside) / p99(idle))
        ratio("sidecar's peak resident memory, MB", megabytes(Client(directory).status().pid, peak=True), 150)

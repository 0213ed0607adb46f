"""What the benchmarks share."""

import statistics
import subprocess
from pathlib import Path

from auditable_ledger.client.client import Client
from auditable_ledger.directory import Directory


def heading(text):
    print(f"\n{text}\n{'-' * len(text)}", flush=True)


def ratio(label, value, at_most=None, *, at_least=None):
    outcome = ""
    if at_most is not None:
        outcome = f"  target <= {at_most}: {'met' if value <= at_most else 'MISSED'}"
    elif at_least is not None:
        outcome = f"  target >= {at_least}: {'met' if value >= at_least else 'MISSED'}"
    print(f"  {label:<66} {value:7.3f}{outcome}", flush=True)


def figure(label, value, unit):
    print(f"{label:<42} {value:10,.0f} {unit}", flush=True)


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[98]


def latency(label, nanoseconds):
    median, high = statistics.median(nanoseconds) / 1000, p99(nanoseconds) / 1000
    print(f"{label:<42} median {median:8.1f} us    p99 {high:8.1f} us    {len(nanoseconds):,} calls", flush=True)


def megabytes(pid, *, peak=False):
    """Resident memory. Only Linux tells the peak; elsewhere it is the present figure."""
    status = Path(f"/proc/{pid}/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) * 1024 / 1e6
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6


def stop_ledger(path):
    Client(Directory(path)).stop()

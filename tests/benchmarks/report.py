"""What the benchmarks share."""

from auditable_ledger.client import Client
from auditable_ledger.directory import Directory


def heading(text):
    print(f"\n{text}\n{'-' * len(text)}", flush=True)


def ratio(label, value, at_most):
    outcome = "" if at_most is None else f"  target <= {at_most}: {'met' if value <= at_most else 'MISSED'}"
    print(f"  {label:<66} {value:7.3f}{outcome}", flush=True)


def stop_ledger(path):
    Client(Directory(path)).stop()

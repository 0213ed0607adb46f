"""Cold start: from the start of a process to the return of its first gated call, with no sidecar running."""

import statistics
import subprocess
import sys
import time

from report import figure, heading, stop_ledger

FIRST_CALL = """
import os, sys
import auditable_sdk as audit
audit.configure(dir=sys.argv[1], mode="sidecar")
audit.gate(policy=lambda state, action: (True, "ok"), key="act/{n}")(lambda n: n)(os.getpid())
print(flush=True)
"""


def milliseconds(code, ledger):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code, ledger], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return (time.perf_counter() - start) * 1000


def main(folder, quick):
    heading("From the start of a process to its first durable gated call (medians)")
    times = {}
    for turn in range(3 if quick else 11):
        ledger = folder / str(turn)
        for label, code, stop in (
            ("a new ledger", FIRST_CALL, True),
            ("a ledger whose sidecar has stopped", FIRST_CALL, False),
            ("a ledger whose sidecar runs", FIRST_CALL, True),
            ("Python alone", "print(flush=True)", False),
        ):
            times.setdefault(label, []).append(milliseconds(code, ledger))
            if stop:
                stop_ledger(ledger)
    for label, found in times.items():
        figure(label, statistics.median(found), "ms")

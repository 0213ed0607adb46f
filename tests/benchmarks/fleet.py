"""One log in PostgreSQL, fed by one, two and four sidecars, beside bare COPY of the same rows."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import heading

sys.path.append(str(Path(__file__).parents[1]))
import postgres
from auditable_ledger.client import Client
from auditable_ledger.fleet_directory import located
from auditable_ledger.stores.postgres_schema import COLUMNS

SIDECARS = 1, 2, 4
AIM = 0.4
HOST = """
import json, os, sys, time
import auditable_sdk as audit
from subjects import PAYLOADS, work
audit.configure(timeout=120)
tool = audit.tool(work)
act = audit.gate(policy=lambda state, action: (True, "ok"), key="act/{n}")(lambda n, request: work(request))
tool({}), audit.flush()
print(flush=True)
for line in sys.stdin:
    what, count = line.split()
    times = []
    for n in range(int(count)):
        if what == "observe":
            tool(PAYLOADS["fields"])
        else:
            start = time.perf_counter()
            act(f"{os.getpid()}-{n}", PAYLOADS["fields"])
            times.append(time.perf_counter() - start)
    audit.flush()
    print(json.dumps(times), flush=True)
"""
EVIDENCE = "records", "payloads"


def main(folder, quick):
    total, gated, rounds = (20_000, 200, 1) if quick else (100_000, 1000, 3)
    heading(f"A fleet: {total:,} observed 1 KB calls until all are durable, then {gated:,} gated calls")
    if not postgres.programs():
        print("PostgreSQL is not installed, so this part is skipped.")
        return
    found = {count: [] for count in SIDECARS}
    # Not in `folder`, which the server's user may be unable to reach.
    with postgres.Server(parent="/var/tmp") as server:
        for _ in range(rounds):
            for count in SIDECARS:
                with server.schema() as url, tempfile.TemporaryDirectory(dir=folder) as home:
                    ours = measure(Path(home), url, count, total, gated)
                    found[count].append((*ours, copy_rate(url, EVIDENCE), copy_rate(url, COLUMNS)))
    for count, runs in found.items():
        rate, gates, median, p99, bare, every = map(statistics.median, zip(*runs, strict=True))
        print(f"{count} sidecars: {gates:,.0f} gated calls/s, median {median:.1f} ms, p99 {p99:.1f} ms")
        print(f"  ingest                            {rate:9,.0f} records/s")
        outcome = "met" if rate / bare >= AIM else "MISSED"
        print(f"  bare COPY of records and payloads {bare:9,.0f}/s   {rate / bare:.3f}  aim >= {AIM}: {outcome}")
        print(f"  bare COPY of every table's rows   {every:9,.0f}/s   {rate / every:.3f}", flush=True)


def measure(home, url, count, total, gated):
    with contextlib.ExitStack() as stack:
        hosts = []
        for number in range(count):
            stack.callback(Client(located(home / str(number), url)).stop)
            variables = {"AUDITABLE_DIR": str(home / str(number)), "AUDITABLE_STORE": url, "AUDITABLE_MODE": "sidecar"}
            options = {"cwd": Path(__file__).parent, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, "-c", HOST]
            hosts.append(stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **options)))
        for host in hosts:
            host.stdout.readline()

        def together(what, calls):
            start = time.perf_counter()
            for host in hosts:
                print(what, calls // count, file=host.stdin, flush=True)
            times = [seconds * 1000 for host in hosts for seconds in json.loads(host.stdout.readline())]
            return calls / (time.perf_counter() - start), times

        rate, _ = together("observe", total)
        gates, times = together("gate", gated)
    assert postgres.execute(url, "select count(*) from step_rows") == [(total + gated + count,)]
    return rate, gates, statistics.median(times), statistics.quantiles(times, n=100)[98]


def copy_rate(url, tables):
    """The ledger's own rows and indexes, a thousand records to a synced commit, with nothing hashed or looked up."""
    tables = [table for table in tables if "seq" in COLUMNS[table]]
    with postgres.psycopg.connect(url, autocommit=True) as db:
        size, spent = db.execute("select count(*) from records").fetchone()[0], 0
        batches = {}
        for table in tables:
            db.execute(f"create table bare_{table} (like {table} including all)")
            at = [*COLUMNS[table]].index("seq")
            for row in db.execute(f"select * from {table} order by seq", binary=True):
                batches.setdefault(row[at] // 1000, {}).setdefault(table, []).append(row)
        for batch in batches.values():
            start = time.perf_counter()
            with db.transaction():
                for table, rows in batch.items():
                    with db.cursor().copy(f"copy bare_{table} from stdin (format binary)") as copy:
                        copy.set_types([*COLUMNS[table].values()])
                        for row in rows:
                            copy.write_row(row)
            spent += time.perf_counter() - start
        db.execute(f"drop table {', '.join(f'bare_{table}' for table in tables)}")
    return size / spent

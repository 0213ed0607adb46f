"""One log in PostgreSQL, fed by one, two and four sidecars, beside bare COPY of the same rows."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from workers import Worker, during, ingest

from report import figure, heading, latency, p99, ratio

sys.path.append(str(Path(__file__).parents[1]))
from auditable_ledger.client.client import Client
from auditable_ledger.postgres.ddl import COLUMNS
from auditable_ledger.postgres.directory import located
from support import postgres

SIDECARS = 1, 2, 4
EVIDENCE = "records", "payloads"


def main(folder, quick):
    total, gated, rounds = (20_000, 200, 1) if quick else (100_000, 1000, 3)
    heading(f"A fleet: {total:,} observed 1 KB calls until all are durable, then {gated:,} gated calls")
    if not postgres.programs():
        print("PostgreSQL is not installed, so this part is skipped.")
        return
    found, copies = {count: [] for count in SIDECARS}, []
    # Not in `folder`, which the server's user may be unable to reach.
    with postgres.Server(parent="/var/tmp") as server:
        for _ in range(rounds):
            for count in SIDECARS:
                with fleet(server, folder, count) as (url, hosts):
                    found[count].append(measure(url, hosts, total, gated))
                    copies.append((copy_rate(url, EVIDENCE), copy_rate(url, COLUMNS)))
        # The rows are alike however many hosts wrote them, and one slow COPY would flatter the run beside it.
        bare, every = map(statistics.median, zip(*copies, strict=True))
        figure("bare COPY of records and payloads", bare, "records/s")
        print(f"  (from {min(copies)[0]:,.0f} to {max(copies)[0]:,.0f} in {len(copies)} turns)")
        figure("bare COPY of every table's rows", every, "records/s")
        for count, runs in found.items():
            rate, gates, median, high = map(statistics.median, zip(*runs, strict=True))
            print(f"{count} sidecars: {gates:,.0f} gated calls/s, median {median:.1f} ms, p99 {high:.1f} ms")
            figure("  ingest", rate, "records/s")
            ratio("ingest / COPY of records and payloads", rate / bare, at_least=0.4)
            ratio("ingest / COPY of every table's rows", rate / every)

        heading("Gated calls on one host, a tenth of a second apart, while another floods")
        with fleet(server, folder, 2) as (_, (gates, flood)):
            idle, beside, spent = [], [], 0
            for _ in range(rounds):
                idle += [time for _ in range(20) for time in gates.ask("gate", 1, 0.1)]
                start = time.perf_counter()
                beside += during(flood, ("observe_durably", total), gates, ("gate", 1, 0.1))
                spent += time.perf_counter() - start
        latency("on an idle ledger", idle)
        latency("beside the flood", beside)
        figure("the flood's ingest", rounds * total / spent, "records/s")


@contextlib.contextmanager
def fleet(server, folder, count):
    with server.schema() as url, tempfile.TemporaryDirectory(dir=folder) as home, contextlib.ExitStack() as stack:
        hosts = []
        for number in range(count):
            stack.callback(Client(located(Path(home, str(number)), url)).stop)
            hosts.append(Worker(stack, "Agent", Path(home, str(number)), url))
        ingest(hosts, count)  # each joins
        yield url, hosts


def measure(url, hosts, total, gated):
    rate = total / ingest(hosts, total)
    start = time.perf_counter()
    for host in hosts:
        host.send("gate", gated // len(hosts))
    times = [nanoseconds / 1e6 for host in hosts for nanoseconds in host.receive()]
    gates = gated / (time.perf_counter() - start)
    assert postgres.execute(url, "select count(*) from step_rows") == [(total + gated + len(hosts),)]
    return rate, gates, statistics.median(times), p99(times)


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

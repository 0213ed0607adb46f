"""Sustained durable ingest from four clients, and what the sidecar then holds in memory."""

import sqlite3
import subprocess
import sys
import time
from pathlib import Path

from report import heading, ratio, stop_ledger

from auditable_ledger.client import Client
from auditable_ledger.directory import Directory
from auditable_ledger.verify import verify

CLIENTS = 4
FLOOD = """
import sys
import auditable_sdk as audit
from subjects import PAYLOADS, work
audit.configure(dir=sys.argv[1], mode="sidecar")
tool = audit.tool(work)
print(flush=True)
input()
for _ in range(int(sys.argv[2])):
    tool(PAYLOADS["fields"])
audit.flush()
"""


def main(folder, quick):
    total = 100_000 if quick else 1_000_000
    heading(f"Ingest of {total:,} observed 1 KB calls from {CLIENTS} clients, until all are durable")
    directory = Directory(folder / "ledger")
    try:
        command = [sys.executable, "-c", FLOOD, str(directory), str(total // CLIENTS)]
        options = {"cwd": Path(__file__).parent, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        clients = [subprocess.Popen(command, **options) for _ in range(CLIENTS)]
        for client in clients:
            client.stdout.readline()
        start = time.perf_counter()
        for client in clients:
            client.stdin.write(b"\n")
        assert [client.wait() for client in clients] == [0] * CLIENTS
        rate = total / (time.perf_counter() - start)
        status = Client(directory).status()
        assert status.records == total + 1
        peak = peak_megabytes(status.pid)
    finally:
        stop_ledger(directory.path)
    bare = bare_rate(directory.database, folder / "bare.db", min(total, 200_000))
    print(f"{'ledger':<42} {rate:10,.0f} records/s")
    print(f"{'bare executemany of records and payloads':<42} {bare:10,.0f} records/s")
    ratio("ledger / bare", rate / bare, None)
    ratio("sidecar's peak resident memory, MB", peak, 150)
    print(f"{'on disk':<42} {directory.database.stat().st_size / total:10,.0f} bytes a record")
    start = time.perf_counter()
    records = verify(directory).records
    print(f"{'full verify':<42} {records / (time.perf_counter() - start):10,.0f} records/s")


def peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6  # now, not the peak


def bare_rate(source, path, count):
    """The same record and payload rows, a thousand to a synced commit, with nothing hashed or derived."""
    ledger = sqlite3.connect(f"file:{source}?mode=ro", uri=True)
    db = sqlite3.connect(path)
    db.executescript("pragma journal_mode = wal; pragma synchronous = full")
    tables = "records", "payloads"
    for table in tables:
        db.execute(ledger.execute("select sql from sqlite_master where name = ?", [table]).fetchone()[0])
    spent = 0
    for first in range(0, count, 1000):
        rows = [
            ledger.execute(f"select * from {t} where seq between ? and ?", [first, first + 999]).fetchall()
            for t in tables
        ]
        start = time.perf_counter()
        with db:
            for table, batch in zip(tables, rows, strict=True):
                db.executemany(f"insert into {table} values ({', '.join('?' * len(batch[0]))})", batch)
        spent += time.perf_counter() - start
    return count / spent

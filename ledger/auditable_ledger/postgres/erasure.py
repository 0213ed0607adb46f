"""Erase from a fleet: from its tables in one transaction, then from PostgreSQL's files and each host's directory.

What to erase is chosen in a private SQLite copy, by the very SQL that a lone ledger uses. Most of that copy is
made before the log is locked, so the other hosts wait only for the rest.

A row in `erasing` says that dead rows may still hold erased text, and any host finishes the job. Each host keeps
the id of the last erasure for which it cleaned its own directory, so one that was away does it on its return.
"""

import contextlib
import time

from .. import faults
from ..directory import Directory
from ..errors import Busy, Locked, Unavailable, VerificationError
from ..ipc.protocol import Erase, Erased
from ..schema import tables
from ..schema.chain import Walk
from ..schema.run_status import forget_errors
from ..server import service
from ..server.ingest import Intake
from ..sqlite.erasure import clean_directory, erased_ranges, planned
from ..sqlite.store import SqliteStore, scratch
from ..system import sync_directory
from ..tlog.record import Entry, encode
from . import ddl
from .sequencer import FleetWriter
from .store import LOCK_SPACE, PostgresStore

_TABLES = "payloads", "runs", "run_entries", *tables.FROM_PAYLOADS
_SCRUB_LOCK = -1
_LOCK_TRIES = 10
_FIRST_PAUSE = 0.1
# A rewrite keeps each dead row that any snapshot could still see. `relfrozenxid` tells how old those may be.
_IS_PAST = """SELECT bool_and(age(c.relfrozenxid) < age(e.xmin)) FROM pg_class AS c, erasing AS e
    WHERE c.oid = ?::regclass AND e.seq = ANY (?)"""
_BLANKS = {"text": "''", "int8": "0", "float8": "0"}


def erase(writer: FleetWriter, ask: Erase) -> Erased:
    """Unless it is refused or a dry run, the payloads are gone from the tables on return."""
    writer.require_in_force()
    try:
        with scratch(indexed=True) as copy:
            return _erase(writer, ask, copy)
    except VerificationError as error:
        raise Unavailable(f"nothing was erased, since the ledger does not verify: {error}.") from None


def _erase(writer: FleetWriter, ask: Erase, copy: SqliteStore) -> Erased:
    store, walk = writer.store, Walk()
    with store.transaction("DEFERRED"):
        walk.run(store.rows(), copy.append)
        if ask.dry_run:
            return planned(copy, writer.digest_key, ask)[0]
    faults.point("erase.after_copy")
    with contextlib.ExitStack() as stack:
        _lock(writer, stack)
        if store.own_bodies("erasure", since=walk.frontier.size):
            raise Busy("another erasure came first")
        walk.run(store.rows(since=walk.frontier.size), copy.append)
        if walk.frontier.root() != writer.frontier.root():
            raise VerificationError("the records do not have the root that was signed")
        report, entries = planned(copy, writer.digest_key, ask)
        if not entries:
            return report
        report.seq = writer.frontier.size
        writer.directory.publish(writer.directory.erasing, b"", 0o600)
        faults.point("erase.after_plan")
        _remove(writer, copy, entries)
        batch = writer.stage(entries, walk.frontier, walk.last_id, own=True)
        _begin_scrub(store, report.seq)
        faults.point("erase.before_commit")
    faults.point("erase.after_commit")
    writer.adopt(batch)
    return report


def _lock(writer: FleetWriter, stack: contextlib.ExitStack) -> None:
    """Having come so far, wait out a busy log rather than make the copy again."""
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(Locked):
            stack.enter_context(writer.locked())
            break
    else:
        stack.enter_context(writer.locked())
    writer.store.be_patient()


def _remove(writer: FleetWriter, copy: SqliteStore, entries: list[Entry]) -> None:
    store, ranges = writer.store, erased_ranges(entries)
    copy.derive_without(ranges, store)
    store.fill_from(copy, tables.FROM_PAYLOADS)
    sql = """DELETE FROM payloads USING json_each(?) AS j
        WHERE seq BETWEEN (j.value::json ->> 0)::bigint AND (j.value::json ->> 1)::bigint"""
    store.db.execute(sql, (encode(ranges).decode(),))
    forget_errors(store)


def _begin_scrub(store: PostgresStore, seq: int) -> None:
    """Call it last in the erasure's transaction. The planner's statistics hold samples of each column."""
    for table in _TABLES:
        # ANALYZE leaves the statistics of an empty table as they were.
        if empty := not store.value(f"SELECT EXISTS (SELECT 1 FROM {table})"):
            blanks = ", ".join(_BLANKS[kind] for kind in ddl.COLUMNS[table].values())
            store.db.execute(f"INSERT INTO {table} VALUES ({blanks})")
        store.db.script(f"ANALYZE {table}")
        if empty:
            store.db.execute(f"DELETE FROM {table}")
    store.db.execute("INSERT INTO erasing VALUES (?) ON CONFLICT DO NOTHING", (seq,))


class Scrub(service.Scrub):
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._seen: str | None = None  # the head, when there was last nothing to do
        self._latest: str | None = None
        self._done: str | None = None
        self._rewritten: set[tuple[int, str]] = set()
        self._pause = _FIRST_PAUSE

    def failed(self, error: Unavailable) -> None:
        """A try can hold the fleet up, so each waits longer than the last."""
        if self._latest != self._done:
            is_busy = isinstance(error, Busy)
            self._pause = min(self._pause * 2, service.SCRUB_RETRY_SECONDS) if is_busy else service.SCRUB_RETRY_SECONDS
            self.problem, self.next_try = None, time.monotonic() + self._pause
            super().failed(error)

    def is_needed(self, writer: FleetWriter) -> bool:
        return self._seen != writer.last_id or self._directory.erasing.exists()

    def owes_directory(self, writer: FleetWriter) -> bool:
        """Erasures from before the fleet began were finished by then."""
        began = min((host.seq for host in writer.keyring.hosts.values()), default=0)
        sql = f"SELECT record_id FROM records WHERE {tables.RARE} AND kind = 'erasure' AND seq + 0 > ? ORDER BY seq + 0"
        self._latest = writer.store.value(f"{sql} DESC LIMIT 1", began)
        with contextlib.suppress(FileNotFoundError):
            return self._latest not in (None, self._directory.erased.read_text(errors="replace"))
        return self._latest is not None

    def clean(self, intake: Intake) -> None:
        """All that was spooled before the erasure must have been drained."""
        directory = self._directory
        clean_directory(directory, intake)
        directory.publish(directory.erased, str(self._latest).encode(), directory.mode(), replace=True)

    def pending(self, writer: FleetWriter) -> list[int]:
        rows = writer.store.db.execute("SELECT seq FROM erasing") if self._latest != self._done else ()
        return [seq for (seq,) in rows]

    def finished(self, head: str | None) -> None:
        self._seen, self._done, self.problem, self._pause = head, self._latest, None, _FIRST_PAUSE
        if self._directory.erasing.exists():
            self._directory.erasing.unlink()
            sync_directory(self._directory.path)

    def rewrite(self, store: PostgresStore, erasures: list[int]) -> bool:
        """False if a reader, or another host that is at it, is in the way."""
        if not store.value(f"SELECT pg_try_advisory_lock({LOCK_SPACE}, {_SCRUB_LOCK})"):
            return False
        try:
            # The tiny table comes first, to find out at no cost whether a rewrite would leave anything out.
            for table in "erasing", *_TABLES:
                if (max(erasures), table) not in self._rewritten:
                    store.db.script(f"VACUUM FULL {table}")
                    if store.value(_IS_PAST, table, erasures) is False:
                        return False
                    self._rewritten.add((max(erasures), table))
            store.db.script("VACUUM FULL pg_catalog.pg_statistic")  # skipped, unless the user owns the database
            faults.point("erase.after_vacuum")
            store.db.execute("DELETE FROM erasing WHERE seq = ANY (?)", (erasures,))
            self._rewritten.clear()
            return True
        finally:
            store.db.execute(f"SELECT pg_advisory_unlock({LOCK_SPACE}, {_SCRUB_LOCK})")

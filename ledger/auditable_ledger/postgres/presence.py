"""Keep a host from looking unreachable while its sidecar is busy with one long task.

Which host each recording process is on. Only that host can see it die, unless the host itself falls silent.
"""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator

from .. import clock
from ..errors import LedgerError
from ..schema.questions import OPEN_RUNS, OpenRun
from .directory import FleetDirectory
from .identity import identity_of
from .leases import HEARTBEAT, SILENT
from .store import PostgresStore

_OURS_OR_LOST = f"""SELECT o.* FROM ({OPEN_RUNS}) AS o
    LEFT JOIN host_processes AS p ON p.series = left(o.id, {len(clock.series_of(clock.new_id()))})
    LEFT JOIN hosts AS h USING (host_id) WHERE p.host_id = ? OR h.host_id IS NULL OR {SILENT}"""


class ProcessRows:
    def __init__(self, store: PostgresStore, host_id: str) -> None:
        self._db, self._host_id = store.db, host_id
        self._claimed = {
            row[0] for row in self._db.execute("SELECT series FROM host_processes WHERE host_id = ?", [host_id])
        }

    def claim(self, processes: Iterable[str]) -> None:
        """Call it before their records are committed."""
        if new := {*processes} - self._claimed:
            sql = """INSERT INTO host_processes SELECT unnest(?::text[]), ?
                ON CONFLICT (series) DO UPDATE SET host_id = excluded.host_id"""
            self._db.execute(sql, ([*new], self._host_id))
            self._claimed |= new

    def keep_only(self, present: Collection[str]) -> None:
        if gone := self._claimed.difference(present):
            self._db.execute(
                "DELETE FROM host_processes WHERE series = ANY (?) AND host_id = ?", ([*gone], self._host_id)
            )
            self._claimed -= gone

    def open_runs(self) -> list[OpenRun]:
        """This host's, and those that no host is known to be running."""
        return [OpenRun(*row) for row in self._db.execute(_OURS_OR_LOST, (self._host_id,))]


@contextlib.contextmanager
def present(directory: FleetDirectory) -> Iterator[None]:
    """Else the other hosts would take its running actions to be in doubt."""
    host_id, done = identity_of(directory).id, threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT):
            with contextlib.suppress(LedgerError), contextlib.closing(PostgresStore(directory.store)) as store:
                store.db.script("SET lock_timeout = '1s'")
                store.db.execute("UPDATE hosts SET seen_at = clock_timestamp() WHERE host_id = ?", (host_id,))

    thread = threading.Thread(target=beat, name="auditable-presence", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

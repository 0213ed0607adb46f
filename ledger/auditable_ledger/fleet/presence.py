"""Keep a host from looking unreachable while its sidecar is busy with one long task."""

import contextlib
import threading
from collections.abc import Iterator

from ..errors import LedgerError
from ..fleet_directory import FleetDirectory
from ..stores.postgres import PostgresStore
from .identity import identity_of
from .leases import HEARTBEAT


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

"""Move a directory's SQLite ledger into PostgreSQL.

`host.json` is the switch. Until it is there, SQLite is the ledger and the database has committed nothing. From then
on no SQLite writer opens the directory, and whatever a crash cut short is finished by the next writer of the fleet's.
The last step is to set `ledger.db` aside, and leave a stub in its place.
"""

import contextlib
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .. import faults
from ..address import STORE_VARIABLE
from ..audit.backup import no_writer, set_aside
from ..audit.verify import lineage_of, snapshot, verify_store
from ..directory import Directory, sync_directory
from ..errors import Unavailable, VerificationError
from ..ipc.leases import leases_of
from ..schema import tables
from ..schema.store import Store
from ..server.signing import Custody
from .directory import STUB_BYTES, FleetDirectory
from .identity import identity_of, saved_identity
from .loading import alone_in, digest_secret, load, origin_in, require_founder
from .sequencer import FleetWriter
from .store import PostgresStore
from .upgrade import open_store

_WITHOUT_STORE = f"with {STORE_VARIABLE} unset"


@dataclass
class Migrated:
    """`aside` is where the SQLite database went, and None if it had gone before."""

    records: int
    key: str
    aside: Path | None


class _Source(Directory):
    def require_usable(self) -> None:
        """It is only read, on either side of the switch."""


def migrate(directory: FleetDirectory, stop: Callable[[], object]) -> Migrated:
    """`stop` ends the directory's writer."""
    if not directory.holds_sqlite_ledger():
        if not (directory.host.exists() and directory.has_tables()):
            raise ValueError(f"{directory} holds no SQLite ledger. Name its directory with --dir or AUDITABLE_DIR.")
        with snapshot(directory) as store:
            if origin_in(store) != _origin(directory):
                raise ValueError(f"{directory} belongs to another ledger than the one in {directory.shown}.")
            return Migrated(store.head()[0], str(lineage_of(store).current), None)
    if not directory.is_ours():
        raise ValueError(f"{directory} belongs to another user. Run this as them.")
    with leases_of(directory).all_taken() as taken:
        if not taken:
            raise Unavailable(
                "nothing was moved, since a gate or a sweep holds leases right now. Stop the agents and the sweeps."
            )
        with no_writer(directory, stop, "moved"):
            return finish(directory)


def finish(directory: FleetDirectory) -> Migrated:
    """Call it with the directory's writer lock held."""
    begun = saved_identity(directory)
    with contextlib.closing(open_store(directory.store)) as target, alone_in(target):
        found = origin_in(target)
        if not (begun and found and found == _origin(directory)):
            if begun and begun.store != directory.shown:  # it may have arrived there
                raise Unavailable(f"{directory} was being moved to {begun.store}. Set {STORE_VARIABLE} to that.")
            if found:
                if begun and _is_whole(directory):  # another ledger took its place before it could commit
                    directory.host.unlink()
                    sync_directory(directory.path)
                raise Unavailable(_occupied(directory, found))
            _move(directory, target)
    faults.point("migrate.after_commit")
    with contextlib.closing(FleetWriter(directory)) as writer:  # which writes the records that open it to hosts
        size, key = writer.frontier.size, str(writer.lineage.current)
    faults.point("migrate.after_founding")
    aside = set_aside(directory)
    _leave_stub(directory)
    return Migrated(size, key, aside)


def _leave_stub(directory: Directory) -> None:
    """An earlier release knows nothing of `host.json`. It refuses a database that is newer than itself.

    With none, it would make an empty one and advise `ledger recover`, which would begin a second ledger.
    """
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(f"PRAGMA page_size = {STUB_BYTES}; PRAGMA user_version = {tables.VERSION}")
        directory.publish(directory.database, db.serialize(), directory.mode())


def _origin(directory: Directory) -> str:
    return (directory.read_checkpoint() or "").partition("\n")[0]


def _is_whole(directory: Directory) -> bool:
    """Whether the SQLite database has all that this directory ever signed."""
    with contextlib.suppress(VerificationError), snapshot(_Source(directory.path)) as source:
        return source.note() == directory.read_checkpoint()
    return False


def _occupied(directory: FleetDirectory, found: str) -> str:
    if found == _origin(directory):
        return f"nothing was moved, since {directory.shown} already holds a copy of this ledger. Use a new directory."
    return (
        f"nothing was moved, since {directory.shown} already holds another ledger, {found}. Chains cannot be merged, "
        "so of several hosts' ledgers only the first can move in. Give this one a database of its own; or keep it for "
        "reading and join from a new directory, but then the fleet does not know the keys that were spent here."
    )


def _move(directory: FleetDirectory, target: PostgresStore) -> None:
    if directory.backup_mark.exists():
        raise Unavailable(
            f"nothing was moved, since {directory} is a backup. Give it to `auditable ledger restore` from another "
            f"directory, or run `auditable ledger recover` {_WITHOUT_STORE}."
        )
    if directory.erasing.exists():
        raise Unavailable(
            f"nothing was moved, since an erasure is not finished. Run `auditable verify` {_WITHOUT_STORE}, "
            "which finishes it or says why not."
        )
    kept = {f"the checkpoint in {directory.checkpoint}": directory.read_checkpoint() or ""}
    try:
        with snapshot(_Source(directory.path)) as source:
            verify_store(source, kept)
            _require_keys(directory, source)
            load(source, target, digest_secret(source, directory))
    except VerificationError as error:
        raise VerificationError(
            f"nothing was moved, since the ledger does not verify: {error}. See to that {_WITHOUT_STORE}"
        ) from None
    faults.point("migrate.before_switch")
    identity_of(directory)
    faults.point("migrate.after_switch")


def _require_keys(directory: FleetDirectory, source: Store) -> None:
    lineage = lineage_of(source)
    if lineage.in_fleet:
        raise Unavailable(f"{directory} is a copy of a fleet's ledger. Give it to `auditable ledger restore`.")
    if Custody(directory).signer(lineage)[1]:
        raise Unavailable(
            f"nothing was moved, since a rotation is not recorded. Run `auditable ledger recover` {_WITHOUT_STORE}."
        )
    require_founder(lineage, directory)

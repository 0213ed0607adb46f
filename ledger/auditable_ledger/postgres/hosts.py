"""The hosts of a fleet: what makes a directory one, how it shows that it is alive, and the list of them all.

A host has an id for its leases, and a signing key of its own. Only it can see its own processes die, so the others
leave its runs alone until it falls silent.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from typing import Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .. import clock
from ..directory import Directory
from ..errors import LedgerError, Unavailable
from ..keys import has_signing_key
from ..schema.questions import OPEN_RUNS, OpenRun
from ..schema.store import Store
from ..server import signing
from ..system import sync_directory
from ..tlog.keyring import Keyring
from ..tlog.note import VerifierKey
from ..tlog.record import Body, Entry, encode
from .directory import FleetDirectory
from .store import PostgresStore, snapshot


class Recoveries:
    """Those of the fleet's recoveries that this host has met.

    One that it has not met accepted the loss of whatever this host had signed by then. The host notes each before it
    signs past it, or a later loss could hide behind an earlier recovery.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._met: set[str] = set()
        if directory.recoveries.exists():
            self._met = {*directory.recoveries.read_text(errors="replace").split()}

    def excuse_loss(self, keyring: Keyring, store: Store) -> bool:
        """Not if this host went on signing afterwards, as it can on an old primary: nobody accepted that loss."""
        if not (new := {*keyring.recoveries} - self._met):
            return False
        signed_at = clock.stamp(datetime.fromtimestamp(self._directory.checkpoint.stat().st_mtime, UTC))
        return any(body.prev_digest in new and body.at >= signed_at for body in store.own_bodies("fleet"))

    def meet(self, keyring: Keyring) -> None:
        if not self._met.issuperset(keyring.recoveries):
            met, directory = self._met | {*keyring.recoveries}, self._directory
            directory.publish(directory.recoveries, "\n".join(sorted(met)).encode(), directory.mode(), replace=True)
            self._met = met


def gap_for(note: str, cause: str) -> Entry:
    """What this host knows of an accepted loss. Its id is the checkpoint's, so it is recorded once."""
    facts = {"cause": f"{cause}, a loss that `ledger recover` had accepted", "abandoned_checkpoint": note}
    return Entry(Body("gap", sha256(note.encode()).hexdigest()[:32], clock.now(), facts=facts))


class Identity(msgspec.Struct):
    id: str
    # The kernel's locks say which of this host's leases are alive. A copy of the directory has other locks.
    home: int
    store: str


def saved_identity(directory: Directory) -> Identity | None:
    try:
        return msgspec.json.decode(directory.host.read_bytes(), type=Identity)
    except (FileNotFoundError, ValueError):
        return None


def identity_of(directory: Directory) -> Identity:
    """Made at the first call. The file also keeps a process with no store set from starting a ledger here."""
    here = Identity(os.urandom(6).hex(), directory.path.stat().st_ino, directory.shown)
    if (saved := saved_identity(directory)) and saved.home == here.home:
        return saved
    directory.publish(directory.host, encode(here), directory.mode(), replace=True)
    return here


def host_name() -> str:
    return socket.gethostname().encode(errors="replace").decode()


class HostKey:
    """Unlike a lone ledger's key, a lost one is made afresh. The host then joins again."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._is_supplied = signing.supplied() is not None
        if not has_signing_key(directory):
            directory.publish(directory.signing_key, signing.pem(Ed25519PrivateKey.generate()), 0o600)
        self.private = signing.in_hand(directory) or signing.read_key(directory.signing_key)

    def prepare_next(self, to: str | None) -> Ed25519PrivateKey:
        """It is on disk before the chain names it, so a crash cannot lose the only key in force."""
        if self._is_supplied or (to is None and self._directory.signing_key.is_symlink()):
            raise Unavailable(
                "this host's key is supplied from outside. Supply a new one and run `auditable ledger stop`; "
                "once it has joined, retire the old one with `auditable ledger revoke`."
            )
        self.settle_next(adopt=False)
        if to is None:
            self._directory.publish(self._directory.next_key, signing.pem(Ed25519PrivateKey.generate()), 0o600)
        else:
            self._directory.next_key.symlink_to(to)
            sync_directory(self._directory.path)
        return signing.read_key(self._directory.next_key)

    def next(self) -> Ed25519PrivateKey | None:
        return signing.read_key(self._directory.next_key) if self._directory.next_key.exists() else None

    def settle_next(self, *, adopt: bool) -> None:
        if adopt:
            self._directory.next_key.replace(self._directory.signing_key)
            sync_directory(self._directory.path)
            self.private = signing.read_key(self._directory.signing_key)
        else:
            self._directory.next_key.unlink(missing_ok=True)


SILENCE = 5
HEARTBEAT = 1.0
# After a restart of the server, everyone gets time to come back.
SILENT = f"greatest(h.seen_at, pg_postmaster_start_time()) < clock_timestamp() - interval '{SILENCE} s'"
_OURS_OR_LOST = f"""SELECT o.* FROM ({OPEN_RUNS}) AS o
    LEFT JOIN host_processes AS p ON p.series = left(o.id, {len(clock.series_of(clock.new_id()))})
    LEFT JOIN hosts AS h USING (host_id) WHERE p.host_id = ? OR h.host_id IS NULL OR {SILENT}"""


class ProcessRows:
    """Which host each recording process is on."""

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
    """For one long task of the sidecar's. Else the other hosts would take its running actions to be in doubt."""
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


_HOSTS = f"""SELECT key, host_id, name, seen_at, NOT {SILENT},
    (SELECT count(DISTINCT family) FROM leases AS l WHERE l.host_id = h.host_id)
    FROM hosts AS h ORDER BY seen_at DESC"""


Standing = Literal["admitted", "joined by itself", "revoked", "unknown"]


@dataclass
class Member:
    """A key counts as admitted only if admissions lead to it from the ledger's key.

    A key with no host has been admitted and not yet used, or is one that a host has replaced.
    """

    host: str | None
    name: str | None
    standing: Standing
    connected: bool
    seen_at: str | None
    leases: int
    key: str


def roster(directory: Directory) -> list[Member]:
    """The chain's keys, beside what the `hosts` and `leases` tables say of each."""
    with snapshot(directory) as store:
        keyring, rows = store.keyring(), store.db.execute(_HOSTS).fetchall()
    keys = {str(key): key for key in (*keyring.hosts, *sorted(keyring.admitted, key=str))}
    members = [
        Member(id, name, _standing(keyring, keys.get(key)), connected, clock.stamp(seen_at), leases, key)
        for key, id, name, seen_at, connected, leases in rows
    ]
    in_use = {member.key for member in members}
    for text, key in keys.items():
        if text not in in_use:
            name = keyring.hosts[key].name if key in keyring.hosts else None
            members.append(Member(None, name, _standing(keyring, key), False, None, 0, text))
    return members


def _standing(keyring: Keyring, key: VerifierKey | None) -> Standing:
    if key is None:
        return "unknown"
    if key in keyring.revoked:
        return "revoked"
    return "admitted" if key in keyring.vouched_for else "joined by itself"

"""What makes a directory one host of a fleet: an id for its leases, and a signing key of its own.

Which of a fleet's recoveries this host has met.

One that it has not met accepted the loss of whatever this host had signed by then. The host notes each before it
signs past it, or a later loss could hide behind an earlier recovery.
"""

import os
import socket
from datetime import UTC, datetime
from hashlib import sha256

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .. import clock
from ..directory import Directory, sync_directory
from ..errors import Unavailable
from ..schema.store import Store
from ..server import signing
from ..tlog.keyring import Lineage
from ..tlog.record import Body, Entry, encode


class Recoveries:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._met: set[str] = set()
        if directory.recoveries.exists():
            self._met = {*directory.recoveries.read_text(errors="replace").split()}

    def excuse_loss(self, lineage: Lineage, store: Store) -> bool:
        """Not if this host went on signing afterwards, as it can on an old primary: nobody accepted that loss."""
        if not (new := {*lineage.recoveries} - self._met):
            return False
        signed_at = clock.stamp(datetime.fromtimestamp(self._directory.checkpoint.stat().st_mtime, UTC))
        return any(body.prev_digest in new and body.at >= signed_at for body in store.own_bodies("fleet"))

    def meet(self, lineage: Lineage) -> None:
        if not self._met.issuperset(lineage.recoveries):
            met, directory = self._met | {*lineage.recoveries}, self._directory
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
        given = signing.supplied()
        self._is_supplied = given is not None
        if not given and not os.path.lexists(directory.signing_key):
            directory.publish(directory.signing_key, signing.pem(Ed25519PrivateKey.generate()), 0o600)
        self.private = given[0] if given else signing.read_key(directory.signing_key)

    @staticmethod
    def in_hand(directory: Directory) -> Ed25519PrivateKey | None:
        """The key that a writer would sign with, unless it had to make one."""
        if given := signing.supplied():
            return given[0]
        return signing.read_key(directory.signing_key) if os.path.lexists(directory.signing_key) else None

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

"""What makes a directory one host of a fleet: an id for its leases, and a signing key of its own."""

import os
import socket

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .. import custody
from ..directory import Directory, sync_directory
from ..errors import Unavailable
from ..record import encode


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
        given = custody.supplied()
        self._is_supplied = given is not None
        if not given and not os.path.lexists(directory.signing_key):
            directory.publish(directory.signing_key, custody.pem(Ed25519PrivateKey.generate()), 0o600)
        self.private = given[0] if given else custody.read_key(directory.signing_key)

    @staticmethod
    def in_hand(directory: Directory) -> Ed25519PrivateKey | None:
        """The key that a writer would sign with, unless it had to make one."""
        if given := custody.supplied():
            return given[0]
        return custody.read_key(directory.signing_key) if os.path.lexists(directory.signing_key) else None

    def prepare_next(self, to: str | None) -> Ed25519PrivateKey:
        """It is on disk before the chain names it, so a crash cannot lose the only key in force."""
        if self._is_supplied or (to is None and self._directory.signing_key.is_symlink()):
            raise Unavailable(
                "this host's key is supplied from outside. Supply a new one and run `auditable ledger stop`; "
                "once it has joined, retire the old one with `auditable ledger revoke`."
            )
        self.settle_next(adopt=False)
        if to is None:
            self._directory.publish(self._directory.next_key, custody.pem(Ed25519PrivateKey.generate()), 0o600)
        else:
            self._directory.next_key.symlink_to(to)
            sync_directory(self._directory.path)
        return custody.read_key(self._directory.next_key)

    def next(self) -> Ed25519PrivateKey | None:
        return custody.read_key(self._directory.next_key) if self._directory.next_key.exists() else None

    def settle_next(self, *, adopt: bool) -> None:
        if adopt:
            self._directory.next_key.replace(self._directory.signing_key)
            sync_directory(self._directory.path)
            self.private = custody.read_key(self._directory.signing_key)
        else:
            self._directory.next_key.unlink(missing_ok=True)

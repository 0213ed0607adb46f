"""The files of one ledger, and who may open them.

A ledger is private to its owner, unless its directory has the set-group-id bit,
lets its group read and shuts others out (mode 2750). Then the group may also read the
database, reach the socket, write to the spool and take leases. It never gets the signing key.
"""

import contextlib
import os
import stat
import time
from hashlib import sha256
from pathlib import Path

from .address import STORE_VARIABLE, Address
from .errors import Unavailable

SPOOL_SUFFIX = ".v1"


class Directory:
    # Where the tables are, if not in `database`: see `fleet_directory.py`.
    store: Address | None = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.database = self.path / "ledger.db"
        self.checkpoint = self.path / "checkpoint"
        self.signing_key = self.path / "signing.key"
        self.digest_key = self.path / "digest.key"
        self.next_key = self.path / "signing.key.next"
        self.host = self.path / "host.json"
        self.socket = self.path / "ledger.sock"
        self.writer_lock = self.path / "writer.lock"
        self.start_lock = self.path / "start.lock"
        self.leases = self.path / "leases"
        self.spool = self.path / "spool"
        self.log = self.path / "sidecar.log"
        self.rotations = self.path / "rotations.json"
        self.schedule = self.path / "publish.json"
        self.published = self.path / "published.json"
        self.replaced = self.path / "replaced-databases"
        # In a fleet: the last erasure that this directory was cleaned for, and the recoveries that it has met.
        self.erased = self.path / "erased"
        self.recoveries = self.path / "recoveries"
        # Each of these says something by being there.
        self.unborn = self.path / "is-new"
        self.erasing = self.path / "is-erasing"
        self.backup_mark = self.path / "is-backup"

    def __str__(self) -> str:
        return str(self.path)

    @property
    def shown(self) -> str:
        """Where the ledger is, for a message."""
        return str(self.path)

    def has_tables(self) -> bool:
        self.require_usable()
        return self.database.exists()

    def require_usable(self) -> None:
        """A second ledger beside the first would know none of its keys."""
        if os.path.exists(self.host):
            raise Unavailable(f"{self} belongs to a fleet. Set {STORE_VARIABLE}, or use another directory.")

    def holds_ledger(self) -> bool:
        """True also for one whose first records are still on their way."""
        files = self.database, self.socket, self.host
        remains = os.path.isdir(self.spool) and (os.path.exists(self.checkpoint) or os.path.exists(self.signing_key))
        return any(map(os.path.exists, files)) or remains or bool(self.segments())

    def segments(self) -> list[str]:
        try:
            return sorted([name for name in os.listdir(self.spool) if name.endswith(SPOOL_SUFFIX)])
        except OSError:
            return []

    def is_ours(self) -> bool:
        return self.path.stat().st_uid == os.geteuid()

    def permit(self, request: bytes) -> Path:
        """Making this file shows that whoever sends the request could as well replace the database."""
        return self.path / f".permit-{sha256(request).hexdigest()}"

    def mode(self, group: int = 0o040) -> int:
        """The mode for a new file: the owner's alone, plus `group` in a shared ledger."""
        bits = self.path.stat().st_mode
        shared = bits & stat.S_ISGID and bits & stat.S_IRGRP and not bits & stat.S_IRWXO
        return 0o600 | group if shared else 0o600

    def create(self) -> None:
        if self.spool.is_dir():
            return
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        shared = self.mode() != 0o600
        # A directory that already holds the user's files keeps its mode; ours inside it are still private.
        if not os.listdir(self.path):
            if not shared and self.is_ours():
                self.path.chmod(0o700)
            self.publish(self.path / ".gitignore", b"*\n", self.mode())
        with contextlib.suppress(FileExistsError):
            self.spool.mkdir(mode=0o700)
            if shared:
                self.spool.chmod(0o2770)
        with contextlib.suppress(PermissionError):
            sync_directory(self.path.parent)

    def open(self, path: Path, flags: int, group: int = 0o040) -> int:
        """Open a file, creating it with the right mode whatever the umask."""
        try:
            return os.open(path, flags)
        except FileNotFoundError:
            descriptor = os.open(path, flags | os.O_CREAT, 0o600)
            os.fchmod(descriptor, self.mode(group))
            return descriptor

    def publish(self, path: Path, content: bytes, mode: int, *, replace: bool = False) -> None:
        """Make a file appear whole and durable. Unless `replace`, the first of several racers wins."""
        draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                os.fchmod(file.fileno(), mode)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileExistsError):
                (os.replace if replace else os.link)(draft, path)
            sync_directory(path.parent)
        finally:
            draft.unlink(missing_ok=True)

    def read_checkpoint(self) -> str | None:
        """The checkpoint kept outside the database. The writer overwrites it in place, so read it twice."""
        try:
            seen = self.checkpoint.read_bytes()
            for _ in range(100):
                if seen == (seen := self.checkpoint.read_bytes()):
                    break
                time.sleep(0.001)
        except FileNotFoundError:
            return None
        return seen.decode(errors="replace")


def is_same_file(descriptor: int, path: str | Path) -> bool:
    """False once the file was deleted, moved or replaced, or the descriptor closed behind our back."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

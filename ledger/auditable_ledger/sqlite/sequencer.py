"""The only writer of a ledger in SQLite: its start, its keys, and what it checks before it builds on the file."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import clock
from ..directory import Directory
from ..errors import LedgerError, Unavailable, VerificationError
from ..keys import DigestKey, has_signing_key
from ..schema.integrity import IS_BACKUP
from ..schema.store import Damaged
from ..server import signing
from ..server.sequencer import Writer
from ..server.signing import SigningKey
from ..system import EXCLUSIVE, Watch, sync_directory, try_lock_file
from ..tlog.keyring import Keyring
from ..tlog.merkle import Frontier
from ..tlog.note import BadNote, Checkpoint, VerifierKey
from ..tlog.record import Entry
from .locks import backing_sqlite, release_deleted
from .store import SqliteStore, upgrade


class SqliteWriter(Writer):
    store: SqliteStore

    def __init__(self, directory: Directory) -> None:
        super().__init__(directory)
        directory.require_usable()
        self.store = SqliteStore.for_writing(directory)
        self._path, self._wal = str(directory.database), f"{directory.database}-wal"
        self._files_watch = Watch(directory.path)
        self._locks = contextlib.ExitStack()
        try:
            self._locks.enter_context(backing_sqlite(directory.database, reading=False))
            new = self._is_new()
            self.digest_key = DigestKey.of(directory, create=new)
            if new:
                signing.begin(directory)
            self._key = SigningKey(directory)
            self._take_keys()
            upgrade(self.store)
            self._inodes = self._files()
            self.reload()
            # The last writer may have died between a commit and this file, and a resend is about to be acknowledged.
            if self.damage is None and (note := self.store.note()) and note != directory.read_checkpoint():
                self._overwrite_outside(note)
            if self.damage is None:
                self._commit_own()
                directory.unborn.unlink(missing_ok=True)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._locks.close()
        super().close()
        release_deleted()  # on a full disk, the next writer needs the room

    def _is_new(self) -> bool:
        """A signing key beside a digest key is what remains of a ledger. One on its own was supplied for a new one."""
        directory, kept = self.directory, self.directory.read_checkpoint()
        if self.store.head()[0] or (kept or "\n0\n").split("\n")[1:2] != ["0"]:
            return False
        unused = directory.unborn.exists() or not directory.digest_key.exists()
        return unused or not has_signing_key(directory)

    def owed(self, size: int) -> list[Entry]:
        """The records that a chain of this size lacks for it to name the key in hand."""
        genesis = [] if size else [self.genesis(self.keyring.keys[0])]
        return genesis + [handover.entry() for handover in self.handovers]

    def _commit_own(self) -> None:
        if owed := self.owed(self.frontier.size):
            self.commit(owed, own=True)
            self._take_keys()

    def rotate(self, id: str, to: str | None) -> VerifierKey:
        """On return the old key is gone from the directory, and the chain names the new one."""
        if not self.store.known_ids([id]):
            self._key.hand_over(id, self.keyring, self.frontier.size, self.frontier.root(), Path(to) if to else None)
            self._key = SigningKey(self.directory)
            self._take_keys()
            self._commit_own()
        return self.signer.key

    def reload(self) -> None:
        """Take the head from the database, and note in `damage` why it cannot be built on."""
        with self.store.transaction("DEFERRED"):
            self._changes = self.store.outside_changes()
            size, self.last_id = self.store.head()
            self.frontier = Frontier()
            self._take_keys()
            try:
                self.frontier = Frontier.load(size, self.store.node)
                self.damage = self._disagreement(size) or self.known_loss()
            except (Damaged, BadNote) as error:
                self.damage = f"the database or a checkpoint is damaged ({error})"

    def _take_keys(self) -> None:
        first = self.store.first_body()
        try:
            self.keyring = self.store.keyring()
        except (VerificationError, Damaged):  # no first record, or a damaged one: the checkpoints will show it
            self.keyring = Keyring(self._key.first_key())
        if self.keyring.in_fleet:
            raise Unavailable(
                f"{self.directory} is a copy of a fleet's ledger, which only PostgreSQL can carry on. "
                "Set AUDITABLE_STORE, and give this directory to `auditable ledger restore`."
            )
        self.signer, self.handovers = self._key.signer(self.keyring)
        ours = self.digest_key.fingerprint
        if first and (first.facts or {}).get("digest_key", ours) != ours:
            path = self.directory.digest_key
            raise Unavailable(f"{path} is not the key that this ledger began with. Restore the right one.")

    def open(self, note: str) -> Checkpoint:
        """One of our checkpoints, even from after a rotation that the database has lost."""
        for handover in self.handovers:
            with contextlib.suppress(BadNote):
                return Checkpoint.open(note, VerifierKey.parse(handover.new))
        return self.keyring.open(note)

    def known_loss(self) -> str | None:
        """Why records may be missing, even if the database agrees with both its checkpoints."""
        if self.directory.backup_mark.exists():
            return IS_BACKUP
        if self.handovers and self.handovers[-1].head != self.signer.checkpoint(
            self.frontier.size, self.frontier.root()
        ):
            return "the database is from before its key was rotated"
        return None

    def _disagreement(self, size: int) -> str | None:
        inside, outside = self.store.note(), self.directory.read_checkpoint()
        if outside is None:
            return f"{self.directory.checkpoint} is missing, so the database may have lost records"
        kept = self.open(outside)
        if kept.size > size:
            return f"the database has {size} records, but {kept.size} were signed"
        if Frontier.load(kept.size, self.store.node).root() != kept.root:
            return "the database diverges from the checkpoint kept outside it"
        if size:
            own = self.keyring.open(inside or "")
            if (own.size, own.root) != (size, self.frontier.root()):
                return "the database does not match its own signed checkpoint"
        return None

    def _files(self) -> tuple[int, int]:
        return os.stat(self._path).st_ino, os.stat(self._wal).st_ino

    def is_replaced(self) -> bool:
        """Commits to a deleted database or WAL would succeed, and be seen by no one."""
        if not (os.access(self._path, os.F_OK) and os.access(self._wal, os.F_OK)):  # unlike `stat`, it reads no times
            return True
        try:
            return self._files_watch.may_have_changed() and self._files() != self._inodes
        except FileNotFoundError:
            return True

    def look_again(self) -> None:
        if self.store.outside_changes() != self._changes:
            self.reload()

    def _is_current(self) -> bool:
        return not self.damage and self.store.outside_changes() == self._changes


def set_aside(directory: Directory) -> Path | None:
    """Move the database to where an erasure removes it. `ledger.db` goes last: while it is there, more may be."""
    names = "ledger.db-wal", "ledger.db-shm", "ledger.db-journal", "ledger.db"
    if not (paths := [directory.path / name for name in names if (directory.path / name).exists()]):
        return None
    aside = directory.replaced / clock.now().replace(":", "")
    directory.replaced.mkdir(mode=0o700, exist_ok=True)
    aside.mkdir(mode=0o700, exist_ok=True)
    for path in paths:
        path.replace(aside / path.name)
    sync_directory(directory.path)
    return aside


@contextlib.contextmanager
def no_writer(directory: Directory, stop: Callable[[], object], done: str) -> Iterator[None]:
    with open(directory.open(directory.writer_lock, os.O_RDWR), "rb") as lock:
        for _ in range(100):  # agents start it again as soon as they can
            if try_lock_file(lock.fileno(), EXCLUSIVE):
                yield
                return
            stop()
            time.sleep(0.001)
    raise LedgerError(f"nothing was {done}, since the ledger process keeps starting again. Stop the agents first.")

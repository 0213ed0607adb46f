"""Where an export stands. The cursor moves only past records that their destination has accepted."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from auditable_ledger.directory import Directory
from auditable_ledger.tlog.record import Timestamp

from .errors import BadSetting

_MOST_BYTES = 64 << 20


class Awaited(Struct, frozen=True, forbid_unknown_fields=True):
    """A step that has begun, or has been named as a parent, and whose span is not yet sent."""

    run: str
    since: Timestamp


class Position(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    export: str  # what is being exported: a cursor fits no other
    seq: int = -1
    record_id: str | None = None
    awaited: dict[str, Awaited] = {}
    # An append that may be half done: the file's inode, and its size before and after.
    appending: tuple[int, int, int] | None = None


class Cursor:
    """With no `path`, it lasts as long as the process."""

    def __init__(self, export: str, path: Path | None = None) -> None:
        self.path = path
        self.position = Position(export)
        self.resumed = False

    def move(self, position: Position) -> None:
        if self.path and position != self.position:
            Directory(self.path.parent).publish(self.path, msgspec.json.encode(position) + b"\n", 0o600, replace=True)
        self.position = position

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Read the file, and keep other exports from it until the block ends."""
        if self.path is None:
            yield
            return
        try:
            lock = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise BadSetting(f"cannot keep a cursor at {self.path}: {error.strerror}. Give --cursor FILE.") from None
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadSetting(f"another export is using {self.path}. Stop it, or give another --cursor.") from None
            self._load(self.path)
            yield
        finally:
            os.close(lock)

    def _load(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES)
        except FileNotFoundError:
            return
        try:
            text = data.decode(json.detect_encoding(data))
            if not text.strip():  # as `mktemp` leaves it
                return
            saved = msgspec.json.decode(text, type=Position)
            if not -1 <= saved.seq < 1 << 62:
                raise ValueError("its seq is out of range")
        except (ValueError, RecursionError) as error:
            raise BadSetting(f"{path} is not a cursor ({error}). Name a new file to start from record 0.") from None
        if saved.export != self.position.export:
            raise BadSetting(
                f"{path} is the cursor of another export: {saved.export}, not {self.position.export}. "
                "Give each export its own --cursor."
            )
        self.position, self.resumed = saved, True

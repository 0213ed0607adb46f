"""What the only writer of a SQLite ledger does differently for its clients: its errors, erasure and recovery."""

import sqlite3
from contextlib import AbstractContextManager

from ..directory import Directory
from ..errors import LedgerError, Locked, Unavailable
from ..ipc import protocol
from ..server.service import Service
from . import erasure
from .recovery import recover
from .sequencer import SqliteWriter


class SqliteService(Service[SqliteWriter]):
    _scrub: erasure.Scrub

    def __init__(self, directory: Directory) -> None:
        super().__init__(directory)
        self._scrub = erasure.Scrub()

    def _open(self) -> SqliteWriter:
        self._writer = writer = SqliteWriter(self.directory)
        try:
            erasure.resume(writer)
            writer.store.keep_temporaries_in_memory()
        except BaseException:
            self.close()
            raise
        return writer

    def _explained(self, error: Exception) -> LedgerError:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return Locked(f"{self.directory.database} is locked by another connection. Close it.")
        text = str(error)
        if "full" in text or "No space" in text:
            remedy = "Free some space on its disk."
        elif "readonly" in text or isinstance(error, OSError) or "unable to open" in text or "I/O" in text:
            remedy = "Check its disk, and the permissions of its directory."
        else:
            remedy = "Run `auditable verify`; then restore a backup or run `auditable ledger recover`."
        return Unavailable(f"{self.directory.database} cannot be written: {text}. {remedy}")

    def _at_length(self, writer: SqliteWriter) -> AbstractContextManager[None]:
        return writer.store.temporaries_on_disk()

    def _remove(self, writer: SqliteWriter, ask: protocol.Erase) -> protocol.Erased:
        report = erasure.erase(writer, ask)
        if not ask.dry_run and (report.seq is not None or self._scrub.problem):
            self._scrub = erasure.Scrub()
        return report

    def _try_scrub(self) -> None:
        if self.directory.erasing.exists():
            self._read_every_frame()
            with self._writing() as writer, self._at_length(writer):
                self._scrub.attempt(writer, self.intake)

    def _recover(self) -> str:
        with self._writing(sound=False) as writer, self._at_length(writer):
            self._scrub = erasure.Scrub()  # what held it up may now be gone
            return recover(writer)

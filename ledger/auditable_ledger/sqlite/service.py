"""What the only writer of a SQLite ledger does differently for its clients: its errors, erasure and recovery."""

import sqlite3

from ..address import STORE_VARIABLE
from ..directory import Directory
from ..errors import Busy, LedgerError, Locked, Unavailable
from ..ipc import protocol
from ..schema import questions
from ..schema.questions import Standing
from ..server.service import Service
from . import erasure
from .recovery import recover
from .sequencer import SqliteWriter


class SqliteService(Service[SqliteWriter]):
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

    def _under_way(self, writer: SqliteWriter) -> tuple[dict[str, Standing], dict[str, Standing]]:
        return questions.under_way(writer.store), {}

    def trouble(self) -> str | None:
        return super().trouble() or self._scrub.problem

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

    def _erase(self, ask: protocol.Erase) -> protocol.Erased:
        self._require_all_read()
        with self._writing() as writer, writer.store.temporaries_on_disk():
            report = erasure.erase(writer, ask)
        if not ask.dry_run:
            if report.seq is not None or self._scrub.problem:
                self._scrub = erasure.Scrub()
            self.finish_erasure()
            if self._scrub.problem:
                raise Unavailable(self._scrub.problem)
        return report

    def finish_erasure(self) -> None:
        try:
            if self._scrub.is_due() and self.directory.erasing.exists():
                self._try_scrub()
        except Busy:
            pass
        except Unavailable as error:
            self._scrub.failed(error)

    def _try_scrub(self) -> None:
        self._read_every_frame()
        with self._writing() as writer, writer.store.temporaries_on_disk():
            self._scrub.attempt(writer, self.intake)

    def _recover(self) -> str:
        with self._writing(sound=False) as writer, writer.store.temporaries_on_disk():
            self._scrub = erasure.Scrub()  # what held it up may now be gone
            return recover(writer)

    def _manage(self, ask: protocol.Manage) -> object:
        raise Unavailable(f"only a fleet has hosts. Set {STORE_VARIABLE}.")

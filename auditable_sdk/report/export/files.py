"""Write rows to a stream or a file. With a cursor, a file gets each row once, wherever the export is killed."""

import codecs
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from auditable_ledger.reader import Query
from auditable_ledger.system import sync_directory

from ..tables import csv_lines, json_lines
from .cursor import Cursor, Position
from .errors import BadSetting, ExportError
from .records import Sink, Stored
from .rows import COLUMNS, PAYLOAD_COLUMNS, row_of


class Table:
    def __init__(self, format: str, payloads: bool) -> None:
        self._is_csv, self._payloads = format == "csv", payloads
        self.header = csv_lines([COLUMNS + PAYLOAD_COLUMNS if payloads else COLUMNS]) if self._is_csv else b""
        self.file_header = self.header and codecs.BOM_UTF8 + self.header  # else Excel guesses the encoding

    def lines(self, query: Query, page: list[Stored]) -> bytes:
        rows = (row_of(query, record, self._payloads) for record in page)
        return csv_lines(row.values() for row in rows) if self._is_csv else json_lines(rows)


class Stream:
    def __init__(self, table: Table, file: IO[bytes], header: bytes) -> None:
        self._table, self._file, self._header = table, file, header

    def deliver(self, query: Query, page: list[Stored], position: Position) -> Position:
        data = memoryview(self._header + self._table.lines(query, page))
        while data:  # an unbuffered stream takes only part, if a signal comes
            data = data[self._file.write(data) :]
        self._file.flush()
        self._header = b""
        return position


class Appender:
    """Opens the file anew for each page, so it can be rotated by renaming."""

    def __init__(self, table: Table, path: Path, cursor: Cursor) -> None:
        self._table, self._path, self._cursor = table, path, cursor
        if not cursor.resumed and path.exists() and path.stat().st_size:
            raise BadSetting(f"{path} is not empty, and {cursor.path} does not say what it holds. Name a new file.")

    def deliver(self, query: Query, page: list[Stored], position: Position) -> Position:
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            status = os.fstat(file.fileno())
            size = status.st_size
            if position.appending:
                inode, before, after = position.appending
                if inode == status.st_ino and before <= size <= after:
                    size = file.truncate(before)
            if data := (b"" if size else self._table.file_header) + self._table.lines(query, page):
                self._cursor.move(replace(self._cursor.position, appending=(status.st_ino, size, size + len(data))))
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                sync_directory(self._path.parent)
        return replace(position, appending=None)


def is_stream(path: Path) -> bool:
    """A pipe or a device, which can be neither replaced nor cut short."""
    return path.is_relative_to("/dev/fd") or path == Path("/dev/stdout") or (path.exists() and not path.is_file())


@contextlib.contextmanager
def writing(table: Table, path: Path, cursor: Cursor) -> Iterator[Sink]:
    """With no cursor file, the export replaces `path` once it is whole."""
    try:
        yield from _sink(table, path, cursor)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ExportError(f"the export to {path} failed: {error.strerror}. Mend that, or name another file.") from None


def _sink(table: Table, path: Path, cursor: Cursor) -> Iterator[Sink]:
    if is_stream(path):
        with path.open("ab") as stream:
            yield Stream(table, stream, table.header)
        return
    path = path.resolve()
    if cursor.path:
        yield Appender(table, path, cursor)
        return
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".export-")
    try:
        with open(descriptor, "wb") as file:
            yield Stream(table, file, table.file_header)
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)

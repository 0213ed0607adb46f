"""Read-only SQL over a ledger. It works while agents write, and with no sidecar."""

import contextlib
import importlib
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .directory import Directory
from .errors import LedgerError, QueryError
from .postgres.query import ONE_SELECT, TABLES
from .sqlite.store import SqliteStore, connect_empty, connect_readonly
from .system import backing_sqlite

Params = Sequence[Any] | Mapping[str, Any]
Query = Callable[[str, Params], Iterator[dict[str, Any]]]


def _authorise(action: int, name: str | None, *_: str | None) -> int:
    # The connection is read-only, but ATTACH and VACUUM INTO could still make other files.
    writes = action == sqlite3.SQLITE_PRAGMA and str(name).lower() in ("wal_checkpoint", "journal_mode")
    return sqlite3.SQLITE_DENY if writes or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def preload(directory: Directory) -> None:
    """Import now what the first query would."""
    importlib.import_module(f"{__package__}.postgres.query.pool" if directory.store else "sqlite_utils")


def rows(directory: Directory | None, sql: str, params: Params = ()) -> Iterator[dict[str, Any]]:
    with reading(directory, by_index=False) as query:
        yield from query(sql, params)


@contextlib.contextmanager
def reading(directory: Directory | None, seconds: float | None = None, *, by_index: bool = True) -> Iterator[Query]:
    """A function that gives the rows of one statement. With no directory, the ledger has no records.

    seconds: how long PostgreSQL may work on a statement. SQLite works in this process, which must limit itself.
    by_index: the statements are our own, each written to follow indexes. PostgreSQL is held to that.
    """
    if directory and directory.store:
        from .postgres.query.pool import session_with  # the driver is slow to import

        with session_with(directory.store, seconds, by_index) as session:
            yield session.query
        return
    from sqlite_utils import Database  # slow to import, and only queries need it

    try:
        db = connect_readonly(directory) if directory else connect_empty()
    except sqlite3.Error as error:
        raise LedgerError(f"cannot open the ledger in {directory}: {error}. Try `auditable verify`.") from None
    locks = backing_sqlite(directory.database, reading=True) if directory else contextlib.nullcontext()
    with contextlib.closing(db), locks:
        try:
            SqliteStore(db).refuse_newer()
            db.execute("PRAGMA query_only = ON")
            db.set_authorizer(_authorise)
            database = Database(db, execute_plugins=False)
            yield lambda sql, params: database.query(sql, dict(params) if isinstance(params, Mapping) else params)
        except (sqlite3.Error, ValueError, OverflowError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_IOERR):
                raise LedgerError(
                    f"the ledger in {directory} cannot be read: {error}. Try `auditable verify`."
                ) from None
            raise QueryError(_explained(error)) from None


def _explained(error: Exception) -> str:
    text = str(error)
    if any(sign in text for sign in ("readonly", "authoriz", "returns rows", "cannot modify")):
        return ONE_SELECT
    if text.startswith("no such table"):
        return f"{text}. {TABLES}"
    return text

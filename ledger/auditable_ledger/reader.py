"""Read-only SQL over a ledger. It works while agents write, and with no sidecar."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .directory import Directory
from .errors import LedgerError, QueryError
from .stores.sqlite import Store, connect_empty, connect_readonly

Params = Sequence[Any] | Mapping[str, Any]


def _authorise(action: int, *_: str | None) -> int:
    # The connection is read-only, but ATTACH and VACUUM INTO could still make other files.
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def rows(directory: Directory | None, sql: str, params: Params = ()) -> Iterator[dict[str, Any]]:
    """The rows of one statement. With no directory, it runs on a ledger that has no records."""
    from sqlite_utils import Database  # slow to import, and only queries need it

    try:
        db = connect_readonly(directory) if directory else connect_empty()
    except sqlite3.Error as error:
        raise LedgerError(f"cannot open the ledger in {directory}: {error}. Try `auditable verify`.") from None
    with contextlib.closing(db):
        try:
            Store(db).refuse_newer()
            db.execute("PRAGMA query_only = ON")
            db.set_authorizer(_authorise)
            values = dict(params) if isinstance(params, Mapping) else params
            yield from Database(db, execute_plugins=False).query(sql, values)
        except (sqlite3.Error, ValueError, OverflowError) as error:
            raise QueryError(_explained(error)) from None


def _explained(error: Exception) -> str:
    text = str(error)
    if any(sign in text for sign in ("readonly", "authoriz", "returns rows", "cannot modify")):
        return "the ledger is read-only: give one SELECT statement"
    if text.startswith("no such table"):
        return f"{text}. There are runs, steps, touches, dependencies, actions, reviews and records."
    return text

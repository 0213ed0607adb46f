"""Bring the derived tables, views and indexes of an older ledger up to date. The evidence is not touched.

It is one transaction, so a crash leaves the old schema whole. It tidies no tampering away: a definition that is
not the old release's own is left for `verify` to report and `ledger recover` to repair.
"""

import contextlib

from .. import faults
from ..errors import Unavailable, VerificationError
from ..schema import history
from ..schema import tables as schema
from ..schema.chain import Walk
from .store import SqliteStore, connect_empty


def upgrade(store: SqliteStore) -> None:
    if store.version() >= schema.VERSION:
        return
    with store.transaction():
        version = store.version()
        then, changed = history.definitions(version), history.changed_since(version)
        found = store.definitions()
        tables = [name for name in changed if name in schema.TABLES]
        # A table's indexes go with it.
        changed += [name for name, sql in schema.INDEXES.items() if sql.split()[4] in tables and name not in changed]
        emptied = []
        for name in changed:
            kind, sql = found.get(name, (None, None))
            if sql == then.get(name):
                if kind:
                    store.db.execute(f"DROP {kind} IF EXISTS {name}")
                if name in schema.DERIVED:
                    store.db.execute(schema.DERIVED[name])
                    emptied.append(name)
        if tables:
            _fill(store, [name for name in tables if name in emptied])
        store.mark_current()
        faults.point("ledger.before_upgrade_commit")


def _fill(store: SqliteStore, tables: list[str]) -> None:
    with contextlib.closing(SqliteStore(connect_empty(""))) as scratch, scratch.transaction():
        try:
            Walk().run(store.rows(), scratch.derive)
        except VerificationError as error:
            raise Unavailable(f"the ledger cannot be upgraded: {error}. Restore a backup.") from None
        for table in tables:
            columns = scratch.columns(table)
            sql = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
            store.db.executemany(sql, scratch.derived_rows(table, columns))

"""Bring the derived tables, views and indexes of an older ledger up to date. The evidence is not touched.

It is one transaction, so a crash leaves the old schema whole. It tidies no tampering away: a definition that is
not the old release's own is left for `verify` to report and `ledger recover` to repair.
"""

from .. import faults
from ..schema import history
from ..schema import tables as schema
from ..schema.chain import rebuilt
from .store import SqliteStore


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
    with rebuilt(store) as scratch:
        for table in tables:
            columns = scratch.columns(table)
            sql = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
            store.db.executemany(sql, scratch.derived_rows(table, columns))

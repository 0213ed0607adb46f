"""Bring a fleet's derived tables up to date, as `sqlite/upgrade.py` does a lone ledger's.

It is one transaction under the log's lock. Each writer looks at the version under that lock before it appends, so one
of an older release stops at its next commit. Tables are widened in place, which keeps grants and users' own views.
"""

from .. import faults
from ..address import Address
from ..errors import Unavailable
from ..schema import tables as schema
from ..schema.chain import rebuilt
from . import catalog, ddl
from .store import PostgresStore

# Whoever could use the ledger before can use what it gains.
_ACCESS = """SELECT format('ALTER TABLE %I OWNER TO %s', ?1::text, relowner::regrole)
        FROM pg_class WHERE oid = 'actions'::regclass
    UNION ALL SELECT format('GRANT %s ON %I TO %s', privilege_type, ?1::text,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM pg_class, aclexplode(relacl) WHERE oid = 'actions'::regclass"""


def open_store(address: Address) -> PostgresStore:
    """For writing. Tables that an older release made, and left empty, are upgraded at once."""
    store = PostgresStore(address)
    try:
        store.begin_writing()
        if not store.head()[0]:
            upgrade(store)
    except BaseException:
        store.close()
        raise
    return store


def is_due(store: PostgresStore) -> bool:
    return store.version() in ddl.EARLIER


def upgrade(store: PostgresStore) -> None:
    if not is_due(store):
        return
    with store.alone():
        store.forget_version()  # another host may have been first
        if is_due(store):
            _upgrade(store)
            faults.point("ledger.before_upgrade_commit")
    store.forget_version()


def _upgrade(store: PostgresStore) -> None:
    """So far a version has only added tables, indexes and columns. One that was tampered with is left for `verify`."""
    db, now, then = store.db, ddl.EVERYTHING, ddl.EARLIER[store.version()]
    changed, present = [name for name in now if now[name] != then.get(name)], store.relations()
    if taken := catalog.altered_tables(db, now) & present - then.keys():
        raise Unavailable(
            f"{db.address} cannot be upgraded, since it already has something called {min(taken)}. Rename that."
        )
    sound = then.keys() - catalog.altered_tables(db, then)
    made = [name for name in changed if name in sound or not (name in then or name in present)]
    tables = [name for name in made if catalog.kind_of(name) == "table"]
    with rebuilt(store) as derived:
        # Readers wait only from here on.
        for table in tables:
            if table in then:
                db.script(f"DELETE FROM {table}; ALTER TABLE {table} {_added_columns(then[table], now[table])}")
            else:
                db.script(now[table])
                db.script("; ".join(sql for (sql,) in db.execute(_ACCESS, (table,))))
        store.fill_from(derived, [table for table in tables if table in schema.TABLES])
    for index in made:
        if index not in tables and now[index].split()[4] in sound.union(tables):
            db.script(now[index])
    for table in tables:
        db.script(f"ANALYZE {table}")
    db.execute("UPDATE ledger_state SET version = ?", (schema.VERSION,))


def _added_columns(then: str, now: str) -> str:
    return ", ".join(f"ADD {line.strip(' ,')}" for line in now.splitlines()[len(then.splitlines()) - 1 : -1])

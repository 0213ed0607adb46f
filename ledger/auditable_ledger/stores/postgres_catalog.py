"""How a PostgreSQL schema differs from ours. It only reads, so an auditor's role can ask."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from . import postgres_routines
from .postgres_connection import PostgresConnection
from .postgres_functions import DROP_FUNCTIONS, FUNCTIONS
from .postgres_routines import HERE, plain, same_plan
from .postgres_schema import EARLIER, EVERYTHING
from .schema import VERSION

_OURS = f"c.relnamespace = {HERE} AND c.relname = ANY (?::text[])"
_RELATIONS = f"""SELECT c.relname::text, c.relkind::text || c.relpersistence::text, pg_get_viewdef(c.oid)
    FROM pg_class AS c WHERE {_OURS}"""
_COLUMNS = f"""SELECT c.relname::text, concat_ws(' ', attname, format_type(atttypid, atttypmod),
        CASE WHEN attcollation NOT IN (0, 100) THEN 'COLLATE ' || attcollation::regcollation END,
        CASE WHEN attnotnull THEN 'NOT NULL' END, 'DEFAULT ' || pg_get_expr(adbin, adrelid),
        nullif(attgenerated::text || attidentity::text, ''))
    FROM pg_class AS c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE {_OURS} ORDER BY attnum"""
_CONSTRAINTS = f"""SELECT c.relname::text, quote_ident(conname), pg_get_constraintdef(k.oid)
    FROM pg_class AS c JOIN pg_constraint AS k ON conrelid = c.oid WHERE {_OURS} AND contype NOT IN ('n', 't')"""
_INDEXES = f"""SELECT quote_ident(i.relname), i.relname::text, c.relname::text, indisunique, indisvalid AND indisready,
        split_part(split_part(pg_get_indexdef(i.oid), ' USING ', 2), ' WHERE ', 1), pg_get_expr(indpred, indrelid)
    FROM pg_class AS c JOIN pg_index ON indrelid = c.oid JOIN pg_class AS i ON i.oid = indexrelid
    WHERE {_OURS} AND NOT EXISTS (SELECT 1 FROM pg_constraint WHERE conindid = i.oid AND conrelid = c.oid)"""
# Each with the statement that removes it.
_MEDDLERS = f"""WITH ours AS (SELECT c.oid, c.oid::regclass AS name, relrowsecurity OR relforcerowsecurity AS secured
        FROM pg_class AS c WHERE {_OURS})
    SELECT 'trigger ' || tgname, format('DROP TRIGGER %I ON %s', tgname, name)
        FROM ours JOIN pg_trigger ON tgrelid = ours.oid WHERE NOT tgisinternal
    UNION ALL SELECT 'rule ' || rulename, format('DROP RULE %I ON %s', rulename, name)
        FROM ours JOIN pg_rewrite ON ev_class = ours.oid WHERE rulename <> '_RETURN'
    UNION ALL SELECT 'policy ' || polname, format('DROP POLICY %I ON %s', polname, name)
        FROM ours JOIN pg_policy ON polrelid = ours.oid
    UNION ALL SELECT 'row security of ' || name,
        format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY, NO FORCE ROW LEVEL SECURITY', name) FROM ours WHERE secured
    UNION ALL SELECT format('inheritance of %s from %s', inhrelid::regclass, inhparent::regclass),
        format('ALTER TABLE %s NO INHERIT %s', inhrelid::regclass, inhparent::regclass)
        FROM ours JOIN pg_inherits ON ours.oid IN (inhrelid, inhparent)"""

_COLUMN = re.compile(
    r"""^    (\w+) ([A-Z ]+?(?:\[\])?(?: COLLATE "C")?)( PRIMARY KEY| NOT NULL)?( UNIQUE)?"""
    r"(?: (CHECK .*?))?( DEFAULT .*?)?,?$",
    re.MULTILINE,
)


class Fault(NamedTuple):
    """One of our definitions that is missing or changed, or else something of another's, with how to remove it."""

    what: str
    removal: str | None = None

    def __str__(self) -> str:
        if self.removal:
            return f"the {self.what} could alter what is written or read"
        if self.what in FUNCTIONS:
            return f"the function {self.what}, or one that goes with it, is missing or was redefined"
        return f"the {kind_of(self.what)} {self.what} is missing or was redefined"


def kind_of(name: str) -> str:
    return EVERYTHING[name].split()[1].lower()


def faults(db: PostgresConnection, version: int = VERSION) -> Iterator[Fault]:
    """What a definition rests on is judged before it, so stop at the first, or repair it and ask again."""
    ours = EARLIER.get(version, EVERYTHING)
    names = [*ours]
    for what, removal in db.execute(_MEDDLERS, (names,)).fetchall():
        yield Fault(what, removal)
    yield from (Fault(*found) for found in postgres_routines.intruders(db))
    relations = {name: rest for name, *rest in db.execute(_RELATIONS, (names,))}
    yield from _tables(db, ours)
    if db.execute("SELECT version FROM ledger_state").fetchall() != [(version if version in EARLIER else VERSION,)]:
        yield Fault("version in ledger_state", f"UPDATE ledger_state SET version = {VERSION}")
    if not postgres_routines.are_ours(db):
        yield from map(Fault, FUNCTIONS)
    yield from (Fault(name) for name in postgres_routines.calling_others(db) if name in ours)
    yield from _indexes(db, ours)
    for name in _all(ours, "view"):
        kind, query = relations.get(name, ("", ""))
        if (
            kind != "vp"
            or not same_plan(db, query.rstrip(";"), ours[name].split(" AS", 1)[1])
            or _headings(db, f"SELECT * FROM {name}") != _headings(db, ours[name].split(" AS", 1)[1])
        ):
            yield Fault(name)


def altered_tables(db: PostgresConnection, ours: dict[str, str]) -> set[str]:
    """Those that are missing too."""
    return {fault.what for fault in _tables(db, ours) if not fault.removal}


def _all(ours: dict[str, str], kind: str) -> list[str]:
    return [name for name in ours if kind_of(name) == kind]


def _headings(db: PostgresConnection, query: str) -> list[str]:
    return [column.name for column in db.script(f"SELECT * FROM ({query}) AS q LIMIT 0").description or ()]


def _tables(db: PostgresConnection, ours: dict[str, str]) -> Iterator[Fault]:
    tables = _all(ours, "table")
    ordinary = {name for name, kind, _ in db.execute(_RELATIONS, (tables,)) if kind == "rp"}
    columns, constraints = db.execute(_COLUMNS, (tables,)).fetchall(), db.execute(_CONSTRAINTS, (tables,)).fetchall()
    for table in tables:
        wanted, rules = [], re.findall(r"^    (PRIMARY KEY .*)", ours[table], re.MULTILINE)
        for name, kind, required, unique, check, default in _COLUMN.findall(ours[table]):
            if name != "PRIMARY":
                wanted.append(plain(f"{name} {kind}{required and ' NOT NULL'}{default}"))
                rules += [f"PRIMARY KEY {name}"] * ("KEY" in required) + [f"UNIQUE {name}"] * bool(unique)
                rules += [check] * bool(check)
        found = {name: plain(rule) for of, name, rule in constraints if of == table}
        whole = table in ordinary and wanted == [plain(column) for of, column in columns if of == table]
        if not whole or not {*map(plain, rules)} <= {*found.values()}:
            yield Fault(table)
        for name, rule in found.items():
            if rule not in map(plain, rules):
                yield Fault(f"constraint {name}", f"ALTER TABLE {table} DROP CONSTRAINT {name}")


def _indexes(db: PostgresConnection, ours: dict[str, str]) -> Iterator[Fault]:
    found, tables = {}, _all(ours, "table")
    for quoted, name, table, unique, valid, columns, condition in db.execute(_INDEXES, (tables,)).fetchall():
        found[name] = (table, unique, valid, plain(columns)), condition
        if unique and name not in ours:
            yield Fault(f"index {name}", f"DROP INDEX {quoted}")
    for name in _all(ours, "index"):
        definition, _, wanted = ours[name].partition(" WHERE ")
        table, columns = definition.split(" ON ")[1].split(" ", 1)
        shape, condition = found.get(name, (None, None))
        if (
            shape != (table, False, True, plain(f"btree {columns}"))
            or bool(wanted) != bool(condition)
            or (wanted and not same_plan(db, f"SELECT {condition} FROM {table}", f"SELECT {wanted} FROM {table}"))
        ):
            yield Fault(name)


def remaking(db: PostgresConnection, name: str) -> str:
    """The statements that put a derived definition back, whatever now has its name."""
    if name in FUNCTIONS:
        return f"{DROP_FUNCTIONS}; {FUNCTIONS[name]}"
    kinds = {"v": "VIEW", "m": "MATERIALIZED VIEW", "i": "INDEX", "f": "FOREIGN TABLE", "S": "SEQUENCE"}
    found = db.execute(_RELATIONS, ([name],)).fetchall()
    drops = [f"DROP {kinds.get(kind[0], 'TABLE')} {name} CASCADE" for _, kind, _ in found]
    return "; ".join([*drops, EVERYTHING[name]])

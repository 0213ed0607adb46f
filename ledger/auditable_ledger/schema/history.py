"""The schemas of earlier releases, as differences from the next. A ledger in any of them still reads and verifies."""

import functools
import re

from . import tables

_RARE_IN_2 = "kind IN ('rotation', 'erasure')"
_HELD_IN_2 = "status IN ('pending_review', 'approved', 'rejected')"
_WAITING_IN_2 = "status IN ('running', 'in_doubt', 'compensating', 'compensation_failed', 'approved')"

# For each version, the definitions that the next one changed. None: it had no such thing.
DIFFERENCES: dict[int, dict[str, str | None]] = {
    1: {
        "run_records": None,
        "entangled": None,
        "rare_records": None,
        "dependencies": """CREATE VIEW dependencies AS
SELECT step_id, depends_on, nullif(resource, '') AS resource, grade FROM edges
UNION ALL
SELECT DISTINCT r.step_id, w.step_id, r.resource, r.grade
FROM touches AS r JOIN touches AS w ON w.resource = r.resource AND w.mode = 'write' AND w.at = (
    SELECT at FROM touches
    WHERE resource = r.resource AND mode = 'write' AND at < r.at AND step_id <> r.step_id
    ORDER BY at DESC LIMIT 1
)
WHERE r.mode = 'read' AND NOT EXISTS (
    SELECT 1 FROM edges WHERE step_id = r.step_id AND depends_on = w.step_id AND resource = r.resource
)""",
    },
    2: {
        "rare_records": f"CREATE INDEX rare_records ON records (kind) WHERE {_RARE_IN_2}",
        "held": f"CREATE INDEX held ON actions (args_digest) WHERE {_HELD_IN_2}",
        "waiting": f"CREATE INDEX waiting ON actions (status) WHERE {_WAITING_IN_2}",
        "refused": None,
        "reversed": None,
        "failed_steps": None,
    },
    3: {
        "in_flight": None,
        "in_flight_by_resource": None,
        "folded_keys": None,
        "run_entries": None,
        "entries_by_start": None,
        "entries_by_end": None,
        "open_entries": None,
        "unfinished_runs": None,
        "runs": """CREATE TABLE runs (
    run_id TEXT PRIMARY KEY,
    agent TEXT,
    started_at TEXT NOT NULL,
    seq INTEGER NOT NULL REFERENCES records (seq)
) WITHOUT ROWID""",
        "actions": """CREATE TABLE actions (
    action_id TEXT NOT NULL UNIQUE,
    step_id TEXT NOT NULL,
    run_id TEXT REFERENCES runs (run_id),
    gate TEXT NOT NULL,
    key TEXT,
    status TEXT NOT NULL,
    verdict TEXT,
    reason TEXT,
    blind INTEGER NOT NULL,
    shadow INTEGER NOT NULL,
    cost REAL,
    args TEXT,
    result TEXT,
    error TEXT,
    decision_id TEXT,
    started_at TEXT NOT NULL,
    changed_at TEXT NOT NULL,
    watch_until TEXT,
    approved_by TEXT,
    approved_until TEXT,
    watch REAL,
    approval_ttl REAL,
    key_digest TEXT, -- null once the key is free again
    args_digest TEXT,
    state_digest TEXT,
    holder TEXT,
    rejected INTEGER NOT NULL DEFAULT 0, -- after its commit, by a person
    rev INTEGER NOT NULL,
    intent_seq INTEGER NOT NULL,
    outcome_seq INTEGER,
    compensation_seq INTEGER,
    seq INTEGER PRIMARY KEY REFERENCES records (seq)
)""",
    },
}


def rare(version: int) -> str:
    """The condition that lets a query use the index of rare records."""
    return _RARE_IN_2 if version == 2 else tables.RARE


def definitions(version: int) -> dict[str, str]:
    found: dict[str, str | None] = dict(tables.EVERYTHING)
    for earlier in reversed(range(max(version, 1), tables.VERSION)):
        found |= DIFFERENCES[earlier]
    return {name: sql for name, sql in found.items() if sql is not None}


def changed_since(version: int) -> list[str]:
    """The names whose definitions differ today, tables first."""
    then = definitions(version)
    return [name for name in tables.EVERYTHING | then if then.get(name) != tables.EVERYTHING.get(name)]


_SWEPT_AT = """(SELECT min(json_extract(r.body, '$.at') || '') FROM run_records AS m JOIN records AS r ON r.seq = m.seq
    WHERE m.run_id = actions.run_id AND r.kind = 'verdict' AND json_extract(r.body, '$.action.id') = action_id)"""


@functools.cache
def stand_ins(version: int) -> dict[str, str]:
    """For readers of a ledger that no writer has upgraded: a query in place of each table that version 4 changed.

    What the ledger lacks is null, or has no rows.
    """
    then, found = definitions(version), {}
    for table in DIFFERENCES[3].keys() & tables.TABLES.keys() if 0 < version <= 3 else ():
        stored, terms = dict(_columns(then.get(table, ""))), []
        for name, kind in _columns(tables.TABLES[table]):
            stand_in = _SWEPT_AT if name == "swept_at" and version > 1 else f"CAST(NULL AS {kind})"
            terms.append(name if name in stored else f"{stand_in} AS {name}")
        source = f"FROM {{schema}}{table} AS {table}" if stored else "WHERE 1 = 0"
        found[table] = f"SELECT {', '.join(terms)} {source}"
    return found


def _columns(definition: str) -> list[tuple[str, str]]:
    return re.findall(r"^    (\w+) (TEXT|INTEGER|REAL)\b", definition, re.MULTILINE)

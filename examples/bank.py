"""A small bank in a real SQLite file. It knows nothing of auditing, as yours does not."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

SCHEMA = """
CREATE TABLE IF NOT EXISTS budgets (team TEXT PRIMARY KEY, cents INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS transfers (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, team TEXT NOT NULL, invoice TEXT, cents INTEGER NOT NULL
);
"""


@contextlib.contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(os.environ.get("BANK", "bank.db"), timeout=60)) as db, db:
        db.executescript(SCHEMA)
        yield db


def dollars(cents: int) -> Decimal:
    return Decimal(cents).scaleb(-2)


def remaining(team: str) -> Decimal:
    with transaction() as db:
        return dollars(db.execute("SELECT cents FROM budgets WHERE team = ?", [team]).fetchone()[0])


def transfer(kind: str, team: str, amount: Decimal, invoice: str | None = None) -> dict[str, Any]:
    """Add `amount`, which may be negative, to a budget. Nothing here stops an overdraft or a double payment."""
    cents = int(amount * 100)
    with transaction() as db:
        db.execute(
            "INSERT INTO budgets VALUES (?1, ?2) ON CONFLICT (team) DO UPDATE SET cents = cents + ?2", [team, cents]
        )
        made = db.execute("INSERT INTO transfers VALUES (NULL, ?, ?, ?, ?)", [kind, team, invoice, cents])
        return {"transfer": made.lastrowid}


def find(kind: str, invoice: str) -> dict[str, Any] | None:
    with transaction() as db:
        row = db.execute("SELECT id FROM transfers WHERE kind = ? AND invoice = ?", [kind, invoice]).fetchone()
        return {"transfer": row[0]} if row else None

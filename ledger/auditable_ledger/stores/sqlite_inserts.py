"""Rows as SQLite takes them fastest: many to a statement, which then opens its tables and indexes once. No I/O."""

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from .base import Insertion, Row

_ROWS_A_STATEMENT = 64, 8, 1

# What `executemany` takes.
Statement = tuple[str, Sequence[Sequence[Any]]]


def statements(insertions: Iterable[Insertion]) -> list[Statement]:
    found: list[Statement] = []
    for table, rows, on_conflict in insertions:
        if len(rows) == 1:
            found.append((_sql(table, "?" * len(rows[0]), on_conflict, 1), rows))
        elif rows:
            found += _packed(table, rows, on_conflict)
    return found


def _packed(table: str, rows: Sequence[Row], on_conflict: str) -> list[Statement]:
    values, marks, width = [*chain.from_iterable(rows)], ["?"] * len(rows[0]), len(rows[0])
    if len(rows) >= _ROWS_A_STATEMENT[0]:
        for column in reversed(range(width)):  # None is the slowest value to bind
            if values[column] is None and values[column::width].count(None) == len(rows):
                del values[column::width]
                marks[column], width = "NULL", width - 1
    found: list[Statement] = []
    start = 0
    for count in _ROWS_A_STATEMENT:
        step = count * width
        if starts := range(start, len(values) - step + 1, step):
            sql = _sql(table, tuple(marks), on_conflict, count)
            found.append((sql, [values[first : first + step] for first in starts]))
            start += step * len(starts)
    return found


@functools.lru_cache(256)
def _sql(table: str, marks: Sequence[str], on_conflict: str, count: int) -> str:
    """OR FAIL spares SQLite a journal to undo the one statement with: any failure rolls back the whole transaction."""
    rows = ", ".join([f"({', '.join(marks)})"] * count)
    return f"INSERT OR FAIL INTO {table} VALUES {rows}{on_conflict and ' ON CONFLICT '}{on_conflict}"

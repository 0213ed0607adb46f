"""The stores' own statements are written for SQLite. This is all that PostgreSQL needs changed in them. No I/O."""

import functools
import itertools
import re

_REWRITES = (
    # Hints to SQLite's planner.
    (r" INDEXED BY \w+", ""),
    (r"(?<= )\+(?=[a-z])", ""),
    (r"CROSS JOIN(?= \w+ AS \w+ ON )", "JOIN"),
    (r"CAST\(([\w.]+) AS BLOB\)", r"convert_to(\1, 'UTF8')"),
    (r"json_each\((\?\d*)\) AS (\w+)", r"json_array_elements_text(\1::json) AS \2 (value)"),
    (r"\?(?=\d)", "$"),
)


@functools.lru_cache(512)
def for_postgres(sql: str) -> str:
    for pattern, replacement in _REWRITES:
        sql = re.sub(pattern, replacement, sql)
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


@functools.cache
def insertion(table: str, width: int, on_conflict: str) -> str:
    return f"INSERT INTO {table} VALUES ({', '.join('?' * width)}){on_conflict and ' ON CONFLICT '}{on_conflict}"

"""Which of a batch's names a table already has, without a search of its index for each.

The ids of one process ascend, so most of a batch lies past the last that is stored, and one search shows that for all.
Only the speed rests on that: the answer is right for any names, since the columns sort as Python's strings do.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby

from .. import clock
from ..record import encode
from .postgres_connection import PostgresConnection

# Fewer are searched for more quickly than another round trip is made.
_WORTH_A_RANGE = 64


def present(db: PostgresConnection, table: str, column: str, names: Sequence[str]) -> set[str]:
    if len(names) >= _WORTH_A_RANGE:
        names = _possible(db, table, column, dict.fromkeys(names))
    if not names:
        return set()
    sql = f"SELECT {column} FROM {table} WHERE {column} = ANY (ARRAY(SELECT j.value FROM json_each(?) AS j))"
    return {row[0] for row in db.execute(sql, (encode(names).decode(),))}


def _possible(db: PostgresConnection, table: str, column: str, names: Iterable[str]) -> list[str]:
    possible: list[str] = []
    ranges: dict[str, list[str]] = {}
    for _, alike in groupby(sorted(names), clock.series_of):
        if len(series := [*alike]) < _WORTH_A_RANGE:
            possible += series
        else:
            ranges[series[0]] = series
    if ranges:
        sql = f"""SELECT low, last FROM unnest(?::text[], ?::text[]) AS given (low, high), LATERAL (
            SELECT {column} AS last FROM {table} WHERE {column} BETWEEN low AND high ORDER BY 1 DESC LIMIT 1
        ) AS found"""
        for low, last in db.execute(sql, ([*ranges], [series[-1] for series in ranges.values()])):
            possible += ranges[low][: bisect_right(ranges[low], last)]
    return possible

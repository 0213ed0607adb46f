"""Print data for people or for programs. Recorded text never reaches a terminal as control codes."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
Row = Mapping[str, Any]

_BATCH = 1000  # rows that are aligned together, so that a long result takes little memory
_WIDEST_PADDING = 60
_MORE = "\ue000"  # stands for the rest of a long cell. `text` lets no private-use character through.


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def text(value: object) -> str:
    if value is None:
        return ""
    raw = value.hex() if isinstance(value, bytes) else str(value)
    if raw.isprintable():
        return raw
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in raw)


def echo(line: str = "", *, err: bool = False) -> None:
    try:
        click.echo(line, err=err)
    except UnicodeEncodeError:
        click.echo(line.encode("ascii", "backslashreplace").decode(), err=err)


def say(*lines: object, err: bool = False) -> None:
    """Print lines that may hold recorded text."""
    for line in lines:
        echo(text(line), err=err)


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


def as_json(value: object) -> None:
    click.echo(json.dumps(_jsonable(value), indent=2))


def json_line(value: object) -> None:
    click.echo(json.dumps(_jsonable(value)))


def json_rows(rows: Iterable[Row]) -> None:
    """A JSON list, a row to a line, without holding the rows in memory."""
    opening = "["
    for row in rows:
        click.echo(opening + json.dumps(_jsonable(row)), nl=False)
        opening = ",\n "
    click.echo("[]" if opening == "[" else "]")


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, _BATCH)), [])


def table(rows: Iterable[Row], empty: str = "(no rows)") -> None:
    number = 0
    for number, batch in enumerate(_batches(rows), 1):
        lines = _aligned(batch)
        echo(lines if number == 1 else lines.split("\n", 2)[2])
    if not number:
        echo(empty)


def _aligned(rows: list[Row]) -> str:
    """A long cell pushes the rest of its own line along, so that one large value does not pad every line."""
    from ..report.tables import aligned

    cells = [[text(cell) for cell in row] for row in [[*rows[0]], *([*row.values()] for row in rows)]]
    ends = (cell[_WIDEST_PADDING:] for row in cells for cell in row if len(cell) > _WIDEST_PADDING)
    head, *body = ([cell[:_WIDEST_PADDING] + _MORE * (len(cell) > _WIDEST_PADDING) for cell in row] for row in cells)
    return re.sub(_MORE, lambda _: next(ends), aligned(head, body))


def csv(head: list[str], rows: Iterable[Row]) -> None:
    from ..report.tables import csv_lines

    click.echo(csv_lines([head] if head else []), nl=False)
    for batch in _batches(rows):
        cells = ([cell.hex() if isinstance(cell, bytes) else cell for cell in row.values()] for row in batch)
        click.echo(csv_lines(cells, from_sql=True), nl=False)


def rows(found: Iterable[Row], wants_json: bool, empty: str = "(no rows)") -> None:
    if wants_json:
        json_rows(found)
    else:
        table(found, empty)


def fields(row: Row, indent: str = "") -> None:
    shown = {name: value for name, value in row.items() if value not in (None, "", [], {})}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
        echo(f"{indent}{text(name):<{width}}  {text(value)}")

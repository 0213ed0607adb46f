"""Print data for people or for programs. Recorded text never reaches a terminal as control codes."""

import json
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
Row = Mapping[str, Any]

_ROWS_MEASURED = 1000
_WIDEST_PADDING = 60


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


def json_rows(rows: Iterable[Row]) -> None:
    """A JSON list, a row to a line, without holding the rows in memory."""
    opening = "["
    for row in rows:
        click.echo(opening + json.dumps(_jsonable(row)), nl=False)
        opening = ",\n "
    click.echo("[]" if opening == "[" else "]")


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in cell)


def table(rows: Iterable[Row], empty: str = "(no rows)") -> None:
    remaining = iter(rows)
    first = list(islice(remaining, _ROWS_MEASURED))
    if not first:
        echo(empty)
        return
    header = [text(name) for name in first[0]]
    lines = [[text(cell) for cell in row.values()] for row in first]
    widths = [min(max(map(_width, column)), _WIDEST_PADDING) for column in zip(header, *lines, strict=True)]
    rest = ([text(cell) for cell in row.values()] for row in remaining)
    for cells in chain([header, ["-" * width for width in widths]], lines, rest):
        echo("  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)).rstrip())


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

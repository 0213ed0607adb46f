"""The columns of an answer: named as SQLite names them, and with what `json_extract` found in its own type. No I/O."""

from collections.abc import Iterator, Sequence

from .idioms import CLAUSES
from .tokens import NOTHING, Token, split

_NO_CLAUSE = "distinct", "as", "within", "."  # after these
_COMPOUNDS = "union", "intersect", "except"


def _terms(tokens: list[Token], opening: str) -> Iterator[list[Token]]:
    """Of the first clause that begins with this word."""
    keys = [token.key for token in tokens]
    if opening in keys:
        start = keys.index(opening) + 1
        start += keys[start : start + 1] in (["by"], ["distinct"], ["all"])
        ends = (at for at in range(start, len(keys)) if keys[at] in CLAUSES and keys[at - 1] not in _NO_CLAUSE)
        yield from filter(None, split(tokens[start : next(ends, None)]))


def headings(sql: str, tokens: list[Token]) -> list[tuple[str, str]]:
    """For each column: its last word as it was written, and all its text."""
    return [
        (sql[term[-1].start : term[-1].end] if term[-1].name else "", sql[term[0].start : term[-1].end])
        for term in _terms(tokens, "select")
    ]


def named(columns: Sequence[str], written: list[tuple[str, str]]) -> list[str]:
    """`columns` are the server's names, such as "count" and "?column?". A name that recurs gets a number."""
    if stars := [place for place, (_, whole) in enumerate(written) if whole.endswith("*")]:
        before, after = written[: stars[0]], written[stars[-1] + 1 :]
        written = [*before, *[("", "")] * (len(columns) - len(before) - len(after)), *after]
    if len(written) == len(columns):
        columns = [_name(column, *heading) for column, heading in zip(columns, written, strict=True)]
    names: dict[str, None] = {}
    for column in columns:
        name, number = column, 1
        while name in names or (number > 1 and name in columns):
            number += 1
            name = f"{column}_{number}"
        names[name] = None
    return [*names]


def _name(column: str, last: str, whole: str) -> str:
    if not whole or last[:1] in ('"', "`"):
        return column
    if last.lower() != column.lower():
        return whole
    return column if whole.removesuffix(last).strip()[-1:] in ("", ".") else last


def keep_types(tokens: list[Token]) -> None:
    """Where `json_extract` is a whole column of the answer or a whole term to sort by, it need not become text."""
    if any(token.key in _COMPOUNDS for token in tokens):
        return
    for opening in "select", "group", "order":
        for term in _terms(tokens, opening):
            _keep_type(term)


def _keep_type(term: list[Token]) -> None:
    call, group, after, *rest = [*term, NOTHING, NOTHING]
    is_alias = bool(after.name) and rest[0] is NOTHING and after.key not in ("isnull", "notnull")
    if group.kind != "group" or not (after is NOTHING or is_alias or after.key in ("as", "asc", "desc", "nulls")):
        return
    if call.key == "json_untyped":
        call.text = ""
    elif call.key in ("min", "max") and [token.key for token in group.inside] == ["json_untyped", ""]:
        call.text, group.inside[0].text = f"json_{call.text}", ""

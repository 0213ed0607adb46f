"""Respell SQLite's idioms for PostgreSQL. No I/O.

Nearly all of them would be errors there, so a statement in PostgreSQL's own dialect keeps its meaning.
What is written here goes through the guard like the rest.
"""

from collections.abc import Iterator

from .tokens import NOTHING, Token, parsed, split

CLAUSES = frozenset(
    {"from", "where", "group", "having", "window", "order", "limit", "offset", "fetch", "union", "intersect", "except"}
)
_JOINS = frozenset({"join", "cross", "left", "right", "full", "inner", "natural"})
_BEFORE_CONDITION = {"where", "having", "on", "when", "and", "or", "not"}
_AFTER_CONDITION = {"and", "or", "then", ",", *CLAUSES, *_JOINS}
_AFTER_IS = {"null", "true", "false", "unknown", "distinct", "not", "json", "normalized", "document"}
_FLAGS = "blind", "shadow", "rejected"
_JSON_COLUMNS = "args", "result", "body", "detail", "states"
_CALLS = {
    ("ifnull", 2): "coalesce(?, ?)",
    ("iif", 3): "(CASE WHEN ? THEN ? ELSE ? END)",
    ("instr", 2): "strpos(?, ?)",
    ("round", 2): "float8(round((?)::numeric, ?))",
    ("group_concat", 1): "string_agg(? (?)::text, ',')",
    ("group_concat", 2): "string_agg(? (?)::text, ?)",
    ("json_group_array", 1): "text(array_to_json(coalesce(array_agg(?), '{}')))",
    ("json_extract", 2): "json_untyped(json_item(?, ?))",  # `statement.py` may take the outer call off
}


def respelled(tokens: list[Token]) -> list[Token]:
    for rule in _arrows, _words, _aliases, _conditions:
        tokens = list(rule(tokens))
    for token in tokens:
        if token.kind == "group":
            token.inside = respelled(token.inside)
    return list(_calls(tokens))


def with_lookups(tokens: list[Token]) -> list[Token]:
    """Have `x IN (SELECT ...)` work out its list first and then look each up, as SQLite does. A join might scan."""
    done: list[Token] = []
    for token in tokens:
        token.inside = with_lookups(token.inside)
        column, word = _at(done, len(done) - 2), _at(done, len(done) - 1)
        if word.key == "in" and column.name and column.key != "not" and _at(token.inside, 0).key == "select":
            done[-1:] = _filled("= ANY (ARRAY ?)", [token])
        else:
            done.append(token)
    return done


def _at(tokens: list[Token], place: int) -> Token:
    return tokens[place] if 0 <= place < len(tokens) else NOTHING


def _filled(template: str, *parts: list[Token]) -> list[Token]:
    remaining = iter(parts)

    def fill(tokens: list[Token]) -> Iterator[Token]:
        for token in tokens:
            if token.text == "?":
                yield from next(remaining)
            else:
                yield Token(token.kind, token.text, inside=list(fill(token.inside)))

    return list(fill(parsed(template)))


def _arrows(tokens: list[Token]) -> list[Token]:
    """`args ->> 'amount'`, on a column of the ledger."""
    done: list[Token] = []
    for token in tokens:
        if token.text.startswith("'") and _at(done, len(done) - 1).key == "->>":
            start = len(done) - (4 if _at(done, len(done) - 3).key == "." else 2)
            if _at(done, len(done) - 2).name in _JSON_COLUMNS and start >= 0:
                path = token if token.text.startswith("'$") else Token("string", f"""'$."{token.text[1:-1]}"'""")
                done[start:] = _filled("json_extract(?, ?)", done[start:-1], [path])
                continue
        done.append(token)
    return done


def _words(tokens: list[Token]) -> Iterator[Token]:
    skip = 0
    for place, token in enumerate(tokens):
        before, after = _at(tokens, place - 1), _at(tokens, place + 1)
        if skip:
            skip -= 1
        elif (token.key == "indexed" and after.key == "by") or (
            token.key == "limit" and (after.key, _at(tokens, place + 2).kind) == ("-", "number")
        ):
            skip = 2
        elif token.key == "==":
            yield Token("sign", "=")
        elif token.key == "real" and before.key == "as" and after is NOTHING:  # which would have six digits
            yield Token("word", "float8")
        elif token.key == "is" and after.key not in _AFTER_IS:
            yield from parsed("IS NOT DISTINCT FROM")
        elif token.key == "not" and before.key == "is" and after.key not in _AFTER_IS:
            yield from parsed("DISTINCT FROM")
        elif token.key == "+" and before.key in _BEFORE_CONDITION and after.name:
            pass  # a hint to SQLite's planner
        elif not (token.key == "cross" and _has_condition(tokens, place + 2)):  # and another
            yield token


def _has_condition(tokens: list[Token], start: int) -> bool:
    keys = (tokens[place].key for place in range(start, len(tokens)))
    return next((key for key in keys if key in ("on", "using", ",") or key in CLAUSES | _JOINS), "") in ("on", "using")


def _aliases(tokens: list[Token]) -> Iterator[Token]:
    """Before version 16, a subquery in FROM needs a name."""
    for place, token in enumerate(tokens):
        yield token
        if _at(token.inside, 0).key in ("select", "with", "values") and _at(tokens, place - 1).key in ("from", "join"):
            after = _at(tokens, place + 1)
            is_table = _at(tokens, place - 2).key != "distinct" and any(each.key == "select" for each in tokens)
            if is_table and (after is NOTHING or after.key in {"on", "using", ","} | CLAUSES | _JOINS):
                yield from parsed(f"AS subquery_{place}")


def _as_truth(term: list[Token]) -> list[Token] | None:
    """A number that stands alone as a condition."""
    if len(term) == 2 and term[0].key == "json_extract" and term[1].kind == "group":
        return _filled("(json_number(?, 0) <> 0)", term)
    if len(term) == 2 and term[0].key == "instr" and term[1].kind == "group":
        return _filled("(? > 0)", term)
    is_column = len(term) == 1 or (len(term) == 3 and term[1].key == ".")
    return _filled("(? ::int <> 0)", term) if is_column and term[-1].name in _FLAGS else None


def _conditions(tokens: list[Token]) -> Iterator[Token]:
    place = 0
    while place < len(tokens):
        taken, put = 1, tokens[place : place + 1]
        is_first = place == 0 and any(token.key in ("and", "or") for token in tokens[1:4])
        if is_first or _at(tokens, place - 1).key in _BEFORE_CONDITION:
            for size in 1, 2, 3:
                ends = (after := _at(tokens, place + size)) is NOTHING or after.key in _AFTER_CONDITION
                if ends and (truth := _as_truth(tokens[place : place + size])):
                    taken, put = size, truth
                    break
        yield from put
        place += taken


def _calls(tokens: list[Token]) -> Iterator[Token]:
    skip = False
    for place, token in enumerate(tokens):
        after = _at(tokens, place + 1)
        arguments = split(after.inside) if after.kind == "group" and _at(tokens, place - 1).key != "." else []
        if skip:
            skip = False
        elif template := _CALLS.get((token.key, len(arguments))):
            if token.key == "iif":
                arguments[0] = _as_truth(arguments[0]) or arguments[0]
            elif token.key == "group_concat":
                cut = _at(arguments[0], 0).key in ("distinct", "all")
                arguments[:1] = arguments[0][:cut], arguments[0][cut:]
            yield from _filled(template, *arguments)
            skip = True
        elif token.key == "json_each" and arguments and all(each.key != "::" for each in after.inside):
            yield Token("word", "json_members")
        else:
            yield token

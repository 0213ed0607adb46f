r"""SQLite's functions that the views and the manual's queries use, for PostgreSQL and any client of it.

SQLite types each value, and PostgreSQL each expression. So `json_extract` gives a `json_term`: text, with operators
and aggregates that read it as a number where one is wanted. `json_item` is the same value with its own type.
Each body is bound when it is defined, so none depends on the caller's search path.
"""

import itertools

_PURE = "IMMUTABLE PARALLEL SAFE"
_COMPARISONS = {"=": "eq", "<>": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_PATH_STEP = r'\."([^"]*)"|\.([^.["][^.[]*)|\[(?:#(?=-))?(-?\d+)\]'

_ROUTINES: dict[str, str] = {}
_OPERATORS: list[str] = []


def _function(signature: str, returns: str, body: str, traits: str = _PURE) -> None:
    _ROUTINES[signature] = f"CREATE FUNCTION {signature} RETURNS {returns} LANGUAGE sql {traits} RETURN {body}"


def _operator(sign: str, left: str, right: str, name: str) -> None:
    _OPERATORS.append(f"CREATE OPERATOR {sign} (LEFTARG = {left}, RIGHTARG = {right}, FUNCTION = {name})")


def _aggregate(name: str, of: str, state: str, step: str, body: str, more: str = "") -> None:
    _function(f"{step}({state}, {of})", state, body)
    _ROUTINES[f"{name}({of})"] = f"CREATE AGGREGATE {name}({of}) (SFUNC = {step}, STYPE = {state}{more})"


def _define_json() -> None:
    _ROUTINES["json_steps(text)"] = rf"""CREATE FUNCTION json_steps(text) RETURNS text[]
    LANGUAGE plpgsql STRICT {_PURE} AS $body$ BEGIN
        IF $1 !~ '^\$({_PATH_STEP})*$' THEN
            RAISE invalid_parameter_value USING MESSAGE = format('bad JSON path %L: write one such as $.a.b[0]', $1);
        END IF;
        RETURN ARRAY(SELECT coalesce(m[1], m[2], m[3]) FROM regexp_matches($1, '{_PATH_STEP}', 'g') AS m);
    END $body$"""
    _ROUTINES["json_valid(text)"] = """CREATE FUNCTION json_valid(text) RETURNS boolean
    LANGUAGE plpgsql STRICT IMMUTABLE AS $body$ BEGIN
        RETURN $1::json IS NOT NULL;
    EXCEPTION WHEN invalid_text_representation THEN
        RETURN false;
    END $body$"""
    # PostgreSQL cannot read \u0000. An escaped backslash is put aside first, as a byte that no JSON text has.
    readable = r"replace(replace(replace($1, '\\', chr(1)), '\u0000', '\u2400'), chr(1), '\\')::json"
    _function("json_readable(text)", "json", readable)
    # As in SQLite, true is 1, and an object or an array is its text.
    typed = """CASE json_typeof($1) WHEN 'null' THEN NULL WHEN 'boolean' THEN to_jsonb(($1::text = 'true')::int)
        WHEN 'object' THEN to_jsonb($1::text) WHEN 'array' THEN to_jsonb($1::text) ELSE $1::jsonb END"""
    _function("json_typed(json)", "jsonb", typed)
    _function("json_item(text, text)", "jsonb", "json_typed(json_readable($1) #> json_steps($2))")
    _function("json_untyped(jsonb)", "json_term", "$1 #>> '{}'")
    _function("json_extract(text, text)", "json_term", "json_untyped(json_item($1, $2))")
    _operator("->>", "text", "text", "json_extract")
    # With named results, a nameless argument is printed as "", and so a dump of the function would not load.
    _ROUTINES["json_members(text)"] = f"""CREATE FUNCTION json_members(document text)
    RETURNS TABLE (key text, value json_term) LANGUAGE sql {_PURE} ROWS 10 BEGIN ATOMIC
        SELECT (n - 1)::text, json_untyped(json_typed(member))
        FROM json_array_elements(CASE WHEN $1 ~ '^\\s*\\[' THEN json_readable($1) END) WITH ORDINALITY AS j (member, n)
        UNION ALL SELECT name, json_untyped(json_typed(member))
        FROM json_each(CASE WHEN $1 ~ '^\\s*\\{{' THEN json_readable($1) END) AS j (name, member);
    END"""


def _define_numbers() -> None:
    """As in SQLite, other text is greater than any number, and counts as zero in a sum."""
    numeric = r"$1 ~ '^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?$'"
    body = f"CASE WHEN {numeric} THEN $1::numeric WHEN $1 IS NOT NULL THEN $2 END"
    _function("json_number(text, numeric)", "numeric", body)
    # An integer with no operator of its own is taken for a float, which would round a long id and turn 2 into 2.0.
    pairs = [
        *itertools.product(_COMPARISONS.items(), ("numeric", "float8", "int8")),
        *itertools.product(_ARITHMETIC.items(), ("numeric", "float8", "int4")),
    ]
    for (sign, word), kind in pairs:
        name, result = f"json_{word}", "float8" if kind == "float8" else "numeric"
        returns, otherwise = ("boolean", "'NaN'") if sign in _COMPARISONS else (result, "0")
        _function(f"{name}(json_term, {kind})", returns, f"json_number($1, {otherwise}) {sign} $2")
        _function(f"{name}({kind}, json_term)", returns, f"$1 {sign} json_number($2, {otherwise})")
        _operator(sign, "json_term", kind, name)
        _operator(sign, kind, "json_term", name)
    for sign in "<", "<=", ">", ">=":
        name, (left, right) = f"json_{_COMPARISONS[sign]}", (f"json_number(${n}, 'NaN')" for n in (1, 2))
        body = f"""CASE WHEN {left} = 'NaN' AND {right} = 'NaN' THEN $1::text COLLATE "C" {sign} $2::text
            ELSE {left} {sign} {right} END"""
        _function(f"{name}(json_term, json_term)", "boolean", body)
        _operator(sign, "json_term", "json_term", name)
    for sign, word in _ARITHMETIC.items():
        _function(f"json_{word}(json_term, json_term)", "numeric", f"json_number($1, 0) {sign} json_number($2, 0)")
        _operator(sign, "json_term", "json_term", f"json_{word}")


def _define_aggregates() -> None:
    _aggregate("sum", "boolean", "bigint", "flag_sum", "coalesce($1 + $2::int, $1, $2::int)")
    _aggregate("sum", "json_term", "numeric", "json_sum", "coalesce(coalesce($1, 0) + json_number($2, 0), $1)")
    _function("json_mean(numeric[])", "float8", "$1[1] / nullif($1[2], 0)")
    tally = "CASE WHEN $2 IS NULL THEN $1 ELSE ARRAY[$1[1] + {}, $1[2] + 1] END"
    for of, value in ("json_term", "json_number($2, 0)"), ("boolean", "$2::int"):
        more = ", FINALFUNC = json_mean, INITCOND = '{0, 0}'"
        _aggregate("avg", of, "numeric[]", "json_tally", tally.format(value), more)
    for name, word in ("min", "lt"), ("max", "gt"):
        for aggregate, of, text in (name, "json_term", ""), (f"json_{name}", "jsonb", "json_untyped"):
            body = f"CASE WHEN $1 IS NULL OR json_{word}({text}($2), {text}($1)) THEN $2 ELSE $1 END"
            _aggregate(aggregate, of, of, f"json_keep_{name}", body)


_define_json()
_define_numbers()
_define_aggregates()
_function("julianday(text)", "float8", "extract(epoch FROM $1::timestamptz) / 86400 + 2440587.5", "STABLE")
# For a reader that may not read the table.
_function("ledger_version()", "integer", "(SELECT version FROM ledger_state)", "STABLE SECURITY DEFINER")

FUNCTIONS = {
    "json_extract": ";\n".join(['CREATE DOMAIN json_term AS text COLLATE "C"', *_ROUTINES.values(), *_OPERATORS])
}
# The views go with them.
DROP_FUNCTIONS = f"DROP ROUTINE IF EXISTS {', '.join(_ROUTINES)} CASCADE; DROP DOMAIN IF EXISTS json_term CASCADE"

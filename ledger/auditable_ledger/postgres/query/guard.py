"""What a statement may use: the ledger's tables, and functions that only compute. All else is refused.

A read-only transaction is not enough: it still lets a function read files, take locks, end sessions or run SQL
of its own. So a function must be on a list. Which names are functions, and which tables a statement
really opens, the server is asked. Whoever may define functions or operators in the ledger's schema is trusted.
"""

import re

from ...errors import TABLES, QueryError
from ...schema import tables
from .. import ddl
from .tokens import Token, in_context

READABLE = sorted({*tables.EVIDENCE, *tables.TABLES, *tables.VIEWS, *ddl.FLEET} - {"ledger_secret"})

_FUNCTIONS = frozenset(
    re.findall(
        r"\w+",
        """count sum avg min max every bool_and bool_or bit_and bit_or array_agg string_agg corr covar_pop covar_samp
        stddev stddev_pop stddev_samp variance var_pop var_samp mode percentile_cont percentile_disc any_value
        regr_slope regr_intercept regr_r2 row_number rank dense_rank percent_rank cume_dist ntile lag lead
        first_value last_value nth_value
        abs cbrt ceil ceiling div exp floor gcd lcm ln log log10 mod pi pow power random round sign sqrt trunc
        width_bucket sin cos tan asin acos atan atan2 degrees radians num_nulls num_nonnulls
        ascii bit_length btrim char_length character_length chr concat concat_ws format initcap left length like lower
        lpad ltrim md5 normalize octet_length overlay position quote_literal repeat replace reverse right rpad rtrim
        split_part starts_with strpos substr substring to_hex translate upper regexp_count regexp_instr regexp_like
        regexp_match regexp_matches regexp_replace regexp_split_to_array regexp_split_to_table regexp_substr
        string_to_array string_to_table convert_from convert_to decode encode get_byte sha224 sha256 sha384 sha512
        age clock_timestamp date date_bin date_part date_trunc extract isfinite julianday justify_interval make_date
        make_interval make_timestamp make_timestamptz now overlaps timezone to_char to_date to_number to_timestamp
        bool char float4 float8 int2 int4 int8 interval name numeric text time timestamp timestamptz varchar
        array_append array_cat array_length array_position array_remove array_to_string cardinality
        generate_series unnest array_to_json row_to_json to_json to_jsonb
        json_extract json_item json_untyped json_members json_number json_min json_max json_readable json_valid""",
    )
) | {
    f"{family}_{name}"
    for family in ("json", "jsonb")
    for name in re.findall(
        r"\w+",
        """agg array_elements array_elements_text array_length build_array build_object each each_text exists
        extract_path extract_path_text object object_agg object_keys path_exists path_match path_query
        path_query_array path_query_first pretty strip_nulls to_record to_recordset typeof""",
    )
}

# Likely names of columns. Were `x.f` a call, the function of that name would only compute, or takes no argument.
_COLUMNS = frozenset(
    {"area", "center", "family", "height", "host", "line", "money", "network", "path", "version", "width"}
)

# Keywords that may come before a parenthesis. Another can be a call in disguise: TREAT(x AS f) is f(x).
_SYNTAX = frozenset(
    re.findall(
        r"\w+",
        """select distinct all from join lateral on using where group by having grouping limit offset union intersect
        except values as materialized over filter and or not in exists any some between symmetric ilike to case when
        then else cast coalesce nullif greatest least array row trim both leading trailing for placing
        decimal float character""",
    )
)

# Which of the names in $1 are functions, or of those in $2 are keywords that may have a syntax of their own.
CALLED = """SELECT min(name) FROM (
    SELECT proname::text FROM pg_proc WHERE proname = ANY ($1::text[]::name[])
    UNION ALL SELECT word FROM pg_get_keywords() WHERE word = ANY ($2::text[]) AND catcode <> 'U'
) AS found (name)"""
# A statement has locked every table and view that it opens by the time that it is planned, however it named them.
# The lowest numbers are those of the catalogue, which this reads itself, and which `screened` refuses by name.
OPENED = """SELECT min(relname::text) FROM pg_lock_status() JOIN pg_class ON oid = relation
WHERE pid = pg_backend_pid() AND oid >= 10000 AND relkind NOT IN ('i', 'I', 't')
    AND NOT (relnamespace = $1::text::oid AND relname = ANY ($2::text[]::name[]))"""


def screened(tokens: list[Token]) -> tuple[list[str], list[str]]:
    """The values for CALLED. PostgreSQL also takes `x.f` for `f(x)`."""
    unknown, words = set(), set()
    for before, token, after in in_context(tokens):
        if not (name := token.name):
            continue
        is_call = after.kind == "group"
        if is_call and before.key == ".":
            raise QueryError(f"{name}() is named with a schema, which a query may not do. Leave the schema out.")
        if name.startswith("pg_") or name == "ledger_secret":
            raise not_callable(name) if is_call else not_readable(name)
        if (is_call or (before.key == "." and name not in _COLUMNS)) and name not in _FUNCTIONS:
            unknown.add(name)
            if is_call and name not in _SYNTAX:
                words.add(name)
    return sorted(unknown), sorted(words)


def not_callable(name: str) -> QueryError:
    return QueryError(f"the ledger is read-only, and {name}() is not among the functions that a query may call.")


def not_readable(name: str) -> QueryError:
    return QueryError(f"a query may not read {name}. {TABLES}")

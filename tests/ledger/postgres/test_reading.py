"""A statement written for the SQLite ledger gives the same answer on PostgreSQL."""

import contextlib
import datetime

import pytest

import auditable_sdk as audit
import support
from auditable_ledger import reader
from auditable_ledger.errors import QueryError
from auditable_ledger.postgres.query import statement
from auditable_sdk.testing import throwaway_ledger
from support import postgres

CALLS = [
    {"team": "ops", "amount": 900, "urgent": True, "code": "007", "tags": ["a", "b"], "to": {"z": 1, "a b": [2, 3]}},
    {"team": "ops", "amount": 1000, "urgent": False, "code": "12", "note": "a\0b"},
    {"team": "dev", "amount": 99.5, "id": 2**62 + 1, "note": "C:\\u0000 100% 'sure'?"},
    {"team": "qa", "amount": -20, "id": 2**62, "note": None},
]
AMOUNT, TEAM = "json_extract(args, '$.amount')", "json_extract(args, '$.team')"


def filled(folder, store):
    with throwaway_ledger(folder, store=store):

        @audit.gate(name="pay", reads={"b": "budget/ops"}, policy=support.allow, cost="amount", key="pay/{amount}")
        def pay(team, amount, urgent=None, code=None, tags=None, to=None, note=None, id=None):
            return {"paid": amount}

        audit.source("budget/{team}")(lambda team: 5000)
        with audit.run("march", agent="payables"):
            for call in CALLS:
                pay(**call)
        with audit.run("long" * 300):
            support.echo("x")
        audit.flush()
        return support.client().directory


@pytest.fixture(scope="module")
def both(postgres_server, tmp_path_factory):
    with postgres_server.schema() as url:
        yield [filled(tmp_path_factory.mktemp("host"), store) for store in ("sqlite", url)]


@pytest.fixture
def ask(both):
    return lambda sql, params=(): list(reader.rows(both[1], sql, params))


SAME = [
    f"select {AMOUNT} as amount, {TEAM} team from actions order by amount",
    f"select {AMOUNT} from actions where {AMOUNT} > 100 order by {AMOUNT} desc",
    f"select key from actions where 100 >= {AMOUNT} and {TEAM} <> 'qa' and {AMOUNT} between 99.25 and 1e3",
    f"select key from actions where {TEAM} in ('qa', 'dev') or {AMOUNT} in (900, 5) order by seq",
    f"select count(*) from actions where {AMOUNT} = cost and {AMOUNT} <= json_extract(result, '$.paid')",
    f"select {TEAM}, sum({AMOUNT}), avg({AMOUNT}), min({AMOUNT}), max({AMOUNT}) from actions group by 1 order by 1",
    f"select {TEAM} as t, count(*) from actions group by {TEAM} having {TEAM} = 'ops' and max({AMOUNT}) > 950",
    f"select distinct {TEAM} from actions order by {TEAM}",
    f"select {AMOUNT} * 2 + 1 as n, {TEAM} || '!' as t, coalesce(json_extract(args, '$.no'), 'none') c from actions",
    f"select cast({AMOUNT} as real) / 7 as a, round(cost / 7, 2) as b from actions order by seq",
    "select json_extract(args, '$.code') c, json_extract(args, '$.urgent') u from actions order by seq",
    """select json_extract(args, '$.to') a, json_extract(args, '$.to."a b"[1]') b, json_extract(args, '$.tags[#-1]') c,
        json_extract(args, '$.tags') d, json_extract(args, '$.no.such') e from actions order by seq""",
    "select json_extract(args, '$.note') as note from actions where cost < 1000 order by seq",
    f"select json_extract(args, '$.id') as id from actions where json_extract(args, '$.id') = {2**62 + 1}",
    "select args ->> '$.amount' as a, actions.args ->> 'team' as t from actions where args ->> 'amount' > 100",
    "select key from actions where json_extract(args, '$.urgent')",
    "select key from actions where instr(key, '/9') and not instr(key, '.')",
    "select count(*) n from actions as a where blind and not a.shadow and (blind or shadow)",
    "select sum(status = 'committed'), avg(cost > 100), sum(blind), avg(blind), max(cost) > 1 from actions",
    "select iif(blind, 'y', 'n') a, ifnull(error, '-') b, instr(key, '/') c, error is null d from actions",
    "select count(*) from actions where error is not 'x' and gate is gate and gate == gate limit -1",
    "select count(*) as N from (select 1 from runs cross join actions using (run_id) where +gate = 'pay')",
    "select group_concat(value) a, json_group_array(value) b from actions, json_each(json_extract(args, '$.tags'))",
    "select date(started_at) = date(substr(started_at, 1, 10)) as a, date('2026-03-03T23:59:59.5Z') as d, "
    "julianday('2000-01-02T00:00:00.000000Z') as b from runs",
    "select x'00ff' as data, 1 as a, 2 as a, 1 + 1, 7 / 2, 'it''s 100%' like '%\"%', null",
    "with recursive n (i) as (values (1) union all select i + 1 from n where i < 2000) select i from n",
    "select json_valid(args) a, json_valid('{') b from actions where json_valid(result)",
    "select name, error, basis from steps where run_id = 'march' order by started_at; -- done",
    "select group_concat(blind + 1) a, group_concat(-blind, ';') b, group_concat(distinct gate || '!') c from actions",
    "select 1 as First, r.*, 1 + 1, count(*) over () from (select 1 as a, 2 as b) as r",
    "select t.version, t.path, t.host from (select 1 as version, 2 as path, 3 as host) as t",
]
WITH_VALUES = [
    ("select ? as a, ? as b, ? as c, ? as d, ? as e, ? as f", ["x", 2, 0.1, None, b"\0\xff", True]),
    ("select ?2 * ?2 as a, ?1 as b, ? as c", ["x", 300, 2**62]),
    ("select :a as a, '?:b' as \"c:d?\", @e as e, $a as f /* ? :g */ -- ? :h", {"a": "%s", "e": 1, "unused": 2}),
    ("select :a as a, :b as b, :a as c", [1, 2]),
    ("select key from actions where ?1 is null or gate = ?1 order by seq limit ?2", [None, -1]),
    ("select key from actions where ?1 is null or gate = ?1 order by seq limit ?2", ["pay", 1]),
    (f"select key from actions where {AMOUNT} > ? and {AMOUNT} < ? and {TEAM} = ?", [100, 999.5, "ops"]),
    (
        "select json_extract(args, :p) as v, count(*) n from actions group by json_extract(args, :p) order by 1",
        {"p": "$.team"},
    ),
    ("select key from actions where cost > :least and key like 'pay/1%'", {"least": "950"}),
    ("select count(*) as n from steps where run_id = ?", ["long" * 300]),
    (
        "select run_id == ?1 a, run_id != ?1 b, ?1 = r.run_id c, run_id is not ?1 d, run_id in ('x', ?1) e, "
        "run_id not in (?1) f, length(?1) g, run_id between ?1 and ?1 h from runs as r order by seq",
        ["long" * 300],
    ),
    ("select ? as a, ? as b", [datetime.date(2026, 3, 3), datetime.datetime(2026, 3, 3, tzinfo=datetime.UTC)]),
    ("select 1 as n", None),
    ("select count(*) as n from steps where name = ?", ["a\0b"]),
]


@pytest.mark.parametrize(("sql", "params"), [*((sql, ()) for sql in SAME), *WITH_VALUES])
def test_answer_is_sqlites_in_names_values_and_types(both, sql, params):
    expected, found = (list(reader.rows(directory, sql, params)) for directory in both)

    assert expected and repr(found) == repr(expected)


def test_postgres_dialect_keeps_its_meaning(ask):
    sql = r"""select :n::text || $$ ? $$ || E'\' ?' as a, (array[1, 2, 3])[2:3] b,
        extract(year from date '2026-03-03') c,
        '{"k": 1}'::jsonb ->> 'k' d, 1 is not distinct from (select 1) e, count(*) filter (where blind = 1) f,
        percentile_cont(0.5) within group (order by cost) g from actions cross join json_each('{"a": 1}'::json)"""

    assert ask(sql, {"n": 5}) == [{"a": "5 ? ' ?", "b": "{2,3}", "c": 2026, "d": "1", "e": 1, "f": 4, "g": 499.75}]


def test_zero_byte_in_json_is_shown_and_spoils_no_other_field(ask):
    assert ask(f"select json_extract(args, '$.note') as note from actions where {AMOUNT} = 1000") == [{"note": "a␀b"}]


def test_json_extract_works_from_any_client(both):
    sql = f"""select sum({AMOUNT})::float8, max({AMOUNT}), min(args ->> '$.team'), sum(cost > 950) from actions
        where {AMOUNT} > 100 and {TEAM} = 'ops'"""

    assert postgres.execute(both[1].store.url, sql) == [(1900, "1000", "ops", 1)]


@pytest.mark.parametrize(
    ("sql", "params", "said"),
    [
        ("select * from nothing", (), "no such table.*There are runs"),
        ("select nothing from runs", (), "nothing"),
        ("select from where", (), "syntax error"),
        ("select 'open", (), "never closed"),
        ("select (1", (), "never closed"),
        ("select 1)", (), "closes nothing"),
        ("", (), "one SELECT"),
        ("select 1\0", (), "not text"),
        ("select " + "(" * 5000, (), "deep"),
        ("select " + "json_group_array(" * 51 + "1" + ")" * 51, (), "over 50 deep"),
        ("select " + "json_group_array(" * 50 + "1" + ")" * 50, (), "cannot be nested"),
        ("select ?, ?", [1], "2 parameters, and 1"),
        ("select :a", {"b": 1}, "no value.*:a"),
        ("select ?", {"b": 1}, "no name"),
        ("select ?", {1}, "a list or a dict"),
        ("select 0x10", (), "unrecognized token"),
        ("select 1_000", (), "unrecognized token"),
        ("select ?", [2**64], "too large"),
        ("select ?", [object()], "Give text or a number"),
        ("select ?", ["\ud800"], "surrogate"),
        ("select json_extract(args, 'amount') from actions", (), "bad JSON path"),
        ("select strftime('%Y', started_at) from runs", (), "PostgreSQL's dialect"),
        ("select 1 / (100 - n) from generate_series(1, 100) as n", (), "division by zero"),
    ],
    ids=lambda value: ascii(value)[:30] if isinstance(value, str) else "",
)
def test_mistake_is_a_query_error_that_names_it(ask, sql, params, said, caplog):
    with pytest.raises(QueryError, match=said):
        ask(sql, params)
    assert ask("select 1 as n") == [{"n": 1}] and not caplog.records


def test_rows_come_as_they_are_asked_for_and_statements_interleave(both):
    endless = "with recursive n (i) as (values (1) union all select i + 1 from n) select i from n"
    with reader.reading(both[1]) as query, contextlib.closing(query(endless, ())) as rows:
        for expected, row in zip(range(1, 3000), rows, strict=False):
            assert row == {"i": expected}
            if expected % 500 == 0:
                assert list(query("select ? as n", [expected])) == [{"n": expected}]


def test_too_many_parameters_is_a_mistake_and_no_outage(ask, monkeypatch):
    monkeypatch.setattr(statement, "MOST_PARAMETERS", 2)
    with pytest.raises(QueryError, match=r"over 2 parameters.*json_each"):
        ask("select ? as one, ? as too, ? as many", [1, 2, 3])

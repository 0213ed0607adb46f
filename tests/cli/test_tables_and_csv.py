"""What `auditable sql` prints as a table, as CSV and as JSON Lines."""

import csv
import io
import json

import pytest

import auditable_sdk as audit
from support.commands import run

COUNTING = "with recursive c(n) as (select 1 union all select n + 1 from c where n < 2500) select n from c order by n"


@pytest.fixture(autouse=True)
def recorded(ledger):
    with audit.run("march"):
        pass


def sheet(query, *options):
    return list(csv.reader(io.StringIO(run("sql", query, "--csv", *options))))


def test_a_table_keeps_text_that_looks_like_a_number():
    query = "select '007' as a, '1e5' as b, '2083.20' as c, 0.1234567891 as d, 'True' as e, null as f"
    assert run("sql", query).splitlines()[2].split() == ["007", "1e5", "2083.20", "0.1234567891", "True"]


def test_wide_characters_line_up():
    lines = run("sql", "select '预算' as a, 1 as b union all select 'abcd', 2 order by 2").splitlines()
    assert lines[2].replace("预算", "abcd").index("1") == lines[3].index("2")


def test_one_long_cell_is_whole_and_pads_no_other_line():
    long = "a\\1" * 2000 + "\ue000"
    query = "select cast(:long as text) as a, 1 as b union all select 'short', 2 order by 2"
    *others, whole, short = run("sql", query, "-p", "long", long).splitlines()
    assert whole.split() == [long[:-1] + "\\ue000", "1"]
    assert max(map(len, [*others, short])) < 80


def test_a_long_result_has_one_header_and_every_row():
    numbers = [str(n) for n in range(1, 2501)]
    assert run("sql", COUNTING).splitlines()[2:] == numbers
    assert sheet(COUNTING) == [["n"], *([n] for n in numbers)]


@pytest.mark.parametrize("text", ["=1+1", "-1+2", "@SUM(A1)", "\t=1", "007", "1e5", "3/4", "12345678901234567890"])
def test_csv_keeps_text_from_being_run_or_converted(text):
    assert sheet("select cast(:text as text) as a", "-p", "text", text) == [["a"], [f"'{text}"]]


def test_csv_leaves_dates_and_numbers_as_they_are():
    query = "select date(started_at) as day, started_at, -5 as n, 2.5 as x, '-2083.20' as amount, x'ff' as b from runs"
    (at,) = (row["started_at"] for row in audit.query("select started_at from runs"))
    assert sheet(query)[1] == [at[:10], at, "-5", "2.5", "-2083.20", "ff"]


@pytest.mark.parametrize("ending", ["", ";", "; -- none\n", " -- none"])
def test_an_empty_csv_has_the_header_of_a_full_one(ending):
    query = "select run_id, count(*), agent as Who, run_id from runs where run_id = :run group by 1, 3" + ending
    header, _ = sheet(query, "-p", "run", "march")
    assert sheet(query, "-p", "run", "april") == [header] == [["run_id", "count(*)", "Who", "run_id_2"]]


def test_nl_prints_an_object_a_line_and_nothing_for_no_rows():
    lines = run("sql", "select 1 as n union all select 2 order by 1", "--nl").splitlines()
    assert [*map(json.loads, lines)] == [{"n": 1}, {"n": 2}]
    assert run("sql", "select * from actions", "--nl") == ""


@pytest.mark.parametrize("form", [[], ["--csv"], ["--nl"]])
def test_no_control_code_reaches_the_terminal(form):
    nasty = "a\x1b[2J\x9b\u202eb"
    out = run("sql", f'select cast(:text as text) as "{nasty}"', "-p", "text", nasty, *form)
    assert out.count("[2J") == 2 and out.replace("\n", "").isprintable()


def test_csv_goes_with_no_other_format():
    assert "Leave out --json and --nl" in run("sql", "select 1", "--csv", "--nl", exit=2)

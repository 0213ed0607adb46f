"""Runs, resources, SQL and integrity, over HTTP."""

import csv
import io
import re
import shutil

import pytest

import auditable_sdk as audit
import support
from auditable_ledger import queries
from auditable_sdk import evidence
from auditable_sdk.console import runs, sql
from auditable_sdk.testing import throwaway_ledger
from support.console_scene import Page, busy_day, console, long_run, visitor


def linked(client, address, pattern):
    """What the links of a list match, through all of its pages."""
    found = []
    while address:
        page = Page(client.get(address))
        found += [match[1] for link in page.links if (match := re.fullmatch(pattern, link))]
        address = page.next
    return found


@pytest.mark.parametrize("few", [0, queries.runs.FEW])
def test_runs_are_searched_and_filtered(desk, client, monkeypatch, few):
    monkeypatch.setattr(queries.runs, "FEW", few)
    busy_day(desk)
    expected = {
        "": "72 71 70 69 68",
        "q=PAYABLES": "72 71 70 69 68",
        "q=pay/4469": "69",
        "q=ice-447": "72 71 70",
        "q=%25": "",
        "show=review": "72 71",
        "show=review&q=4471": "71",
        "show=acted": "72 71 70 69 68",
        "show=blocked": "70",
        "show=reversed": "69",
        "show=doubt": "72",
        "show=error": "72",
    }
    assert {q: " ".join(linked(client, f"runs?{q}", r"run\?id=invoice-44(\d+)")) for q in expected} == expected


def test_paging_lists_each_run_once_wherever_the_stretch_ends(ledger, client, monkeypatch):
    names = [f"r{number}" for number in range(110)]
    for name in names + names[:30]:
        with audit.run(name):
            support.echo(1)
    for stretch in 1, 75, 10_000:
        monkeypatch.setattr(queries.runs, "STRETCH", stretch)
        assert linked(client, "runs", r"run\?id=(.+)") == names[::-1]
        assert linked(client, "runs?q=r1", r"run\?id=(.+)") == [name for name in names[::-1] if "r1" in name]


def test_a_run_marks_its_keystone_stale_edge_and_reversal_in_words(desk, client):
    busy_day(desk)
    page = Page(client.get("run?id=invoice-4469"))
    assert "RECOVERED" in page.text and "0. get_budget keystone" in page.text and "2. pay reversed stale" in page.text
    assert {"g-edge g-stale", "g-edge g-reverses"} <= {found.get("class") for _, found in page.tags}
    assert "red-line" in client.get("run?id=invoice-4472").text and "ALERT" not in page.text
    step = support.column("select step_id from actions where key = 'pay/4469'")[0]
    text = Page(client.get(f"run?id=invoice-4469&step={step}")).text
    assert "Rests on 0. get_budget stale Resting on it 3. refund reversal Arguments" in text


@pytest.mark.slow
def test_a_run_of_5000_steps_folds_to_a_few_lines_that_keep_its_trouble(desk, client):
    long_run(desk, 5000)
    response = client.get("run?id=long")
    page = Page(response)
    assert "5,000 steps" in page.text and "1667. look_up error" in page.text and "2502. pay blocked" in page.text
    assert response.text.count("<tr") < 40 and len(response.text) < 50_000
    first_folded = [link for link in page.links if "step=" in link][1]
    assert "5. look_up ok" not in page.text and "5. look_up ok" in Page(client.get(first_folded)).text


def test_the_heat_map_loses_no_turn_and_no_red_line():
    turns = [{"step": n, "vector": [n % 2, 0, 0, 0, 0, -1 if n == 777 else 1, 0, 0, 0]} for n in range(1, 1001)]
    bands = runs.bands(turns)
    assert len(bands) <= runs.MOST_ROWS and sum(band.cells[0].high for band in bands) == 500
    (red,) = [band for band in bands if band.cells[5].red_line]
    assert red.first <= 777 <= red.last and red.cells[5].heat == -3


def test_odd_names_and_an_empty_run_have_pages(ledger, client):
    name = "../a b/%2F?#&é"
    with audit.run(name), audit.step("look") as step:
        step.reads(name, 1)
    with audit.run("empty"):
        pass
    support.echo("outside any run")
    for listing, count in ("runs", 3), ("resources", 1):
        texts = [Page(client.get(link)).text for link in linked(client, listing, r"((?:run|resource)\?.*)")]
        assert len(texts) == count and name in texts[-1]


def test_resources_and_a_history_page_without_loss(ledger, client):
    for number in range(60):
        with audit.run(f"r{number}"), audit.step("move") as step:
            step.reads("stock", {"left": number})
            for resource in "stock", f"order/{number:02}", "state/graph/messages":
                step.writes(resource)
    orders = [f"order%2F{number:02}" for number in range(60)]
    assert linked(client, "resources", r"resource\?name=(.+)") == [*orders, "stock"]
    assert linked(client, "resources?q=order/5", r"resource\?name=(.+)") == orders[50:]
    assert linked(client, "resources?q=state/", r"resource\?name=(.+)") == ["state%2Fgraph%2Fmessages"]
    assert linked(client, "resource?name=stock", r"run\?id=(\w+)") == [f"r{n // 2}" for n in reversed(range(120))]
    assert len(linked(client, "rested?name=stock", r"run\?id=(\w+)")) == 60
    audit.quarantine("sto*", by="security", reason="Bad feed.")
    text = Page(client.get("resource?name=stock")).text
    assert 'saw {"left": 59}' in text and "Quarantined by security" in text
    assert "Quarantined" not in Page(client.get("resource?name=order/01")).text


def test_what_rested_on_a_resource_lists_actions_first_within_dates_and_time(desk, client):
    busy_day(desk)
    address, today = "rested?name=budget/research", support.column("select date(min(at)) from touches")[0]
    text = Page(client.get(address)).text
    assert "7 steps in 2 runs" in text and "Started pay/4469 compensated" in text and "4471" not in text
    assert "pay/4469" in Page(client.get(f"{address}&since={today}")).text
    assert "Nothing rested" in Page(client.get(f"{address}&until=2001-01-01")).text
    with console(seconds=1e-9) as link, visitor(link) as hurried:
        assert "the search was stopped" in Page(hurried.get(address)).text


def test_bad_addresses_are_explained(desk, client):
    desk.handle("1", "10")
    bad = "runs?before=x", "runs?before=" + "9" * 30, "runs?show=x", "reviews?from=-1", "rested?name=budget/ops&since=x"
    for address in bad:
        Page(client.get(address), 400)
    for address in "run", "run?id=%00", "run?id=invoice-1&step=x", "action?id=%ff", "resource", "static/x", "a/b":
        assert "Not found" in Page(client.get(address), 404).text


def test_every_ready_made_question_has_an_answer(desk):
    held, _ = busy_day(desk)
    audit.approve(held, by="finance")
    desk.budgets["research"]["remaining"] = 100
    desk.pay("research", "blind", "Harbour Freight Ltd", 1)
    assert [question for question, statement in sql.QUESTIONS.items() if not audit.query(statement)] == []


ENDLESS = "with recursive c(n) as (select 1 union all select n + 1 from c) select "


def test_sql_is_read_only_and_limited_in_rows_and_time(desk, client):
    desk.handle("1", "10")
    text = Page(client.get("sql", params={"q": ENDLESS + "n, n, null, x'00ff', 1e999 from c"})).text
    assert "only the first 500 rows" in text and "500 500 null 00ff inf" in text and "501" not in text
    assert "read-only" in Page(client.get("sql", params={"q": "delete from actions"}), 400).text
    assert support.statuses() == ["committed"]
    with console(seconds=0.1) as link, visitor(link) as hurried:
        assert "stopped after 0.1 s" in Page(hurried.get("sql", params={"q": ENDLESS + "max(n) from c"}), 400).text


def test_csv_is_whole_or_refused_and_holds_no_formula(desk, client, monkeypatch):
    desk.handle("1", "10", payee='=1+1,"é"')
    response = client.get(
        "sql", params={"q": "select json_extract(args, '$.payee') as p, cost from actions", "as": "csv"}
    )
    assert "attachment" in response.headers["content-disposition"]
    assert list(csv.reader(io.StringIO(response.content.decode("utf-8-sig")))) == [
        ["p", "cost"],
        ['\'=1+1,"é"', "10.0"],
    ]
    monkeypatch.setitem(sql.IN_CSV, "rows", 3)
    assert "over 3 rows" in Page(client.get("sql", params={"q": ENDLESS + "n from c", "as": "csv"}), 400).text


def test_the_checkpoint_and_a_bundle_verify_and_an_edit_does_not(ledger, desk, client):
    desk.handle("1", "10")
    page, note = Page(client.get("integrity")), client.get("checkpoint").text
    key = re.search(r"Verifier key (auditable/\S+)", page.text)[1]
    desk.handle("2", "10")
    assert evidence.verify_bundle(client.get("bundle?run=invoice-1").content, key=key).run == "invoice-1"
    assert "No bundle was made" in Page(client.get("bundle?run=nothing"), 404).text
    form = page.forms[0]
    text = Page(client.post("verify", data=form | {"key": key, "checkpoints": note.replace("\n", "\r\n")})).text
    assert "Verified" in text and "Your key signed it. It extends your 1 checkpoint." in text
    assert ("Joining is open" in text and "joined at record 2" in text) == bool(support.fleet_url())
    assert "not a signed checkpoint" in Page(client.post("verify", data=form | {"checkpoints": "x"}), 400).text
    support.stop_ledger()
    with support.database(ledger) as db:
        db.execute("update actions set cost = 1")
    assert "Verification failed at record" in Page(client.post("verify", data=form)).text


def test_a_ledger_of_the_first_format_has_every_page(tmp_path):
    (source,) = (support.ROOT / "tests/fixtures/format-1").rglob("ledger.db")
    shutil.copytree(source.parent, tmp_path / "old")
    with throwaway_ledger(tmp_path / "old"), console() as link, visitor(link) as client:
        addresses = ["reviews", "decided", "integrity", "sql"]
        addresses += [f"action?id={id}" for id in support.column("select action_id from actions")]
        addresses += linked(client, "runs", r"(run\?.*)") + linked(client, "resources", r"(resource\?.*)")
        assert len(addresses) > 8 and {client.get(address).status_code for address in addresses} == {200}

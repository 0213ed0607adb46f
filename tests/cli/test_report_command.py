"""`auditable report`: which run, which format, and what it says of the ledger's integrity."""

import json
import os
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_sdk.report.audit import building
from support import ROOT, cli, column, database, echo, stop_ledger
from support.commands import run, run_json


@pytest.fixture
def paid(payments):
    with audit.run("paid"):
        payments.get_budget("ops")
        payments.pay("ops", "1", Decimal(10))
    audit.sweep()


def test_with_no_run_it_takes_the_latest_with_an_action_or_else_the_latest(payments):
    for name in "first", "second":
        with audit.run(name):
            echo(1)
    assert run_json("report")["run_id"] == "second"
    for name in "paid", "paid later":
        with audit.run(name):
            payments.pay("ops", name, Decimal(1))
    with audit.run("idle"):
        echo(1)
    assert (run_json("report")["run_id"], run_json("report", "idle")["run_id"]) == ("paid later", "idle")


def test_the_files_name_chooses_the_format(paid):
    starts = {"r.md": "# Audit", "R.HTML": "<!doctype", "r.json": '{\n  "format"', "r.txt": "Audit of run paid\n="}
    for name, start in starts.items():
        Path(name).write_text("an older report")
        assert run("report", "-o", name).startswith(f"Wrote {name}. Run paid: CLEAN.")
        assert Path(name).read_text().startswith(start)
    assert run("report").startswith(starts["r.txt"])
    assert run("report", "--format", "markdown", "-o", "-").startswith("# Audit")
    run("report", "--json", "-o", "data")
    assert json.loads(Path("data").read_text())["verdict"] == "CLEAN"


def test_every_rendering_has_the_sections_in_order(paid):
    sections = [
        "CLEAN",
        "What to do",
        "Actions",
        "committed",
        "Recoveries",
        "Keystone",
        "Findings",
        "Graph",
        "Integrity",
    ]
    for form in "text", "markdown", "html":
        shown = run("report", "--format", form).rpartition("<main>")[2]
        for section in sections:
            _, found, shown = shown.partition(section)
            assert found, (form, section)


def test_bad_input_names_its_cause(paid, ledger, tmp_path):
    assert "no run called 'nope'" in run("report", "nope", "-o", "r.md", exit=2) and not Path("r.md").exists()
    assert "names no format" in run("report", "-o", "r.pdf", exit=2)
    assert "disagree" in run("report", "--format", "html", "--json", exit=2)
    assert "no directory" in run("report", "-o", "none/r.md", exit=2)
    assert "inside the ledger" in run("report", "-o", ledger.dir / "ledger.db", "--format", "html", exit=2)
    assert "no ledger" in cli("--dir", tmp_path / "none", "report", exit=2, env=os.environ | {"AUDITABLE_STORE": ""})


def test_a_large_ledger_has_only_the_run_checked_and_the_report_says_so(paid, monkeypatch):
    assert run_json("report")["integrity"]["scope"] == "ledger"
    monkeypatch.setattr(building, "MOST_VERIFIED", 2)
    checked = run_json("report")["integrity"]
    assert (checked["ok"], checked["scope"]) == (True, "run") and "Other runs' records" in checked["not_checked"][0]
    assert run_json("report", "--verify", "ledger")["integrity"]["scope"] == "ledger"
    unchecked = run_json("report", "--verify", "none")
    assert unchecked["integrity"]["ok"] is None and "not verified" in unchecked["headline"]


@pytest.mark.parametrize(
    ("edit", "scope"),
    [
        ("update payloads set args = replace(args, '10', '99')", "ledger"),
        ("update payloads set args = replace(args, '10', '99')", "run"),
        ("update actions set status = 'blocked'", "ledger"),
    ],
)
def test_an_edited_ledger_leads_the_report_and_fails_the_command(paid, ledger, edit, scope):
    stop_ledger()
    with database(ledger) as db:
        db.execute(edit)
    assert "UNVERIFIED" in run("report", "--verify", scope, "-o", "r.json", exit=1)
    assert json.loads(Path("r.json").read_text())["todo"][0]["command"] == "auditable verify"


@pytest.mark.parametrize("edit", ["payloads set detail = '['", "payloads set states = '7'", "actions set args = '{'"])
def test_a_ledger_edited_past_reading_gives_an_error_and_no_traceback(paid, ledger, edit):
    stop_ledger()
    with database(ledger) as db:
        db.execute(f"update {edit}")
    assert "Verification failed" in run("report", exit=1)


@pytest.mark.sqlite_only
def test_every_run_of_the_first_format_has_a_report(ledger):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", ledger.dir)
    reports = [run_json("report", name) for name in column("select run_id from runs")]
    assert all(report["integrity"]["ok"] for report in reports)
    reported = {action["action_id"]: action["status"] for report in reports for action in report["actions"]}
    assert reported == {row["action_id"]: row["status"] for row in audit.query("select * from actions")} != {}
    assert any(report["recoveries"] for report in reports)
    assert run_json("report", "--verify", "run")["integrity"]["ok"]

import os
import runpy
import shutil
import signal
import sys
from decimal import Decimal
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_ledger import faults
from auditable_ledger.schema import tables as schema
from auditable_sdk import evidence
from support import (
    ROOT,
    all_bytes,
    client,
    column,
    database,
    echo,
    finish,
    outside_verifier,
    python,
    spawn,
    start,
    stop_ledger,
    verified,
    wait_until,
)
from support.commands import run, run_json
from support.postgres import execute
from support.turns import host, pay, refusal


def is_empty(store):
    return execute(store, "select count(*) from records") == [(0,)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_ledger_moves_in_with_all_that_it_knew(store, funds, version):
    fixture = ROOT / "tests" / "fixtures" / f"format-{version}"
    shutil.copytree(fixture, "a")
    tables = {name: schema.DERIVED_ORDER[name] for name in ("actions", "reviews", "quarantines", "touches")}

    def contents():
        found = [audit.query(f"select * from {name} order by {order}") for name, order in tables.items()]
        return [row | {"folded_digest": "is derived by an upgrade"} for rows in found for row in rows]

    with host("a", "sqlite"):
        before, rows, name = run_json("verify"), contents(), column("select run_id from actions")[0]
        run("bundle", name, "-o", "old.json")
    key = [*before["earlier_keys"], before["key"]][0]
    kept = [part for path in fixture.glob("*checkpoint") for part in ("--checkpoint", path)]
    with host("a", store):
        moved = run_json("ledger", "migrate")
        after = run_json("verify", "--key", key, *kept)
        assert after["records"] == moved["records"] == before["records"] + 2 and contents() == rows
        assert (after["erased"], after["earlier_keys"]) == (before["erased"], before["earlier_keys"])
        assert Path(moved["old_database"], "ledger.db").exists() and not Path("a/ledger.db").exists()
        assert "already in" in run("ledger", "migrate")
    with host("b", store):
        payments = runpy.run_path(str(ROOT / "examples" / "payments.py"))
        assert payments["pay"]("ops", "kept", Decimal("2083.20")) == {"transfer": 2} and funds.paid() == []
        if version == 1:  # which has a call that was approved and not yet made
            payments["pay"]("ops", "held", Decimal(1))
            assert funds.paid() == ["held"]
        run("bundle", name, "-o", "new.json", *kept)
        assert run_json("verify", "old.json", "--key", key)["ok"] and run_json(
            "verify", "new.json", "--key", key, *kept
        )
        assert outside_verifier.check_ledger(store, key) == verified().records
        assert outside_verifier.check_bundle(Path("new.json").read_bytes(), key)


def test_spooled_records_and_awkward_names_follow_and_an_erasure_takes_the_old_file(store):
    long = "x\0" + "é" * 2000
    with host("a", "sqlite"):
        with audit.run(long), audit.step("step") as step:
            step.reads(long, 1)
        echo("Yusuf"), echo("Zelda"), audit.quarantine("feed", by="dana")
        evidence.erase(text="Yusuf", by="privacy")
        would = evidence.erase(text="Zelda", resource=long, by="privacy", dry_run=True)
        stop_ledger()
        code = "from auditable_ledger.client.client import Client; Client.wake = Client.close = lambda _: None"
        python(f"{code}; audit.tool(lambda: 'spooled')()")
        assert client().directory.segments()
    with host("a", store, AUDITABLE_JOIN="admitted"):
        assert "replaced-databases" in run("ledger", "migrate")
        assert column("select count(*) from steps where result = '\"spooled\"'") == [1]
        assert column("select resource from quarantines where released_at is null") == ["feed"]
        assert not verified().fleet.was_open and verified().gaps == [] and any(Path("a").glob("replaced-*/*/*"))
        assert evidence.erase(text="Zelda", resource=long, by="privacy", dry_run=True) == would
        assert evidence.erase(text="Zelda", run=long, by="privacy").runs == 2
        assert b"Zelda" not in all_bytes(Path("a")) and verified()
    with host("a", "sqlite"):
        assert "belongs to a fleet" in refusal() and not Path("a/ledger.db").exists()


@pytest.mark.parametrize("point", ["before_switch", "after_switch", "after_commit", "after_founding"])
def test_sigkill_leaves_exactly_one_ledger_that_can_be_written(store, point):
    with host("a", "sqlite"):
        pay("old")
    with host("a", store):
        code = f"from auditable_sdk.cli import main; die_at('migrate.{point}'); main(['ledger', 'migrate'])"
        python(code, exit=-signal.SIGKILL)
    living, dead = ("sqlite", store) if point == "before_switch" else (store, "sqlite")
    with host("a", dead):
        assert "AUDITABLE_STORE" in refusal()
    if point != "after_commit":  # there the command itself finishes
        with host("a", living):
            assert not pay("old") and pay("meanwhile")
    with host("a", store):
        run("ledger", "migrate")
    with host("b", store):
        assert not pay("old") and pay("meanwhile") == (point == "after_commit") and verified().gaps == []
    assert not Path("a/ledger.db").exists()


def test_agents_on_sqlite_are_kept_out_while_it_runs_and_lose_no_observed_call(store, monkeypatch):
    on_sqlite = os.environ | {"AUDITABLE_DIR": "a", "AUDITABLE_STORE": "", "AUDITABLE_MODE": "sidecar"}
    code = """
    audit.tool(lambda: 'observed')()
    print(flush=True), input()
    audit.tool(lambda: 'observed')()
    try:
        audit.gate(policy=lambda *_: (True, ''), key='k', lease_timeout=0.1)(lambda: print('ran'))()
    except audit.ActionRefused as error:
        print(type(error).__name__, flush=True)
    os._exit(0)
    """
    server = spawn([sys.executable, "-m", "auditable_sdk", "ledger", "serve"], env=on_sqlite)
    server.stderr.readline()
    agent, said = start(code, env=on_sqlite), []
    agent.stdout.readline()

    def meanwhile(point):
        if point == "migrate.before_switch":
            said.append("".join(agent.communicate("\n")))

    wait_until(Path("a/ledger.db").exists)
    monkeypatch.setattr(faults, "handler", meanwhile)
    with host("a", store):
        assert "may be missing" not in run("ledger", "migrate")
        assert said == ["ResourceBusy\n"] and server.wait() == 0
        assert column("select count(*) from steps where result = '\"observed\"'") == [2] and not verified().gaps


def test_a_move_cut_short_goes_to_no_second_database_and_gives_way_to_another_ledger(store, postgres_server):
    with host("a", "sqlite"):
        pay("old")
    with host("a", store):
        code = "from auditable_sdk.cli import main; die_at('migrate.after_switch'); main(['ledger', 'migrate'])"
        python(code, exit=-signal.SIGKILL)
    with postgres_server.schema() as other, host("a", other):
        assert "was being moved to" in run("ledger", "migrate", exit=1) and is_empty(other)
    with host("b", store):
        pay("theirs")
    with host("a", store):
        assert "only the first can move in" in run("ledger", "migrate", exit=1)
    with host("a", "sqlite"):
        assert not pay("old") and pay("new")


def test_what_cannot_move_is_refused_and_stays_as_it_was(store):
    with host("a", "sqlite") as ledger:
        assert "set AUDITABLE_STORE" in run("ledger", "migrate", exit=2)
        pay("old"), echo("text"), audit.flush()
        shutil.copy("a/signing.key", "old.key")
        run("key", "--rotate")
        code = "audit.gate(policy=lambda *_: (True, ''), key='k')(lambda: print(flush=True) or input())()"
        agent = start(code)
        agent.stdout.readline()
        with host("a", store):
            assert "holds leases right now" in run("ledger", "migrate", exit=1)
        agent.stdin.write("\n")
        finish(agent)
        stop_ledger()
        shutil.copytree("a", "edited")
        with database(type(ledger)(Path("edited"), None)) as db:
            db.execute("update actions set key_digest = null")
    for number, (spoil, words) in enumerate(
        [
            (lambda path: (path / "is-backup").touch(), "is a backup"),
            (lambda path: (path / "is-erasing").touch(), "erasure is not finished"),
            (lambda path: (path / "signing.key").unlink(), "signing.key is missing"),
            (lambda path: shutil.copy("old.key", path / "signing.key"), "rotated out"),
            (lambda path: (path / "digest.key").write_text("0" * 64), "digest.key"),
            (lambda path: (path / "checkpoint").unlink(), "does not verify"),
            (lambda path: shutil.copy("edited/ledger.db", path), "does not verify"),
        ]
    ):
        spoil(path := shutil.copytree("a", Path(f"copy-{number}")))
        with host(path, store):
            assert words in run("ledger", "migrate", exit=1) and is_empty(store) and not (path / "host.json").exists()
    shutil.copytree("a", "twin")
    for name, status, words in ("a", 0, "Moved"), ("twin", 1, "a copy of this"), ("none", 2, "no SQLite ledger"):
        with host(name, store):
            assert words in run("ledger", "migrate", exit=status)

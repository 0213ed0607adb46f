"""Backups, restores and failovers."""

import shutil
import signal
from pathlib import Path

import pytest

from support import python, verified
from support.commands import run, run_json
from support.postgres import execute
from support.turns import host, pay, refusal, replica


def test_one_recovery_serves_every_host_but_excuses_no_later_loss(store):
    for name in "abc":
        with host(name, store):
            pay(f"{name} early")
    fail_over = replica(store)
    for name in "a", "b", "newcomer":
        with host(name, store):
            pay(f"{name} lost")
    fail_over()
    with host("c", store):
        assert pay("unaware")
    with host("a", store):
        assert "ledger recover" in refusal()
    with host("c", store):
        assert "stopped the fleet" in run("verify", exit=1) and "ledger recover" in refusal()
        assert "Recorded a gap" in run("ledger", "recover") and "nothing to recover" in run("ledger", "recover")
    abandoned = [Path(name, "checkpoint").read_text() for name in ("a", "b", "newcomer")]
    for name in "a", "b", "newcomer":
        with host(name, store):
            assert pay(f"{name} lost") and not pay("unaware") and not pay("a early")
            gaps = verified().gaps
    assert [gap["abandoned_checkpoint"] for gap in gaps[1:]] == abandoned

    fail_over = replica(store, "later")
    with host("b", store):
        pay("lost again")
    fail_over()
    with host("b", store):
        assert "ledger recover" in refusal()
        run("ledger", "recover")
        assert verified().gaps[-1]["records"] == 2


def test_a_recovery_does_not_excuse_what_a_host_went_on_to_pay_on_the_old_primary(store):
    for name in "ab":
        with host(name, store):
            pay(f"{name} early")
    fail_over = replica(store)
    with host("a", store):
        pay("lost")
    old_primary = replica(store, "old")
    fail_over()
    with host("a", store):
        run("ledger", "recover")
    new_primary = replica(store, "new")
    old_primary()
    with host("b", store):
        assert pay("after the recovery")
    new_primary()
    with host("b", store):
        assert "ledger recover" in refusal()
    with host("a", store):
        assert "ledger recover" in refusal() and "Recorded a gap" in run("ledger", "recover")
        assert "would not show" not in run("verify")
    with host("b", store):
        assert pay("after the recovery") and len(verified().gaps) == 3
    with host("auditor", store):
        assert "would not show" in run("verify", "--as-is")


def test_a_host_whose_admission_was_lost_cannot_recover_but_a_member_can(store):
    with host("a", store, AUDITABLE_JOIN="admitted"):
        pay("early")
    fail_over = replica(store)
    with host("b", store):
        key = refusal().split("admit ")[1].split("`")[0]
    with host("a", store):
        run("ledger", "admit", key)
    with host("b", store):
        pay("lost")
    fail_over()
    with host("b", store):
        assert "may be missing" in run("verify", "--as-is", exit=1)
        assert "recover from one that may" in run("ledger", "recover", exit=1)
    with host("a", store):
        run("ledger", "recover"), run("ledger", "admit", key)
    with host("b", store):
        assert pay("lost") and len(verified().gaps) == 2


@pytest.mark.parametrize("restorer", ["a", "new"])
def test_a_restored_fleet_refuses_every_host_until_one_recovers(store, postgres_server, restorer):
    with host("b", store):
        pay("b early")
    with host("a", store):
        pay("a early")
        made = run_json("ledger", "backup", "copy")
        assert "holds a ledger" in run("ledger", "restore", "copy", exit=1)
    with host("b", store):
        pay("lost")
    with host("copy", "sqlite"):
        assert run_json("verify")["root"] == made["root"] and "is a backup" in run("verify")
    with host("alone", "sqlite"):
        assert "Set AUDITABLE_STORE" in run("ledger", "restore", "copy", exit=2)
    with postgres_server.schema() as empty:
        with host(restorer, empty):
            if restorer == "new":
                code = "from auditable_sdk.cli import main; die_at('restore.before_database'); main(sys.argv[1:])"
                python(code, "ledger", "restore", "copy", exit=-signal.SIGKILL)
                assert "has no records" in refusal()
            run("ledger", "restore", "copy")
            assert "is a backup" in refusal() and run_json("verify")["is_backup"]
        with host("b", empty):
            assert "ledger recover" in refusal()
        with host(restorer, empty):
            assert "Recorded a gap" in run("ledger", "recover") and not pay("b early")
        with host("b", empty):
            assert pay("lost") and not pay("a early") and len(verified().gaps) == 2


def test_a_lone_ledgers_backup_goes_in_only_with_its_keys(store):
    with host("a", "sqlite"):
        pay("early")
        run("ledger", "backup", "copy"), run("ledger", "backup", "keyless", "--no-key")
    shutil.copytree("copy", "audit")
    Path("audit/digest.key").unlink()
    with host("new", store):
        assert "own key" in run("ledger", "restore", "keyless", exit=1)
        assert "digest.key is missing" in run("ledger", "restore", "audit", exit=1)
        run("ledger", "restore", "copy"), run("ledger", "recover")
    with host("b", store):
        assert not pay("early") and len(verified().fleet.hosts) == 2
        execute(store, "delete from payloads")
        assert "no backup was made" in run("ledger", "backup", "bad", exit=1) and not Path("bad").exists()

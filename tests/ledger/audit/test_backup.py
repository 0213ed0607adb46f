import os
import shutil
import signal
from decimal import Decimal
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_sdk.testing import throwaway_ledger
from support import all_bytes, cli, cli_json, database, echo, finish, python, start, stop_ledger, verified
from support.commands import run, run_json


def pay(payments, invoice):
    return payments.pay("ops", invoice, Decimal(1))


def alone():
    return os.environ | {"AUDITABLE_STORE": ""}


def files(path):
    return b"".join(file.read_bytes() for file in Path(path).iterdir())


def test_a_backup_made_while_agents_write_is_whole(sidecar):
    code = """
    import select
    act = audit.gate(policy=lambda state, action: (True, ""))(audit.tool(lambda: 1))
    act()
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.005)[0]:
        act()
    """
    agent = start(code)
    agent.stdout.readline()
    echo("before")
    made = run_json("ledger", "backup", "backups/one")
    finish(agent)
    before = files("backups/one")
    assert cli_json("--dir", "backups/one", "verify", "--key", verified().key, env=alone())["root"] == made["root"]
    assert b'"before"' in before and files("backups/one") == before
    assert run_json("verify", "--checkpoint", "backups/one/checkpoint")["records"] > made["records"]
    assert os.listdir("backups") == ["one"] and not any(p.stat().st_mode & 0o77 for p in Path("backups").rglob("*"))


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("way", ["command", "command, after a total loss", "directory", "database"])
@pytest.mark.sqlite_only
def test_however_a_backup_is_put_back_gates_refuse_until_recover(ledger, payments, funds, way, rotated):
    pay(payments, "early")
    run("ledger", "backup", "copy")
    keys = [run("key").strip()]
    pay(payments, "late")
    total_loss = way in ("command, after a total loss", "directory")
    if rotated:
        keys += [run("key", "--rotate").strip()][total_loss:]
    lost = verified().records - 3
    if way != "command":
        stop_ledger()
    if total_loss:
        shutil.rmtree(ledger.dir)
    if way == "directory":
        shutil.copytree("copy", ledger.dir)
    elif way == "database":
        shutil.copy("copy/ledger.db", ledger.dir)
    else:
        run("ledger", "restore", "copy")

    with pytest.raises(audit.LedgerUnavailable, match="ledger recover"):
        pay(payments, "late")
    assert "Recorded a gap" in run("ledger", "recover")
    (gap,) = verified().gaps
    assert gap["records"] == (0 if total_loss else lost) and gap["earlier_records_were_signed"]
    assert "not valid" not in gap["cause"]
    pay(payments, "early"), pay(payments, "next")
    assert funds.paid() == ["early", "late", "next"]
    assert all(run_json("verify", "--key", key)["ok"] for key in keys)


@pytest.mark.sqlite_only
def test_an_old_database_and_checkpoint_are_not_signed_with_a_newer_key(ledger, payments):
    pay(payments, "early")
    run("ledger", "backup", "copy")
    pay(payments, "late")
    run("key", "--rotate")
    stop_ledger()
    for name in "ledger.db", "checkpoint":
        shutil.copy(f"copy/{name}", ledger.dir)
    with pytest.raises(audit.LedgerUnavailable, match="before its key was rotated"):
        pay(payments, "late")


@pytest.mark.sqlite_only
def test_the_replaced_database_is_kept_until_an_erasure(ledger):
    echo("Zelda")
    run("ledger", "backup", "copy")
    echo("later")
    audit.flush()
    stop_ledger()
    audit.flush()  # which deletes the spool file
    assert "until the next erasure" in run("ledger", "restore", "copy")
    assert b"later" in all_bytes(ledger.dir / "replaced-databases")
    run("ledger", "recover")
    assert "were not searched" in run("erase", "--text", "later", exit=2)
    assert "were not searched" in run("erase", "--before", "2020-01-01")
    assert "would be deleted too" in run("erase", "--text", "Zelda", "--dry-run")
    assert "databases" not in run("erase", "--text", "Zelda")
    assert b"Zelda" not in all_bytes(ledger.dir)


def test_a_backup_cut_short_leaves_none_and_can_be_run_again(ledger, payments):
    pay(payments, "early")
    code = "from auditable_sdk.cli import main; die_at('backup.before_rename'); main(['ledger', 'backup', 'copy'])"
    python(code, exit=-signal.SIGKILL)
    assert not Path("copy").exists()
    run("ledger", "backup", "copy")
    assert "OK" in cli("--dir", "copy", "verify", env=alone())


@pytest.mark.sqlite_only
def test_a_restore_cut_short_refuses_gates_and_can_be_run_again(ledger, payments):
    pay(payments, "early")
    run("ledger", "backup", "copy")
    stop_ledger()
    code = "from auditable_sdk.cli import main; die_at('restore.before_database'); main(['ledger', 'restore', 'copy'])"
    python(code, exit=-signal.SIGKILL)
    pytest.raises(audit.LedgerUnavailable, pay, payments, "early")
    run("ledger", "restore", "copy")
    run("ledger", "recover")
    assert pay(payments, "early") == {"transfer": 2}


def test_a_backup_with_no_key_verifies_and_signs_nothing(ledger, payments):
    pay(payments, "early")
    assert "lacks the signing key" in run("ledger", "backup", "copy", "--no-key")
    assert b"PRIVATE KEY" not in all_bytes(Path("copy")) and "This is a backup" in cli(
        "--dir", "copy", "verify", env=alone()
    )


@pytest.mark.sqlite_only
def test_mistakes_are_refused_and_change_nothing(ledger):
    with throwaway_ledger():
        echo("another's")
        run("ledger", "backup", "other")
    echo("ours")
    run("ledger", "backup", "copy")
    assert "already exists" in run("ledger", "backup", "copy", exit=2)
    assert "inside the ledger" in run("ledger", "backup", ledger.dir / "copy", exit=2)
    assert "another ledger" in run("ledger", "restore", "other", exit=2)
    assert "holds no ledger.db" in run("ledger", "restore", "copy/ledger.db", exit=2)
    assert "the ledger itself" in run("ledger", "restore", ledger.dir, exit=2)
    Path("copy/ledger.db").write_bytes(Path("copy/ledger.db").read_bytes().replace(b"ours", b"mine"))
    assert "does not verify" in run("ledger", "restore", "copy", exit=1)
    assert verified().records == 2
    stop_ledger()
    with database(ledger) as db:
        db.execute("delete from payloads")
    assert "no backup was made" in run("ledger", "backup", "bad", exit=1) and sorted(os.listdir()) == ["copy", "other"]

import shutil
import time
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_ledger import sidecar as server
from auditable_ledger.server import publish
from support import allow, cli, client, echo, python, stop_ledger, verified, wait_until
from support.commands import run, run_json


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(server, "CHORES_EVERY", 0)


def sizes():
    return sorted(int(path.name.split("-")[0]) for path in Path("kept").glob("*.checkpoint"))


def test_checkpoints_go_out_when_due_and_at_exit(ledger):
    echo(1)
    first = verified().records
    assert run_json("ledger", "publish") == {"publishing": False}
    run("ledger", "publish", "--to", "kept", "--every", "1h")
    echo(2), audit.flush()
    time.sleep(0.3)
    assert sizes() == [first]
    ledger.clock.advance("61m")
    wait_until(lambda: run_json("ledger", "status")["published_records"] == first + 1)
    echo(3)
    stop_ledger()
    assert sizes() == [first, first + 1, first + 2] and "that it extends: 3" in run("verify", "--checkpoint", "kept")
    run("ledger", "publish", "--off")
    echo(4)
    stop_ledger()
    assert sizes() == [first, first + 1, first + 2]


@pytest.mark.sqlite_only
def test_whoever_starts_the_sidecar_it_publishes_and_so_exposes_a_rewrite(sidecar, tmp_path):
    echo(1)
    run("ledger", "publish", "--command", f"cat >> {tmp_path}/kept.log")
    stop_ledger()
    shutil.copytree(sidecar.dir, "earlier")
    python("audit.tool(lambda: 'embarrassing')(); audit.flush()", cwd="/")
    stop_ledger()
    assert "that it extends: 2" in run("verify", "--checkpoint", "kept.log")
    for name in "ledger.db", "checkpoint":
        shutil.copy(f"earlier/{name}", sidecar.dir)
    for stale in sidecar.dir.glob("ledger.db-*"):
        stale.unlink()
    echo("innocent")
    assert verified() and "rewritten" in run("verify", "--checkpoint", "kept.log", exit=1)


def test_the_command_never_sees_the_key(ledger, monkeypatch, tmp_path):
    echo(1), audit.flush()
    monkeypatch.setenv("AUDITABLE_SIGNING_KEY", (ledger.dir / "signing.key").read_text())
    run("ledger", "publish", "--command", f"env >> {tmp_path}/seen")
    echo(2)
    stop_ledger()
    seen = Path("seen").read_text()
    assert seen.count("AUDITABLE_DIR=") == 2 and "PRIVATE KEY" not in seen


def test_a_copy_of_a_ledger_does_not_run_its_command(ledger, tmp_path):
    echo(1)
    run("ledger", "publish", "--command", f"touch {tmp_path}/ran")
    stop_ledger()
    Path("ran").unlink()
    shutil.copytree(ledger.dir, "received")
    python("audit.configure(dir='received'); audit.tool(lambda: 1)(); audit.flush()")
    assert "it is void" in cli("--dir", "received", "ledger", "status", exit=1) and not Path("ran").exists()


def test_a_failing_or_hanging_command_is_reported_and_holds_up_no_gate(ledger, tmp_path, monkeypatch):
    echo(1)
    first = verified().records
    assert "exited with 3: no route" in run("ledger", "publish", "--command", "echo no route; exit 3", exit=1)
    assert not run_json("ledger", "publish")["publishing"]
    command = f"cd {tmp_path}; while [ -e hang ]; do touch hanging; sleep 0.05; done"
    run("ledger", "publish", "--command", command, "--every", "0s")
    Path("hang").touch()
    echo(2)
    wait_until(Path("hanging").exists)
    assert (
        audit.gate(policy=allow)(lambda: "ran")() == "ran"
        and run_json("ledger", "status")["published_records"] == first
    )
    monkeypatch.setattr(publish, "COMMAND_SECONDS", 0.2)
    Path("hang").unlink()
    wait_until(lambda: publish.progress_of(client().directory).size == first + 3)
    Path("hang").touch()
    echo(3)
    wait_until(lambda: publish.progress_of(client().directory).error)
    assert "did not end within" in run("ledger", "status", exit=1)
    Path("hang").unlink()
    wait_until(lambda: publish.progress_of(client().directory).size == first + 4)
    run("ledger", "status")


def test_schedules_that_make_no_sense_are_refused(ledger):
    echo(1)
    for arguments in (
        ["--every", "5m"],
        ["--to", ledger.dir],
        ["--to", "kept", "--every", "often"],
        ["--off", "--to", "x"],
    ):
        run("ledger", "publish", *arguments, exit=2)
    Path("empty").mkdir()
    assert "holds no checkpoint" in run("verify", "--checkpoint", "empty", exit=2)

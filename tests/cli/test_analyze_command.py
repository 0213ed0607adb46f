import json
import signal
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner

import auditable_sdk as audit
import support
from auditable_sdk.analysis import analyze_run
from auditable_sdk.cli import main
from support import trace_samples as samples


def analyze(*args, exit=0, **options):
    result = CliRunner().invoke(main, ["analyze", *args], catch_exceptions=False, **options)
    assert result.exit_code == exit, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


def saved(*runs):
    Path("runs.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
    return "runs.jsonl"


def test_a_run_in_the_ledger(payments):
    with audit.run("r"):
        payments.get_budget("ops")
        payments.pay("ops", "1", Decimal(2000))
        pytest.raises(audit.ActionBlocked, payments.pay, "ops", "2", Decimal(2000))
    text = analyze("r", "--fail-on", "error")
    assert "Keystone: step 0, get_budget. 2 of the other 2" in text and "warning: stale_read at step 2" in text
    assert analyze("r", "--json", "--fail-on", "warning", exit=1) == analyze_run("r").to_dict()
    assert "has no run called 'other'" in analyze("other", exit=2)


def test_an_erased_run_does_not_pass_for_a_clean_one(ledger):
    with audit.run("r"):
        for name in "ab":
            with audit.step(name) as step:
                step.writes(name)
    assert "blind_write" in analyze("r") and "erased" not in analyze("r")
    assert CliRunner().invoke(main, ["erase", "--run", "r"]).exit_code == 0
    assert analyze("r", "--json")["notes"] == ["Steps that were erased: 2. Their edges and findings may be missing."]


def test_a_file_gives_a_list_in_order_and_needs_no_ledger(ledger):
    path = saved(samples.tau(), samples.tau() | {"task_id": 9, "traj": samples.openai()[:2]})
    assert [(run["run_id"], len(run["suspects"])) for run in analyze(path, "--json")] == [("0/2", 9), ("9/2", 2)]
    assert "inferred" in analyze(path) and "no_score:single_decision" in analyze(path)
    assert analyze(path, "--run", "9/2") == analyze(path, "--run", "1") != analyze(path, "--run", "0")
    assert analyze("-", "--json", input=json.dumps(samples.group_chat()))[0]["risk"] is None
    assert not (ledger.dir / "ledger.db").exists()


def test_recorded_text_does_not_reach_the_terminal_as_control_codes():
    calls = [("get_\x1b[2J", {}, "Error: \x1b[2J A1234 B777")] * 3 + [("put_\x07", {"id": "B777"}, "")]
    run = {"id": "\x1b[2J", "messages": samples.openai(calls)}
    for text in analyze(saved(run), color=True), analyze(saved(run, run), color=True):
        assert "\\x1b[2J" in text and "\x1b" not in text and "\x07" not in text


def test_an_adapter_is_named_by_module(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_format.py").write_text(
        "from auditable_sdk.analysis import Step, Trace\n"
        "class Own:\n"
        "    name = 'own'\n"
        "    def read(self, records):\n"
        "        return [Trace([Step('decision', record.value)]) for record in records]\n"
    )
    assert [run["source"] for run in analyze(saved("a", "b"), "--format", "own_format.py:Own", "--json")] == ["own"] * 2
    assert "is no adapter" in analyze("runs.jsonl", "--format", "own_format.py:Own.name", exit=2)
    assert "failed with TypeError" in analyze("runs.jsonl", "--format", "own_format.py:Step", exit=2)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("runs.jsonl", "runs.jsonl: line 2: `traj` must be a list"),
        ("runs.jsonl --format otel", "line 1: the span's trace id is missing"),
        ("runs.jsonl --follow", "not a file"),
        ("gone.json", "there is no file gone.json."),
        (".", "is a directory"),
        ("r", "there is no ledger"),
        ("r --format openai", "are for files"),
        ("r --idle 1s", "goes with --follow"),
        ("r --follow --idle soon", "--idle"),
        ("r --follow --idle 0.1s", "no run called r began"),
    ],
)
def test_bad_input_exits_2_with_its_cause(ledger, args, cause):
    saved(samples.tau(), {"traj": 1})
    assert cause in analyze(*args.split(), exit=2)


def test_follow_waits_for_the_run_reports_as_steps_arrive_and_stops_on_ctrl_c(sidecar):
    command = [sys.executable, "-m", "auditable_sdk", "--dir", sidecar.dir, "analyze", "r", "--follow", "--json"]
    process = support.spawn(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert "waiting" in process.stderr.readline()

    def wait_for(state, in_progress):
        updates = map(json.loads, iter(process.stdout.readline, ""))
        return next(update for update in updates if (update["state"], update["in_progress"]) == (state, in_progress))

    with audit.run("r"):
        with audit.step("write") as step:
            wait_for("no_score:single_decision", True)
            step.writes("a")
        with audit.step("read") as step:
            wait_for("no_score:low_coverage", True)
            step.reads("a")
            wait_for("scored", True)
    assert wait_for("scored", False)["keystone"]["name"] == "write"
    process.send_signal(signal.SIGINT)
    support.finish(process)


def test_follow_prints_each_finding_once_and_ends_when_idle(payments):
    with audit.run("r"):
        payments.pay("ops", "1", Decimal(5))
    assert analyze("r", "--follow", "--idle", "0.3s", "--fail-on", "warning", exit=1).count("blind_write") == 1

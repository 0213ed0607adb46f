import csv
import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_sdk.report.export import records
from auditable_sdk.testing import throwaway_ledger
from support import ROOT, column, echo, finish, opening_records, python, spawn, wait_until
from support.exporting import export, pay_an_invoice


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def sheet(name):
    return list(csv.DictReader(io.StringIO(Path(name).read_bytes().decode("utf-8-sig"), newline="")))


def seqs(name):
    return [int(row["seq"]) for row in (sheet(name) if name.endswith("csv") else lines(Path(name).read_text()))]


def every_seq():
    return column("select seq from records order by seq")


def test_each_record_is_a_line_and_payloads_stay_home_unless_asked_for(payments):
    pay_an_invoice(payments, amount="2083.20")
    text = export()
    rows = lines(text)
    assert [row["record_id"] for row in rows] == column("select record_id from records order by seq")
    said = [[row[name] for name in ("kind", "name", "gate", "action_status", "verdict", "agent")] for row in rows]
    assert ["action", "pay", "pay", "running", "ALLOW", "payables"] in said
    assert ["outcome", "pay", "pay", "committed", None, "payables"] in said
    assert [secret for secret in ("2083.2", "pay/4471", "budget/ops", "it is due") if secret in text] == []

    (action,) = [row for row in lines(export("--payloads")) if row["kind"] == "action"]
    assert action["args"] == {"team": "ops", "invoice": "4471", "amount": "2083.20"}
    assert (action["key"], action["cost"], action["reads"]) == ("pay/4471", 2083.2, ["budget/ops"])
    assert action["reason"].startswith("2083.20 asked") and "snapshot" in action["states"]


def test_one_run_can_be_exported_alone(payments):
    pay_an_invoice(payments, "1", "5")
    pay_an_invoice(payments, "2", "5")
    rows = lines(export("--run", "invoice-2"))
    assert {row["run_id"] for row in rows} == {"invoice-2"} and 2 * len(rows) + opening_records() == len(every_seq())
    assert "no run is called invoice-3" in export("--run", "invoice-3", exit=2)


def test_odd_values_survive_and_no_control_code_reaches_a_terminal(ledger):
    text = "\x1b[2J\x9b\u2028\u202e 预算"
    for value in text, 2**64 + 1, float("nan"), b"\xff", "\ud800":
        echo(value)
    for format in "jsonl", "csv":
        assert export("--payloads", "--format", format).replace("\n", "").isprintable()
    results = [row["result"] for row in lines(export("--payloads"))[opening_records() :]]
    assert results == [json.loads(result) for result in column("select result from steps order by seq")]
    assert results[0] == text


def test_a_spreadsheet_neither_runs_nor_converts_a_cell(ledger):
    risky = ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\t=1", "\r=1", "\n=1", "\uff1d1", "'quoted", "#N/A"]
    risky += ["007", "1e5", "12345678901234567890", "3/4", "2026-01-02", "Mar-1", "10:30 pm", "50%", "TRUE"]
    plain = ["invoice-7", 'a,"b"\r\nc', "预算", "may", "e"]
    for name in risky + plain:
        with audit.run(name):
            pass
    export("-o", "Runs.CSV")
    assert Path("Runs.CSV").read_bytes().startswith(b"\xef\xbb\xbfseq,at,")
    names = [row["run_id"] for row in sheet("Runs.CSV") if row["kind"] == "run"]
    assert names == [f"'{name}" for name in risky] + plain


def test_a_cell_too_long_for_excel_is_cut(ledger):
    echo(["\N{ROCKET}" * 1000] * 20)
    export("--payloads", "-o", "long.csv")
    cell = sheet("long.csv")[-1]["result"]
    assert cell.endswith("[cut]") and 60_000 < len(cell.encode("utf-16-le")) < 2 * 32_767


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_cursor_resumes_across_pages_and_rotation(ledger, monkeypatch, name):
    monkeypatch.setattr(records, "_PAGE_RECORDS", 3)
    for count in 7, 0, 4:
        for _ in range(count):
            echo(1)
        export("-o", name, "--cursor", "at")
        assert seqs(name) == every_seq()
    assert {os.stat(path).st_mode & 0o777 for path in (name, "at")} == {0o600}
    os.rename(name, "rotated")
    echo(2)
    export("-o", name, "--cursor", "at")
    assert seqs(name) == every_seq()[-1:]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_export_killed_halfway_through_a_line_writes_each_record_once(sidecar, name):
    for number in range(5):
        echo(number)
    audit.flush()
    dying = """
        from auditable_sdk.cli import main
        from auditable_sdk.report.export import files
        def tear(_):
            os.truncate(sys.argv[1], os.path.getsize(sys.argv[1]) - 40)
            os.kill(os.getpid(), signal.SIGKILL)
        files.sync_directory = tear
        main(["export", "-o", sys.argv[1], "--cursor", "at"])
    """
    python(dying, name, exit=-signal.SIGKILL)
    echo(5)
    export("-o", name, "--cursor", "at")
    assert seqs(name) == every_seq()


def test_following_picks_up_new_records_and_resumes_after_a_stop(sidecar):
    for _ in range(2):
        echo("before")
        follower = spawn([sys.executable, "-m", "auditable_sdk", "export", "--follow", "-o", "out.jsonl"])
        assert "The cursor is out.jsonl.cursor" in follower.stderr.readline()
        assert "another export is using" in export("--follow", "-o", "out.jsonl", exit=2)
        echo("during")
        wait_until(
            lambda: os.path.exists("out.jsonl") and Path("out.jsonl").read_text().count("\n") == len(every_seq())
        )
        follower.terminate()
        finish(follower)
    assert seqs("out.jsonl") == [*range(opening_records() + 4)]


def test_a_cursor_fits_one_ledger_and_one_export(ledger):
    echo(1)
    export("--cursor", "at")
    saved = Path("at").read_bytes()
    assert "cursor of another export" in export("--cursor", "at", "--format", "csv", exit=2)
    with throwaway_ledger():
        echo(1)
        assert "it is another ledger, or an older copy" in export("--cursor", "at", exit=2)
    assert Path("at").read_bytes() == saved
    for encoding in "utf-8-sig", "utf-16":
        Path("at").write_bytes(saved.decode().replace("\n", "\r\n\r\n").encode(encoding))
        assert export("--cursor", "at") == ""


@pytest.mark.parametrize("content", [b"notes", b"\xff", b"[" * 100_000, b'{"export": "jsonl", "seq": 1e99}', b"{}"])
def test_a_file_that_is_no_cursor_is_left_alone(ledger, content):
    echo(1)
    Path("at").write_bytes(content)
    assert "is not a cursor" in export("--cursor", "at", exit=2)
    assert Path("at").read_bytes() == content


def test_mistakes_destroy_nothing(ledger):
    assert "there is no ledger" in export(exit=2)
    echo(1)
    audit.flush()
    Path("mine.jsonl").write_text("mine\n")
    Path("link").symlink_to(ledger.dir / "ledger.db")
    for arguments, message in [
        (["-o", "mine.jsonl", "--cursor", "new"], "is not empty"),
        (["-o", "mine.jsonl", "--cursor", "mine.jsonl"], "file of its own"),
        (["-o", "link"], "the ledger's own files"),
        (["-o", ledger.dir / "signing.key"], "the ledger's own files"),
        (["-o", "missing/out.csv"], "there is no directory"),
        (["-o", "mine.jsonl", "--format", "otlp"], "one or the other"),
    ]:
        assert message in export(*arguments, exit=2)
    assert Path("mine.jsonl").read_text() == "mine\n"
    export("-o", "/dev/null")
    assert Path("/dev/null").is_char_device()
    assert "to /dev/full failed: No space left" in export("-o", "/dev/full", "--cursor", "full", exit=1)
    assert not Path("full").exists()


def test_a_ledger_of_the_first_format_exports(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    with throwaway_ledger(tmp_path / "old"):
        assert [row["seq"] for row in lines(export("--payloads"))] == every_seq()

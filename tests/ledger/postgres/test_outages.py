"""Commands that run for weeks must outlast the database's restarts."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import finish, spawn, wait_until
from support.postgres import execute

CALL = """
with audit.run("day"):
    audit.tool(lambda text: text, name="note")(sys.argv[1])
audit.flush()
"""


@pytest.fixture
def writer(new_host):
    host = new_host()
    host.run(CALL, "before")
    return host


def command(host, *args):
    return spawn([sys.executable, "-m", "auditable_sdk", *args], env=os.environ | host.env)


def test_export_goes_on_from_where_it_was(writer, new_host):
    host, file = new_host(), Path("out.jsonl")
    follower = command(host, "export", "--follow", "--payloads", "-o", file)
    assert "Following" in follower.stderr.readline()
    wait_until(lambda: file.exists() and "before" in file.read_text())
    host.link.is_up = False
    assert "Trying again" in follower.stderr.readline()
    writer.run(CALL, "during")
    host.link.is_up = True
    assert "the ledger is back" in follower.stderr.readline()
    wait_until(lambda: file.read_text().count("\n") >= execute(host.url, "select count(*) from records")[0][0])
    seqs = [json.loads(line)["seq"] for line in file.read_text().splitlines()]
    assert seqs == [*range(len(seqs))] and "during" in file.read_text()


def test_analysis_goes_on_but_does_not_take_an_outage_for_a_quiet_run(writer, new_host):
    host = new_host()
    patient, hasty = (command(host, "analyze", "day", "--follow", *idle) for idle in ([], ["--idle", "2s"]))
    assert "1 step" in patient.stdout.readline() and "1 step" in hasty.stdout.readline()
    host.link.is_up = False
    finish(hasty, 1)
    writer.run(CALL, "during")
    host.link.is_up = True
    assert "2 steps" in patient.stdout.readline()


def test_watcher_that_starts_during_an_outage_waits_for_its_end(writer, new_host):
    host = new_host()
    host.link.is_up = False
    Path("gates.py").write_text("")
    watcher = command(host, "sweep", "gates.py", "--every", "0.1s")
    assert "Sweeping" in watcher.stderr.readline() and "cannot be reached" in watcher.stderr.readline()
    host.link.is_up = True
    assert any("the ledger is available" in line for line in watcher.stderr)

"""Only a run's own host can see its process die, unless that host falls silent."""

import pytest

import auditable_sdk as audit
import support
from support import column

IN_A_RUN = """
    with audit.run("r"):
        audit.flush()
        print("in", flush=True)
        input()
    audit.flush()
"""


def status():
    audit.flush()
    return column("select status from runs where run_id = 'r'")[0]


@pytest.fixture
def elsewhere(ledger, new_host):
    support.echo(1)
    host = new_host()
    process = host.start(IN_A_RUN)
    assert process.stdout.readline() == "in\n"
    assert status() == "running"
    return host, process


def test_own_host_notices_the_death(elsewhere):
    elsewhere[1].kill()
    support.wait_until(lambda: status() != "running")
    assert status() == "interrupted"
    support.verified()


def test_run_of_a_silent_host_is_interrupted_until_it_says_otherwise(elsewhere):
    host, process = elsewhere
    host.vanish()
    assert status() == "interrupted"
    host.link.is_up = True
    process.communicate("\n")
    assert status() == "ok"
    support.verified()

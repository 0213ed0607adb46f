"""Gates fail closed with the cause, tools still return, and nothing acknowledged is lost."""

import os
import resource
import subprocess
from decimal import Decimal

import pytest

import auditable_sdk as audit
from auditable_sdk.testing import throwaway_ledger
from support import cli, client, column, echo, python, statuses, stop_ledger, verified


def mount(*arguments):
    return subprocess.run(["mount", *map(str, arguments)], capture_output=True).returncode == 0


@pytest.fixture
def small_disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    if os.geteuid() != 0 or not mount("-t", "tmpfs", "-o", "size=4m", "tmpfs", path):
        pytest.skip("a real full or read-only disk needs leave to mount a tmpfs")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def sidecar(request, tmp_path):
    parent = request.getfixturevalue("small_disk") if "small_disk" in request.fixturenames else tmp_path
    with throwaway_ledger(parent / "ledger", mode="sidecar") as made:
        yield made


def assert_fails_closed(payments, funds, cause):
    with pytest.raises(audit.LedgerUnavailable, match=cause):
        payments.pay("ops", "2", Decimal(1))
    assert [echo(n) for n in range(50)] == list(range(50)) and funds.paid() == ["1"]


def assert_nothing_was_lost(payments, funds):
    for invoice in "12":
        payments.pay("ops", invoice, Decimal(1))
    assert funds.paid() == ["1", "2"] and statuses().count("committed") == 2
    assert column("select result from steps where name = 'echo' order by seq") == [str(n) for n in range(50)]
    assert verified().gaps == []


@pytest.mark.parametrize("restarted", [False, True])
def test_a_full_disk(sidecar, small_disk, payments, funds, restarted):
    payments.pay("ops", "1", Decimal(1))
    if restarted:
        stop_ledger()
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(5 << 20))
    assert_fails_closed(payments, funds, "full|No space")
    (small_disk / "filler").unlink()
    assert_nothing_was_lost(payments, funds)


def test_a_read_only_disk(sidecar, small_disk, payments, funds):
    python("import payments; payments.pay('ops', '1', Decimal(1))")
    stop_ledger()
    assert mount("-o", "remount,ro", small_disk)
    assert "OK: 3 records" in cli("verify")
    assert_fails_closed(payments, funds, "Read-only file system")
    assert statuses() == ["committed"]
    assert mount("-o", "remount,rw", small_disk)
    assert_nothing_was_lost(payments, funds)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process, as only Linux can")
@pytest.mark.sqlite_only
def test_a_sidecar_whose_writes_fail(sidecar, payments, funds):
    payments.pay("ops", "1", Decimal(1))
    pid = client().status().pid
    soft, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, hard))
    assert_fails_closed(payments, funds, "ledger.db cannot be written")
    assert "cannot be written" in cli("ledger", "status", exit=1)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (soft, hard))
    assert_nothing_was_lost(payments, funds)


@pytest.mark.parametrize("start", [0, 4096])
@pytest.mark.sqlite_only
def test_a_corrupt_database(sidecar, payments, funds, start):
    payments.pay("ops", "1", Decimal(1))
    stop_ledger()
    path = sidecar.dir / "ledger.db"
    backup = path.read_bytes()
    path.write_bytes(backup[:start] + b"\xa5" * (len(backup) - start))
    assert_fails_closed(payments, funds, "malformed|not a database")
    assert "FAILED" in cli("verify", exit=1)
    stop_ledger()
    path.write_bytes(backup)
    assert_nothing_was_lost(payments, funds)

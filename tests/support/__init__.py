"""All that the tests share. This module has real processes and real files, for tests to drive.

The soak, the benchmarks and child processes import it too, so it loads pytest only to skip or fail a test.
"""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import auditable_sdk as audit

from . import forks

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SHARED = ROOT.parent / "shared"

PREAMBLE = f"""\
import os, signal, sys, time
from decimal import Decimal
sys.path.insert(0, {str(EXAMPLES)!r})
import auditable_sdk as audit
from auditable_ledger import faults

def die_at(point):
    faults.handler = lambda name: name == point and os.kill(os.getpid(), signal.SIGKILL)
"""

started = []  # every process that a test starts; conftest.py ends the survivors


def shared(name):
    import pytest

    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is not beside this checkout")
    return SHARED / name


def optional(module):
    import pytest

    return pytest.importorskip(module, reason=f"{module} is not in the dev extra: it brings some thirty packages")


def program(name):
    return shutil.which(name) or missing(name)


def missing(name):
    import pytest

    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed, and CI must have it")
    pytest.skip(f"{name} is not installed")


def start(code, *args, **options):
    """Start Python on `code`, after PREAMBLE."""
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code), *map(str, args)]
    return spawn(command, **options)


def spawn(command, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen(command, text=True, **pipes | options)
    started.append(process)
    return process


def finish(process, code=0):
    out, err = process.communicate(timeout=120)
    assert process.returncode == code, f"exit {process.returncode}\n{out}\n{err}"
    return out


def python(code, *args, exit=0, **options):
    return finish(start(code, *args, **options), exit)


def cli(*args, exit=0, **options):
    """Run the command in a process of its own. Returns its output, then its errors."""
    done = forks.run("-m", "auditable_sdk", *args, **options)
    assert done.returncode == exit and "Traceback" not in done.stderr, f"{done.returncode} {done.stdout}{done.stderr}"
    return done.stdout if "--json" in args and done.stdout else done.stdout + done.stderr


def cli_json(*args, **options):
    return json.loads(cli(*args, "--json", **options))


def column(sql, *params):
    return [next(iter(row.values())) for row in audit.query(sql, params)]


def statuses():
    return column("select status from actions order by seq")


def open_reviews():
    return column("select reason from reviews where decision is null order by seq")


def allow(state, action):
    return True, "fine"


def deny(state, action):
    return False, "never"


def client():
    from auditable_sdk._config import settings

    return settings.client()


def opening_records():
    """How many a new ledger has before the first call's: a fleet also registers its first host."""
    return 3 if fleet_url() else 1


def verified():
    from auditable_ledger.audit.verify import verify

    audit.flush()
    return verify(client().directory)


def stop_ledger():
    client().close()
    client().stop()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def kill_sidecar():
    """SIGKILL the sidecar of this test's ledger."""
    status = client().status()
    assert status.mode == "sidecar"
    os.kill(status.pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(status.pid))
    return status.pid


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def database(ledger):
    """A connection of the kind that the ledger forbids: a second one that can write."""
    if url := fleet_url():
        from support import postgres

        with postgres.intruder(url) as db:
            yield db
    else:
        with contextlib.closing(sqlite3.connect(ledger.dir / "ledger.db", isolation_level=None)) as db:
            yield db


def fleet_url():
    """Where this test's ledger is, if it is in PostgreSQL."""
    return url if (url := os.environ.get("AUDITABLE_STORE", "")).startswith("postgres") else None


def all_bytes(directory):
    """And, in a fleet, every row of every table."""
    found = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != "leases")
    if url := fleet_url():
        from support import postgres

        found += postgres.all_rows(url).encode()
    return found


@audit.tool
def echo(value):
    return value


def needs_approval(state, action):
    if not action.approved_by:
        raise audit.ReplayUndecidable("ask")
    return True, ""

import contextlib
import gc
import os
import runpy
import signal
import sys
import tempfile
import types
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import bank
import support
from auditable_sdk.testing import throwaway_ledger
from support import forks

pytest_plugins = ["pytester"]

os.environ.update(
    AUDITABLE_DIR=".auditable",  # in a scratch folder. By default, the tests' ledger would be in the repository
    AUDITABLE_STORE="",
    AUDITABLE_EXPECT="",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_TESTING="true",
    CREWAI_TRACING_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    PYTEST_ADDOPTS="-p no:langsmith_plugin",  # for the tests that start pytest: it takes a second to import
)

# A killed process loses nothing that is in memory, so no test needs the disk that every commit would wait for.
if "TMPDIR" not in os.environ and os.access(MEMORY := "/dev/shm", os.W_OK):
    room = os.statvfs(MEMORY)
    if room.f_bavail * room.f_frsize > 4 << 30 and not room.f_flag & os.ST_NOEXEC:
        tempfile.tempdir = MEMORY

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of our modules are loaded, which would undo the seed.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--store", choices=["sqlite", "postgres"], default="sqlite", help="where test ledgers are kept")
    parser.addoption("--brief", action="store_true", help="leave out tests that are slow, or need a sidecar or browser")


def would_repeat(item):
    """It uses no ledger, or makes its own, so the store is nothing to it."""
    return "store" not in item.fixturenames and item.path.parent.name != "postgres"


def is_costly(item):
    either = item.callspec.params.get("either") if hasattr(item, "callspec") else None
    return item.get_closest_marker("slow") or {"sidecar", "browser"} & {either, *item.fixturenames}


def is_extended(item):
    needs = {"postgres_server", "browser"} & {*item.fixturenames}
    return needs or item.get_closest_marker("in_a_fleet") or item.path.parent.name == "postgres"


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    for item in filter(is_extended, items):
        item.add_marker("extended")
    on_postgres, brief = config.getoption("store") == "postgres", config.getoption("brief")
    left_out = {item for item in items if (on_postgres and would_repeat(item)) or (brief and is_costly(item))}
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if on_postgres and item.get_closest_marker("sqlite_only"):
            item.add_marker(pytest.mark.skip(reason="sqlite_only: it is about SQLite's files"))


def pytest_collection_finish():
    gc.freeze()  # the frameworks are loaded by now, and every full collection would walk all their objects


@pytest.fixture(autouse=True, scope="module")
def _freeze_late_imports():
    """The same for a framework that a test imports."""
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 100:
        gc.collect()
        gc.freeze()


def end_survivors():
    while support.started:
        process = support.started.pop()
        if process.poll() is None:
            process.kill()
        with process:
            pass


def end_sidecars(folder):
    """A sidecar is nobody's child. Its pid is in its ledger's directory, which its command names."""
    for path in folder.rglob("writer.lock"):
        with contextlib.suppress(OSError, ValueError):
            pid = int(path.read_text())
            if os.fsencode(path.parent) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture(autouse=True, scope="session")
def _out_of_the_repository(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("session")):
        yield
    forks.stop()
    end_sidecars(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def _tidy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stray = support.ROOT / ".auditable"
    was_there = os.path.lexists(stray)
    yield
    end_survivors()
    end_sidecars(tmp_path)
    assert was_there or not os.path.lexists(stray), "the test started a ledger in the repository"


@pytest.fixture(scope="session")
def postgres_server():
    from support import postgres

    if not postgres.programs():
        support.missing("PostgreSQL")
    with postgres.Server("fsync=off", "max_connections=200") as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.schema() as url:
        yield url


@pytest.fixture
def store(request):
    in_a_fleet = request.config.getoption("store") == "postgres" or request.node.get_closest_marker("in_a_fleet")
    return request.getfixturevalue("postgres_url") if in_a_fleet else "sqlite"


@pytest.fixture
def ledger(store):
    with throwaway_ledger(store=store) as made:
        yield made


@pytest.fixture
def sidecar(tmp_path, store):
    """Like the `ledger` fixture, but written by a real separate process."""
    with throwaway_ledger(tmp_path / "ledger", mode="sidecar", store=store) as made:
        yield made
        end_survivors()


@pytest.fixture
def funds(tmp_path, monkeypatch):
    """The example bank, with 3000 in the ops budget."""
    monkeypatch.setenv("BANK", str(tmp_path / "bank.db"))
    bank.transfer("grant", "ops", Decimal(3000))

    def transfers(kind):
        with bank.transaction() as db:
            return [row[0] for row in db.execute("select invoice from transfers where kind = ? order by id", [kind])]

    return types.SimpleNamespace(
        left=lambda team="ops": bank.remaining(team),
        cut=lambda amount, team="ops": bank.transfer("cut", team, -Decimal(amount)),
        paid=lambda: transfers("payment"),
        refunded=lambda: transfers("refund"),
    )


@pytest.fixture
def payments(request, funds, store):
    """The example's tools, on the `sidecar` ledger if the test has one."""
    request.getfixturevalue("sidecar" if "sidecar" in request.fixturenames else "ledger")
    return types.SimpleNamespace(**runpy.run_path(str(support.EXAMPLES / "payments.py")))


@pytest.fixture(params=["sidecar", "ledger"])
def either(request, store):
    return request.getfixturevalue(request.param)

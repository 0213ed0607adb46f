import os
import shutil
import signal
import stat
import sys
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_ledger.ipc import transport
from auditable_sdk.testing import throwaway_ledger
from support import (
    allow,
    cli,
    cli_json,
    client,
    column,
    database,
    echo,
    finish,
    is_alive,
    kill_sidecar,
    opening_records,
    python,
    spawn,
    start,
    verified,
    wait_until,
)

linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")

ONE_CALL = """
audit.tool(lambda n: n)(1)
audit.flush()
"""


def sidecars_of(directory):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if os.fsencode(directory) in (entry / "cmdline").read_bytes().split(b"\0") and is_alive(entry.name):
                found.append(int(entry.name))
        except OSError:
            pass
    return found


def test_the_first_record_starts_a_private_separate_process(sidecar):
    assert not sidecar.dir.exists()
    echo(1)
    wait_until(lambda: (sidecar.dir / "checkpoint").exists())
    status = cli_json("ledger", "status")
    assert status["running"] and status["pid"] != os.getpid() and os.getsid(status["pid"]) != os.getsid(0)
    assert stat.S_IMODE(sidecar.dir.stat().st_mode) == 0o700
    assert [path.name for path in sidecar.dir.rglob("*") if path.stat().st_mode & 0o077] == []


def test_records_reach_the_database_with_no_flush(sidecar):
    python("audit.tool(lambda: 1)(); os._exit(0)")

    def count():
        with database(sidecar) as db:
            return db.execute("select count(*) from records").fetchone()[0]

    wait_until(lambda: (sidecar.dir / "checkpoint").exists() and count() == opening_records() + 1)


def test_stop_returns_once_it_has_gone(sidecar):
    python(ONE_CALL)
    pid = cli_json("ledger", "status")["pid"]
    assert "Stopped" in cli("ledger", "stop")
    assert not is_alive(pid) and not (sidecar.dir / "ledger.sock").exists()
    assert cli_json("ledger", "status") | {"dir": ""} == {"running": False, "pid": None, "dir": "", "spool_files": 0}
    assert "not running" in cli("ledger", "stop")


def test_it_exits_when_idle_and_comes_back_for_a_client_that_stayed(sidecar):
    audit.configure(idle_timeout=0.5)
    echo(1)
    audit.flush()
    pid = client().status().pid
    wait_until(lambda: not is_alive(pid))
    echo(2)
    assert wait_until(client().status).pid != pid
    assert column("select result from steps order by seq") == ["1", "2"]


def test_it_exits_when_its_directory_is_deleted_and_the_client_starts_no_other(sidecar):
    gated = audit.gate(policy=allow, key="once")(lambda: "done")
    echo(1)
    gated()
    pid = client().status().pid
    shutil.rmtree(sidecar.dir)
    wait_until(lambda: not is_alive(pid))
    with pytest.raises(audit.LedgerUnavailable, match="deleted or moved"):
        gated()
    assert echo(2) == 2 and not sidecar.dir.exists()


@linux
def test_it_holds_none_of_its_parents_pipes(sidecar):
    reading, writing = os.pipe()
    agent = start(f"os.set_inheritable({writing}, True)" + ONE_CALL, pass_fds=[writing])
    os.close(writing)
    finish(agent)  # returns only when the standard streams close
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""
    pid = client().status().pid
    assert not [link for link in Path(f"/proc/{pid}/fd").iterdir() if "pipe:" in os.readlink(link)]
    assert os.readlink(f"/proc/{pid}/cwd") == "/"


def test_a_daemon_with_closed_streams_can_start_it(sidecar):
    python("os.closerange(0, 3)" + ONE_CALL + "os._exit(0)")
    assert column("select count(*) from steps") == [1]


@pytest.mark.parametrize("descriptors", ["/proc/self/fd", "/nowhere"])
@pytest.mark.parametrize("mode", ["sidecar", "embedded"])
def test_a_path_too_long_for_a_socket_name(tmp_path, monkeypatch, mode, descriptors):
    monkeypatch.setattr("auditable_ledger.system.DESCRIPTORS", descriptors)
    with throwaway_ledger(tmp_path / ("long é ?#%41 " * 15) / ("x" * 200), mode=mode) as ledger:
        assert audit.gate(policy=allow)(lambda: 7)() == 7
        assert (ledger.dir / "ledger.sock").is_socket()
        assert verified().records == 3


def test_it_never_imports_from_the_working_directory(sidecar, tmp_path):
    python(
        """
for name in "auditable_ledger", "cryptography", "msgspec", "selectors", "sqlite3", "sitecustomize":
    open(name + ".py", "w").write("raise SystemExit('imported from the working directory')")
sys.path.remove("")
os.environ["PYTHONPATH"] = os.getcwd()
"""
        + ONE_CALL
    )
    assert (sidecar.dir / "sidecar.log").read_text() == ""
    assert column("select count(*) from steps") == [1]


@linux
def test_eight_processes_create_one_ledger_while_a_reader_verifies(sidecar):
    code = """
    work = audit.tool(lambda who, n: n)
    gated = audit.gate(policy=lambda state, action: (True, ""))(lambda: None)
    input()
    for n in range(300):
        work(sys.argv[1], n)
        if n % 30 == 0:
            gated()
    """
    agents = [start(code, who) for who in range(8)]
    for agent in agents:
        agent.stdin.write("\n")
        agent.stdin.flush()
    wait_until(client().directory.holds_ledger)
    sizes = [verified().records]
    while any(agent.poll() is None for agent in agents):
        sizes.append(verified().records)
    for agent in agents:
        finish(agent)
    assert sizes == sorted(sizes) and verified().records == opening_records() + 8 * (300 + 20)
    assert column("select count(distinct args) from steps where action_id is null") == [2400]
    assert len(sidecars_of(sidecar.dir)) == 1


def test_serve_runs_in_the_foreground_and_only_once(sidecar):
    server = spawn([sys.executable, "-m", "auditable_sdk", "ledger", "serve"])
    assert "Serving" in server.stderr.readline()
    assert "already serves" in cli("ledger", "serve", exit=1)
    echo(1)
    assert client().status().pid == server.pid
    server.send_signal(signal.SIGTERM)
    finish(server)
    with database(sidecar) as db:
        assert db.execute("select count(*) from steps").fetchone() == (1,)


def test_a_client_never_loads_the_signing_key(sidecar):
    code = """
    opened = []
    sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
    audit.gate(policy=lambda state, action: (True, ""))(lambda: None)()
    audit.query("select 1")
    print([path for path in opened if "signing" in path], len(opened) > 0)
    """
    assert python(code) == "[] True\n"


def test_malformed_requests_are_answered_and_serving_goes_on(sidecar):
    echo(1)
    audit.flush()
    pid = client().status().pid
    for data in b"", b"\xff", b"[" * 100_000, b'{"version":1,"operation":{"type":"Append"}}':
        with transport.connect(client().directory) as connection:
            connection.settimeout(30)
            connection.sendall(transport.framed(data))
            assert b"malformed" in transport.receive(connection, bytearray())
    assert client().status().pid == pid


def test_the_directory_is_resolved_once(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AUDITABLE")}
    code = """
    call = audit.tool(lambda: 1)
    call()
    os.mkdir("elsewhere"); os.chdir("elsewhere")
    os.environ["AUDITABLE_DIR"] = "another"
    audit.configure(idle_timeout=5)
    call()
    print(audit.query("select count(*) as n from steps"), os.listdir())
    """
    assert python(code, env=environment | {"AUDITABLE_MODE": " Embedded"}) == "[{'n': 2}] []\n"
    assert (tmp_path / ".auditable" / "ledger.db").exists()


@linux
def test_embedded_mode_starts_no_process_and_leaves_all_durable_at_exit(ledger):
    code = """
    sys.addaudithook(lambda event, args: event in ("subprocess.Popen", "os.fork") and os._exit(9))
    audit.gate(policy=lambda state, action: (True, ""))(lambda: None)()
    audit.tool(lambda: 1)()
    """
    python(code)
    with database(ledger) as db:
        assert db.execute("select count(*) from steps").fetchone() == (2,)
    assert not (ledger.dir / "ledger.sock").exists() and sidecars_of(ledger.dir) == []


def test_an_unknown_mode_refuses_gates_and_spares_tools(sidecar):
    code = """
    print(audit.tool(lambda: 5)())
    try:
        audit.gate(policy=lambda state, action: (True, ""))(print)("ran")
    except audit.LedgerUnavailable as error:
        print(error.reason)
    """
    out = python(code, env=os.environ | {"AUDITABLE_MODE": "embeded"})
    assert out == "5\nAUDITABLE_MODE is 'embeded'. Set it to sidecar or embedded.\n"
    assert column("select status from steps order by seq") == ["ok", "refused"]


def test_a_killed_sidecar_is_replaced_without_a_stale_socket_getting_in_the_way(sidecar):
    gated = audit.gate(policy=allow)(lambda: "ran")
    gated()
    pid = kill_sidecar()
    assert (sidecar.dir / "ledger.sock").exists()
    assert gated() == "ran" and client().status().pid != pid

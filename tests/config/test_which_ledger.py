"""Every process of a program finds one ledger, and a gate refuses any other."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

import auditable_sdk as audit
import support
from auditable_sdk.testing import throwaway_ledger
from support import allow, client, column, echo, forks, stop_ledger

GATE = """
import auditable_sdk as audit
@audit.gate(policy=lambda state, action: (True, ""), key="pay/{invoice}", name=__file__ if NAMED else "pay")
def pay(invoice): print("PAID")
"""
CALL = """
try:
    pay("1")
except audit.LedgerUnavailable as error:
    print(error.reason)
"""
PAY = GATE.replace("__file__ if NAMED else ", "")
NEW = "auditable: started a new ledger in {}\n"


@pytest.fixture
def run(tmp_path):
    """Runs Python in a folder of the test's, with no setting but embedded mode. Gives its output and its errors."""
    (tmp_path / "home").mkdir()

    def run(*args, cwd="home", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AUDITABLE_")}
        environment |= {"AUDITABLE_MODE": "embedded", "HOME": str(tmp_path / "home")}
        environment |= {name: str(value) for name, value in variables.items()}
        (tmp_path / cwd).mkdir(parents=True, exist_ok=True)
        done = forks.run(*args, cwd=tmp_path / cwd, env=environment)
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout, done.stderr

    return run


def write(name, text=""):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def ledgers():
    return sorted(str(path.parent) for path in Path().rglob(".auditable") if not path.is_symlink())


@pytest.mark.parametrize(("marker", "root"), [("pyproject.toml", "app"), (".git/HEAD", "app"), ("notes", "app/jobs")])
def test_a_script_has_one_ledger_from_any_directory_and_announces_it_once(run, tmp_path, marker, root):
    write(f"app/{marker}")
    script = write("app/jobs/pay.py", PAY + CALL)
    assert run(script) == ("PAID\n", NEW.format(tmp_path / root / ".auditable"))
    assert run("pay.py", cwd="app/jobs") == run(script, cwd="app") == ("", "")
    assert ledgers() == [root]


def test_a_package_with_no_marker_has_its_ledger_beside_it(run, tmp_path):
    module = write("app/tools/pay.py", PAY + CALL)
    assert run(write("app/main.py", "import tools.pay"))[0] == "PAID\n"
    assert run(module) == ("", "") and ledgers() == ["app"]


def test_a_notebook_uses_the_project_of_its_working_directory(run):
    write("app/pyproject.toml")
    assert run("-c", PAY + CALL, cwd="app/notebooks")[0] == "PAID\n"
    assert run("-c", PAY + CALL, cwd="app") == ("", "") and ledgers() == ["app"]


def test_a_ledger_in_a_folder_that_is_anybodys_is_not_taken_for_the_projects(run):
    run("-c", PAY + CALL, cwd="tmp")
    Path("tmp").chmod(0o1777)
    assert run(write("tmp/mine/pay.py", PAY + CALL))[0] == "PAID\n"


def test_an_installed_gate_goes_by_the_script_that_uses_it(run):
    installed = write("env/site-packages/billing.py", PAY).parent
    script = write("app/main.py", "from billing import *" + CALL)
    assert [run(script, cwd=cwd, PYTHONPATH=installed)[0] for cwd in ("home", "app")] == ["PAID\n", ""]
    assert ledgers() == ["app"]


def test_an_installed_command_has_one_ledger_outside_its_installation(run, tmp_path):
    installed = write("env/site-packages/billing.py", PAY).parent
    # As in an environment that no project holds, which the one running these tests may not be.
    command = write("env/bin/billing", "import sys; sys.prefix = sys.base_prefix\nfrom billing import *" + CALL)
    assert [run(command, cwd=cwd, PYTHONPATH=installed)[0] for cwd in ("a", "b")] == ["PAID\n", ""]
    assert ledgers() == ["home/.local/state/auditable/billing"]


def test_an_installed_command_uses_the_project_that_holds_its_environment(run, tmp_path):
    write("app/pyproject.toml")
    installed = write("app/.venv/site-packages/billing.py", PAY).parent
    prefix = f"import sys; sys.prefix = {str(installed.parent)!r}\n"
    run(write("app/.venv/bin/billing", prefix + "from billing import *" + CALL), PYTHONPATH=installed)
    assert ledgers() == ["app"]


def test_a_query_or_a_run_before_the_first_gate_does_not_decide(run):
    library = write("billing/billing.py", PAY).parent
    early = "import auditable_sdk as audit\naudit.query('select 1')\nwith audit.run('r', agent='a'): pass\n"
    code = early + "audit.configure(timeout=20)\nfrom billing import *" + CALL
    assert [run("-c", code, cwd=cwd, PYTHONPATH=library)[0] for cwd in ("a", "b")] == ["PAID\n", ""]


def test_gates_of_two_projects_share_a_ledger_that_each_then_finds_alone(run):
    path = os.pathsep.join(str(write(f"{name}/{name}.py", "NAMED = 1" + GATE).parent) for name in ("one", "two"))
    assert run("-c", "import one\nfrom two import *" + CALL, PYTHONPATH=path)[0] == "PAID\n"
    assert run("-c", "from two import *" + CALL, PYTHONPATH=path) == ("", "") and ledgers() == ["one"]


@pytest.mark.parametrize("first", ["import one", "import one; one.pay('1')"])
def test_gates_of_two_projects_that_each_have_a_ledger_refuse(run, first):
    path = os.pathsep.join(str(write(f"{name}/{name}.py", "NAMED = 1" + GATE).parent) for name in ("one", "two"))
    for name in "one", "two":
        run("-c", f"from {name} import *" + CALL, PYTHONPATH=path)
    assert run("-c", f"{first}\nfrom two import *" + CALL, PYTHONPATH=path)[0].startswith("there are two ledgers")


def test_a_ledger_that_was_made_in_the_working_directory_stays_in_use_from_everywhere(run):
    script = write("app/pay.py", PAY + CALL)
    assert run(script, AUDITABLE_DIR=".auditable")[0] == "PAID\n"
    assert run(script) == run(script, cwd="elsewhere") == ("", "") and ledgers() == ["home"]
    assert "pay/1" in run("-m", "auditable_sdk", "sql", "select key from actions", cwd="app")[0]


def test_with_an_older_ledger_and_the_projects_a_gate_refuses_and_a_tool_runs(run, tmp_path):
    script = write("app/pay.py", PAY + "print(audit.tool(lambda: 5)())" + CALL)
    run(script, cwd="app")
    run(script, AUDITABLE_DIR=".auditable")
    out = run(script)[0]
    assert out.startswith("5\nthere are two ledgers") and str(tmp_path / "home") in out and "AUDITABLE_DIR" in out
    assert "two ledgers" in run("-m", "auditable_sdk", "sweep", script)[1]


def test_another_projects_ledger_in_the_working_directory_is_not_used(run):
    run(write("other/pay.py", PAY + CALL))
    assert run(write("app/pay.py", PAY + CALL), cwd="other")[0] == "PAID\n" and ledgers() == ["app", "other"]


@pytest.mark.parametrize("marker", ["pyproject.toml", "notes"])
def test_commands_find_the_ledger_from_a_subdirectory_or_by_the_module(run, marker):
    write(f"app/{marker}")
    module = write("app/billing.py", PAY)
    run("-c", "from billing import *" + CALL, cwd="app")
    assert "pay/1" in run("-m", "auditable_sdk", "sql", "select key from actions", cwd="app/docs/deep")[0]
    for cwd, name in ("app/docs", "billing"), ("home", module):
        assert "No action is watched" in "".join(run("-m", "auditable_sdk", "sweep", name, cwd=cwd))
    query = write("elsewhere/query.py", "import auditable_sdk as audit; print(audit.query('select key from actions'))")
    assert "pay/1" in run(query, cwd="app/docs")[0] and ledgers() == ["app"]


def test_the_examples_have_their_ledger_outside_the_repositorys_root(run):
    code = "import payments; from auditable_sdk._config import settings; print(settings.client().directory)"
    assert run("-c", code, PYTHONPATH=support.EXAMPLES)[0] == f"{support.EXAMPLES / '.auditable'}\n"


def test_a_missing_parent_refuses_gates_and_spares_tools(run):
    out, _ = run("-c", PAY + "print(audit.tool(lambda: 5)())" + CALL, AUDITABLE_DIR="volume/ledger")
    assert out.startswith("5\n") and "volume does not exist" in out and os.listdir("home") == []


def emptied(path):
    for file in path.iterdir():
        if not file.is_dir():
            file.unlink(missing_ok=True)


def replaced_by_an_earlier_copy(path):
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree("earlier", path)


def replaced_by_another_process(path):
    path.rename("archive")
    support.python("audit.tool(lambda: 1)(); audit.flush()", env=os.environ | {"AUDITABLE_MODE": "embedded"})


@pytest.mark.sqlite_only
@pytest.mark.parametrize("change", [shutil.rmtree, emptied, replaced_by_an_earlier_copy, replaced_by_another_process])
def test_a_gate_refuses_a_ledger_that_vanished_or_was_replaced_under_it(either, change):
    paid = []
    pay = audit.gate(policy=allow, key="pay/{invoice}", name="pay")(lambda invoice: paid.append(invoice))
    pay("0")
    client().stop()
    shutil.copytree(either.dir, "earlier")
    pay("1")
    client().stop()
    change(either.dir)
    for _ in range(2):
        with pytest.raises(audit.LedgerUnavailable, match="Put it back, or restart"):
            pay("1")
        assert echo(5) == 5
    client().close()
    assert paid == ["0", "1"]
    assert (either.dir / "ledger.db").exists() == (change not in (shutil.rmtree, emptied))


def test_an_outcome_that_has_no_ledger_to_go_to_is_in_doubt(sidecar):
    with pytest.raises(audit.ActionInDoubt):
        audit.gate(policy=allow)(lambda: sidecar.dir.rename("archive") and None)()
    Path("archive").rename(sidecar.dir)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.extended)])
def place(request, tmp_path):
    """Makes the settings of a new ledger."""

    def place(name):
        store = "sqlite"
        if request.param == "postgres":
            store = stack.enter_context(request.getfixturevalue("postgres_server").schema())
        return {"AUDITABLE_DIR": tmp_path / name, "AUDITABLE_STORE": store}

    with contextlib.ExitStack() as stack:
        yield place


def key(run, *options, **place):
    return run("-m", "auditable_sdk", "key", *options, **place)[0].strip()


def test_the_expected_ledger_is_used_through_a_rotation_and_no_other_is(run, place):
    ours, other, absent = place("ours"), place("other"), place("absent")
    assert "started a new ledger" in run("-c", PAY + CALL, **ours)[1]
    run("-c", PAY + CALL.replace('"1"', '"2"'), **other)
    before, after = key(run, **ours), key(run, "--rotate", **ours)
    assert before != after
    for expected in before, after:
        assert run("-c", PAY + CALL, AUDITABLE_EXPECT=expected, **ours) == ("", "")
    code = PAY + "print(audit.tool(lambda: 5)())" + CALL
    for wrong, holds in (other, "holds auditable/"), (absent, "holds none"):
        out = run("-c", code, AUDITABLE_EXPECT=before, **wrong)[0]
        assert out.startswith("5\nAUDITABLE_EXPECT names the ledger") and holds in out
    assert "there is no ledger" in run("-m", "auditable_sdk", "runs", **absent | {"AUDITABLE_DIR": "new"})[1]
    assert not Path("absent/checkpoint").exists()


def test_a_new_host_joins_only_the_expected_fleet(run, postgres_server):
    with postgres_server.schema() as ours, postgres_server.schema() as other:
        for name, url in ("a", ours), ("b", other):
            run("-c", PAY + CALL, AUDITABLE_DIR=name, AUDITABLE_STORE=url)
        expected = key(run, AUDITABLE_DIR="a", AUDITABLE_STORE=ours)
        code = PAY + "audit.tool(lambda: 5)()" + CALL
        assert run("-c", code, AUDITABLE_DIR="c", AUDITABLE_STORE=ours, AUDITABLE_EXPECT=expected) == ("", "")
        out = run("-c", code, AUDITABLE_DIR="d", AUDITABLE_STORE=other, AUDITABLE_EXPECT=expected)[0]
        assert "holds auditable/" in out and not Path("home/d/host.json").exists()


def test_the_expected_ledger_can_be_restored_where_it_is_absent(run, tmp_path):
    run("-c", PAY + CALL, AUDITABLE_DIR="old")
    run("-m", "auditable_sdk", "ledger", "backup", "backup", AUDITABLE_DIR="old")
    place = {"AUDITABLE_DIR": "new", "AUDITABLE_EXPECT": key(run, AUDITABLE_DIR="old")}
    assert run("-m", "auditable_sdk", "ledger", "restore", "backup", **place)[1] == ""
    run("-m", "auditable_sdk", "ledger", "recover", **place)
    assert run("-c", PAY + CALL, **place) == ("", "")


def test_expect_is_checked_whether_it_is_configured_or_inherited(run):
    with pytest.raises(ValueError, match="auditable key"):
        audit.configure(expect="prod")
    assert run("-c", PAY + CALL, AUDITABLE_EXPECT="prod")[0].startswith("AUDITABLE_EXPECT is not usable")
    run("-c", PAY + CALL, AUDITABLE_DIR="ours")
    configured = f"audit.configure(expect={key(run, AUDITABLE_DIR='ours')!r})"
    assert "holds none" in run("-c", PAY + configured + CALL)[0] and ledgers() == []


def test_a_throwaway_ledger_is_neither_announced_nor_expected(run, monkeypatch, capfd):
    run("-c", PAY + CALL, AUDITABLE_DIR="real")
    monkeypatch.setenv("AUDITABLE_EXPECT", expected := key(run, AUDITABLE_DIR="real"))
    with throwaway_ledger():
        child = support.start(f"audit.configure(expect={expected!r})" + PAY + CALL)
        assert child.communicate() == ("PAID\n", "")
        stop_ledger()
    with throwaway_ledger("deep/er/ledger"):
        audit.configure(expect=expected)
        audit.gate(policy=allow)(lambda: None)()
        assert column("select status from actions") == ["committed"]
    assert capfd.readouterr().err == ""

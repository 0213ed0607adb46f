"""How runs end: in this process, in several, and when one is killed."""

import asyncio
import contextlib
import os
import signal
import threading

import pytest

import auditable_sdk as audit
import support
from auditable_ledger import clock
from auditable_sdk._context import Frame
from auditable_sdk._tracing.hosted import Hosted
from auditable_sdk.evidence import erase
from support import allow, column, deny, echo, needs_approval

IN_A_RUN = """
    with audit.run("r"):
        audit.tool(print)("in", flush=True)
        input()
"""


@pytest.fixture(autouse=True)
def _verifies(request, store):
    request.getfixturevalue("sidecar" if "sidecar" in request.fixturenames else "ledger")
    yield
    support.verified()


def standing(run="r"):
    [row] = audit.query("select status, error, ended_at, started_at from runs where run_id = ?", [run])
    assert (row["ended_at"] is None) if row["status"] == "running" else row["ended_at"] >= row["started_at"]
    return row["status"], row["error"]


def statuses():
    return column("select status from runs order by seq")


def gated(policy, **options):
    return audit.gate(policy=policy, name=policy.__name__, **options)(lambda cents: "paid")


def entered(code=IN_A_RUN):
    process = support.start(code)
    assert process.stdout.readline() == "in\n"
    return process


def kill(process):
    process.kill()
    support.finish(process, -signal.SIGKILL)


@audit.tool
def fail(password="hunter2-hunter2"):
    raise KeyError(f"no such {password}")


def test_run_is_running_until_its_block_is_left():
    with audit.run("r"):
        with contextlib.suppress(KeyError):
            fail()
        assert standing() == ("running", None)
    assert standing() == ("ok", None)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("bad"), ("error", "ValueError: bad")),
        (SystemExit(0), ("ok", None)),
        (SystemExit(3), ("error", "SystemExit: 3")),
        (KeyboardInterrupt(), ("interrupted", "KeyboardInterrupt")),
        (audit.ActionBlocked("no"), ("error", "ActionBlocked: no")),
        (audit.ReviewRequired("ask"), ("paused", None)),
        (ExceptionGroup("tasks", [audit.ReviewRequired("ask")]), ("paused", None)),
    ],
)
def test_exception_says_how_the_run_ended(error, expected):
    with pytest.raises(type(error)), audit.run("r"):
        raise error
    assert standing() == expected


def test_cancelled_run_is_interrupted():
    async def work():
        async with audit.run("r"):
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(work())
    assert standing() == ("interrupted", "CancelledError")


def test_error_is_redacted():
    with pytest.raises(KeyError), audit.run("r"):
        fail()
    status, error = standing()
    assert status == "error" and error.startswith("KeyError") and "hunter2" not in error


@pytest.mark.parametrize("by", [{"runs": ["r"]}, {"texts": ["Ada Lovelace"]}, {"resources": ["customer/7"]}])
def test_error_goes_with_an_erasure(ledger, by):
    @audit.tool(reads="customer/{id}")
    def look_up(id):
        raise LookupError("Ada Lovelace has left")

    with pytest.raises(LookupError), audit.run("r"):
        look_up(7)
    if "runs" not in by:
        with pytest.raises(LookupError):
            look_up(7)
    assert "Ada Lovelace" in standing()[1]
    [(option, [value])] = by.items()
    erase(**{option[:-1]: value}, by="privacy")
    assert {(row["status"], row["error"]) for row in audit.query("select * from runs")} == {("error", None)}
    assert b"Lovelace" not in support.all_bytes(ledger.dir)


@pytest.mark.parametrize("flush", [audit.flush, lambda: None])
def test_run_that_is_entered_again_has_its_latest_outcome(flush):
    with pytest.raises(KeyError), audit.run("r"):
        fail()
    flush()
    with audit.run("r"):
        assert standing() == ("running", None)
    assert standing() == ("ok", None)


def test_outer_block_decides_a_run_that_is_nested_in_itself():
    with audit.run("r"):
        with contextlib.suppress(KeyError), audit.run("r"):
            fail()
        with contextlib.suppress(KeyError), audit.run("other"):
            fail()
        assert standing() == ("running", None)
    assert statuses() == ["ok", "error"]


def test_task_that_outlives_the_block_keeps_the_run_open():
    async def later(go):
        async with audit.run("r"):
            await go.wait()
            fail()

    async def work():
        async with audit.run("r"):
            task = asyncio.create_task(later(go := asyncio.Event()))
            await asyncio.sleep(0)
        assert standing() == ("running", None)
        go.set()
        await task

    with pytest.raises(KeyError):
        asyncio.run(work())
    assert standing()[0] == "error"


def test_failure_in_one_thread_is_not_hidden_by_another_that_ends_later():
    def crash():
        with contextlib.suppress(KeyError), audit.run("r"):
            fail()

    with audit.run("r"):
        (thread := threading.Thread(target=crash)).start()
        thread.join()
        assert standing() == ("running", None)
    assert standing()[0] == "error"


def test_lone_call_ends_its_own_run():
    held = gated(needs_approval, key="k/{cents}")
    echo(1)
    for call in fail, lambda: gated(deny)(1), lambda: held(1), lambda: held(1):
        with pytest.raises((KeyError, audit.ActionRefused)):
            call()
    gated(allow)(1)
    with audit.step("by hand"):
        assert statuses()[-1] == "running"
    assert statuses() == ["ok", "error", "error", "paused", "paused", "ok", "ok"]


def test_lone_call_is_running_once_a_call_inside_it_is_recorded():
    @audit.tool
    def outer():
        with contextlib.suppress(KeyError):
            fail()
        return statuses()

    assert outer() == ["running"]
    assert statuses() == ["ok"]


def test_session_that_nobody_entered_goes_by_its_latest_call():
    Hosted("tool_call", "first", Frame("r")).end("it broke")
    assert standing() == ("error", "it broke")
    Hosted("tool_call", "second", Frame("r")).end()
    assert standing() == ("ok", None)


def test_steps_added_to_a_run_that_has_ended_leave_it_as_it_was():
    with pytest.raises(KeyError), audit.run("r"):
        fail()
    with pytest.raises(KeyError):
        fail()
    before = audit.query("select status, ended_at, error from runs order by seq")
    for run in column("select run_id from runs"):
        Hosted("tool_call", "late", Frame(run)).end()
    assert audit.query("select status, ended_at, error from runs order by seq") == before


def test_sweep_leaves_a_run_as_it_ended(payments, funds):
    with pytest.raises(KeyError), audit.run("r"):
        payments.pay("ops", "INV-1", 1000)
        fail()
    before = standing()
    funds.cut(2500)
    audit.sweep()
    assert funds.refunded() == ["INV-1"] and standing() == before


def test_killed_process_interrupts_its_run(sidecar):
    process = entered()
    assert standing() == ("running", None)
    kill(process)
    status, error = standing()
    assert status == "interrupted" and "its process ended" in error


@pytest.mark.parametrize("around", ["audit.tool(inside)()", "audit.gate(policy=lambda s, a: (True, ''))(inside)()"])
def test_killed_process_interrupts_a_lone_call(sidecar, around):
    kill(entered(f"def inside():\n    audit.tool(len)('')\n    print('in', flush=True)\n    input()\n{around}"))
    assert statuses() == ["interrupted"]


def test_death_is_noticed_though_no_sidecar_was_running(sidecar):
    process = entered()
    assert standing() == ("running", None)
    support.kill_sidecar()
    kill(process)
    assert standing()[0] == "interrupted"


def test_new_sidecar_leaves_a_live_run_running(sidecar):
    process = entered()
    audit.flush()
    support.kill_sidecar()
    assert standing() == ("running", None)
    process.communicate("\n")
    assert standing() == ("ok", None)


def test_run_that_is_resumed_before_its_death_is_noticed_ends_well(sidecar):
    process = entered()
    audit.flush()
    with support.client().directory.writer_lock.open() as lock, paused(int(lock.read())):
        kill(process)
        with audit.run("r"):
            pass
    assert standing() == ("ok", None)


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_death_of_one_process_is_not_hidden_by_another_in_the_same_run(sidecar):
    process = entered()
    with audit.run("r"):
        audit.flush()
        kill(process)
        assert standing() == ("running", None)
    assert standing()[0] == "interrupted"


def test_forked_child_does_not_end_its_parents_run(sidecar):
    process = entered("""
        with audit.run("r"):
            if not os.fork():
                sys.exit(1)
            os.wait()
            print("in", flush=True)
            input()
    """)
    assert standing() == ("running", None)
    process.communicate("\n")
    assert standing() == ("ok", None)


def test_process_that_was_taken_for_dead_has_the_last_word():
    with audit.run("r"):
        support.stop_ledger()
        audit.flush()
    assert standing() == ("ok", None)


def test_run_stays_running_while_its_process_fills_segments():
    with audit.run("r"):
        for _ in range(400):
            echo([clock.new_id() * 300] * 3)
        assert standing() == ("running", None)
    assert column("select count(*) from records where kind = 'run_end'") == [1]

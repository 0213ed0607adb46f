import os
import signal
from decimal import Decimal

import pytest

import auditable_sdk as audit
from support import (
    client,
    column,
    database,
    echo,
    finish,
    kill_sidecar,
    opening_records,
    python,
    start,
    statuses,
    verified,
    wait_until,
)

KILLED = -signal.SIGKILL


def results():
    return [int(text) for text in column("select result from steps where name in ('echo', '<lambda>') order by seq")]


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_calls_that_returned_survive_the_sudden_end_of_the_agent(either, funds, ending):
    code = f"""
    import payments
    payments.pay("ops", "1", Decimal(5))
    call = audit.tool(lambda n: n)
    for n in range(500):
        call(n)
    {ending}
    """
    python(code, exit=0 if "_exit" in ending else KILLED)
    assert results() == list(range(500)) and statuses() == ["committed"]
    assert verified().gaps == [] and client().directory.segments() == []


def test_an_uncaught_exception_ends_the_program_and_is_recorded(either):
    python("audit.tool(lambda: 1 / 0)()", exit=1)
    assert audit.query("select status, error from steps") == [
        {"status": "error", "error": "ZeroDivisionError: division by zero"}
    ]


def test_killing_the_sidecar_again_and_again_loses_and_repeats_nothing(sidecar):
    for n in range(4000):
        echo(n)
        if n % 1000 == 500:
            wait_until(client().status)
            kill_sidecar()
            audit.flush()
    assert results() == list(range(4000)) and verified().records == opening_records() + 4000


def test_calls_survive_the_death_of_both_before_anything_was_committed(sidecar):
    echo(0)
    audit.flush()
    pid = client().status().pid
    os.kill(pid, signal.SIGSTOP)
    python("audit.tool(lambda: 1)(); os.kill(os.getpid(), 9)", exit=KILLED)
    os.kill(pid, signal.SIGKILL)
    assert results() == [0, 1]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="only /proc shows it")
def test_an_embedded_writers_thread_is_wholly_gone_before_a_fork():
    """A child would inherit any lock that the thread's clean-up in C still held."""
    code = """
    import ctypes, threading
    from auditable_ledger.system import join_thread as _join
    libc, key = ctypes.CDLL(None), ctypes.c_uint()
    libc.pthread_key_create(ctypes.byref(key), libc.usleep)  # a clean-up that takes 0.1 s
    thread = threading.Thread(target=libc.pthread_setspecific, args=(key, ctypes.c_void_p(100_000)))
    thread.start()
    _join(thread)
    print(len(os.listdir("/proc/self/task")))
    """
    assert python(code) == "1\n"


def test_forked_workers_record_everything_once_while_a_thread_writes(either):
    code = """
    import threading
    call = audit.tool(lambda who, n: n)
    gated = audit.gate(policy=lambda state, action: (True, ""), writes=["shared"])(lambda who: who)
    gated("parent")
    stop, count = threading.Event(), 0

    def write():
        global count
        while not stop.wait(0.0005):
            call("thread", count)
            count += 1

    thread = threading.Thread(target=write)
    thread.start()
    children = []
    with audit.run("family"):
        for who in range(4):
            time.sleep(0.02)
            if (pid := os.fork()) == 0:
                for n in range(200):
                    call(who, n)
                gated(who)
                audit.flush()
                os._exit(0)
            children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
    stop.set()
    thread.join()
    print(count)
    """
    by_thread = int(python(code))
    assert column("select count(*) from steps where action_id is null") == [800 + by_thread]
    assert column("select count(distinct args) from steps where action_id is null") == [800 + by_thread]
    assert column("select count(*) from steps where run_id = 'family'") == [804]
    assert statuses() == ["committed"] * 5 and verified().gaps == []


def test_a_spool_longer_than_one_segment_drains_in_order(sidecar):
    code = """
    from auditable_ledger.ipc import spool
    spool.SEGMENT_BYTES = 1 << 20
    call = audit.tool(lambda n, padding: n)
    for n in range(600):
        call(n, "x " * 5000)
    """
    python(code, env=os.environ | {"AUDITABLE_MODE": "off"})
    assert len(client().directory.segments()) > 4
    assert results() == list(range(600)) and client().directory.segments() == []


@pytest.mark.parametrize(
    ("damage", "kept", "cause"), [("torn", [0, 1], "middle of writing"), ("flipped", [0, 2], "damaged")]
)
def test_a_damaged_spool_becomes_a_gap(ledger, damage, kept, cause):
    python("call = audit.tool(lambda n: n); call(0); call(1); call(2)", env=os.environ | {"AUDITABLE_MODE": "off"})
    (segment,) = (ledger.dir / "spool").iterdir()
    data = segment.read_bytes()
    segment.write_bytes(data[:-10] if damage == "torn" else data.replace(b'"result":1', b'"result":7'))
    assert results() == kept
    (gap,) = verified().gaps
    assert cause in gap["cause"]


def test_records_wait_in_memory_while_the_disk_refuses_and_overflow_is_a_gap(sidecar):
    code = """
    import resource
    from auditable_ledger.ipc import spool
    spool.MEMORY_BYTES = 20_000
    call = audit.tool(lambda n: n)
    call(0)
    audit.flush()
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
    assert [call(n) for n in range(1, 200)] == list(range(1, 200))
    try:
        audit.flush()
    except audit.LedgerUnavailable as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    audit.flush()
    """
    assert "File too large" in python(code)
    kept, (gap,) = results(), verified().gaps
    assert 10 < len(kept) < 200 and kept == list(range(len(kept))) and gap["records"] == 200 - len(kept)


def test_a_database_locked_past_the_timeout_refuses_before_the_action(sidecar, store, payments, funds):
    # A fleet's sidecar waits longer for a lock than this gate waits for it.
    cause = "locked by another connection" if store == "sqlite" else "waiting for postgresql:"
    payments.pay("ops", "1", Decimal(1))
    audit.configure(timeout=1)
    with database(sidecar) as db:
        db.execute("begin immediate")
        with pytest.raises(audit.LedgerUnavailable, match=cause):
            payments.pay("ops", "2", Decimal(1))
        assert echo(5) == 5
        assert funds.paid() == ["1"]
    audit.configure(timeout=30)
    payments.pay("ops", "2", Decimal(1))
    assert funds.paid() == ["1", "2"] and results() == [5] and verified().gaps == []


def test_a_long_read_transaction_holds_up_nothing(sidecar, payments, funds):
    payments.pay("ops", "0", Decimal(1))
    with database(sidecar) as db:
        db.execute("begin")
        assert db.execute("select count(*) from actions").fetchone() == (1,)
        for n in range(1, 200):
            payments.pay("ops", str(n), Decimal(1))
        assert db.execute("select count(*) from actions").fetchone() == (1,)
    assert statuses() == ["committed"] * 200


def test_a_write_failure_after_the_action_causes_no_second_run(sidecar):
    runs = []
    audit.tool(lambda: 0)()
    audit.flush()
    with database(sidecar) as db:

        @audit.gate(policy=lambda state, action: (True, ""), key="once")
        def send():
            db.execute("begin immediate")
            audit.configure(timeout=0.5)
            runs.append(1)
            return "sent"

        assert send() == "sent"  # its outcome is durable in the spool
    audit.configure(timeout=30)
    assert send() == "sent" and runs == [1] and statuses() == ["committed"]


@pytest.mark.sqlite_only
def test_an_outcome_that_can_be_written_nowhere_is_in_doubt_and_never_run_again(sidecar):
    code = """
    import resource, sqlite3
    db = sqlite3.connect(os.environ["AUDITABLE_DIR"] + "/ledger.db", isolation_level=None)

    @audit.gate(policy=lambda state, action: (True, ""), key="once")
    def send():
        print("sent")
        if sys.argv[1] == "break":
            db.execute("begin immediate")
            audit.configure(timeout=0.5)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    try:
        send()
    except audit.ActionInDoubt as error:
        print(error.reason.split(":")[0])
    """
    audit.tool(lambda: 0)()
    audit.flush()
    assert python(code, "break") == "sent\nit returned, but its outcome could not be recorded\n"
    assert python(code, "retry") == "an earlier call is in doubt\n"
    assert statuses() == ["in_doubt"]


def test_a_hung_sidecar_refuses_gates_and_spares_tools(sidecar, payments, funds):
    payments.pay("ops", "1", Decimal(1))
    audit.configure(timeout=0.5)
    pid = client().status().pid
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(audit.LedgerUnavailable, match=r"did not answer within 0\.5 s"):
            payments.pay("ops", "2", Decimal(1))
        assert [echo(n) for n in range(2000)] == list(range(2000))
    finally:
        os.kill(pid, signal.SIGCONT)
    audit.configure(timeout=30)
    payments.pay("ops", "2", Decimal(1))
    assert funds.paid() == ["1", "2"] and len(results()) == 2000


def test_a_gate_sees_its_runs_read_behind_another_processs_backlog(sidecar, payments, funds):
    code = """
    import payments
    call = audit.tool(lambda text: None)
    for n in range(5000):
        call("x" * 1000)
    with audit.run("shared"):
        payments.get_budget("ops")
    """
    finish(start(code, env=os.environ | {"AUDITABLE_MODE": "off"}))
    funds.cut(3000)
    with audit.run("shared"), pytest.raises(audit.ActionBlocked, match=r"remaining was 3000\.00, is 0\.00"):
        payments.pay("ops", "1", Decimal(1))

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import auditable_sdk as audit
from support import allow, column, finish, kill_sidecar, opening_records, python, start, statuses, verified, wait_until

HOLD = """
@audit.gate(policy=lambda state, action: (True, ""), writes=["seat/{seat}"], key="hold", name="hold")
def hold(seat):
    print(flush=True)
    input()
    return "held"

print(hold("1A"))
"""


def race(code):
    agents = [start("import payments\nprint(flush=True)\ninput()\n" + code, who) for who in range(8)]
    for agent in agents:
        agent.stdout.readline()
    for agent in agents:
        agent.stdin.write("\n")
        agent.stdin.flush()
    return [finish(agent) for agent in agents]


def booker(timeout):
    return audit.gate(policy=allow, writes=["seat/{seat}"], lease_timeout=timeout, name="book")(lambda seat: seat)


def holder():
    agent = start(HOLD)
    agent.stdout.readline()
    return agent


@pytest.mark.slow
def test_eight_processes_race_for_one_budget(either, funds):
    race("""
for n in range(10):
    with audit.run():
        payments.get_budget("ops")
        try:
            payments.pay("ops", f"{sys.argv[1]}-{n}", Decimal(70))
        except audit.ActionBlocked:
            pass
""")
    assert (len(funds.paid()), funds.left()) == (42, 60)
    assert sorted(statuses()) == ["blocked"] * 38 + ["committed"] * 42
    assert sorted(column("select substr(key, 5) from actions where status = 'committed'")) == sorted(funds.paid())
    assert column("select count(distinct json_extract(body, '$.id')) from records") == [verified().records]
    assert verified().records == opening_records() + 80 * 4 + 42


@pytest.mark.slow
def test_one_key_from_eight_processes_pays_once(either, funds):
    outputs = race("print(payments.pay('ops', '1', Decimal(70)))")
    assert set(outputs) == {"{'transfer': 2}\n"} and funds.paid() == ["1"] and statuses() == ["committed"]


def test_threads_race_for_one_budget(payments, funds):
    def attempt(n):
        try:
            return payments.pay("ops", str(n % 20), Decimal(400))
        except audit.ActionBlocked:
            return None

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(attempt, range(60)))
    assert len(funds.paid()) == len(set(funds.paid())) == 7 and funds.left() == 200


def test_tasks_race_for_one_budget_even_as_siblings_inside_a_gate(ledger):
    left = {"n": 5}
    audit.source("stock")(lambda: left["n"])

    @audit.gate(policy=lambda state, action: (state["n"] > 0, "stock"), reads={"n": "stock"}, writes=["stock"])
    async def take():
        await asyncio.sleep(0.002)
        left["n"] -= 1

    async def rush():
        await asyncio.gather(*(take() for _ in range(40)), return_exceptions=True)

    asyncio.run(rush())
    assert left["n"] == 0
    left["n"] = 3
    asyncio.run(audit.gate(policy=allow, writes=["stock"])(rush)())
    assert left["n"] == 0 and statuses().count("committed") == 9


def test_a_held_resource_makes_others_wait_but_not_gates_elsewhere(sidecar):
    agent, book = holder(), booker(0.2)
    assert book("2B") == "2B"
    with pytest.raises(audit.ResourceBusy, match=r"seat/1A stayed leased .* 0\.2 s"):
        book("1A")
    assert [result.status for result in audit.sweep()] == [] and statuses() == ["running", "committed"]
    threading.Timer(0.2, lambda: (agent.stdin.write("\n"), agent.stdin.flush())).start()
    assert booker(60)("1A") == "1A"
    assert statuses() == ["committed"] * 3


def test_a_waiting_gate_holds_none_of_its_leases(sidecar):
    agent = holder()
    both = audit.gate(policy=allow, writes=["seat/1A", *(f"seat/{n}" for n in range(20))])(lambda: "both")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(both)
        assert [booker(30)(n) for n in range(20)] == list(range(20)) and not waiting.done()
        agent.communicate("\n")
        assert waiting.result() == "both"


def test_a_dead_holder_frees_its_leases(sidecar):
    agent = holder()
    agent.kill()
    wait_until(lambda: statuses() == ["in_doubt"])
    sidecar.clock.advance("61s", monotonic=True)
    assert booker(60)("1A") == "1A"
    assert statuses() == ["in_doubt", "committed"]


def test_a_ledger_restart_does_not(sidecar):
    agent = holder()
    kill_sidecar()
    audit.flush()
    pytest.raises(audit.ResourceBusy, booker(0.2), "1A")
    assert statuses() == ["running"]
    assert agent.communicate("\n")[0] == "held\n" and statuses() == ["committed"]


def test_a_nested_gate_re_enters_its_parents_leases(ledger):
    book = booker(0)
    assert audit.gate(policy=allow, writes=["seat/{seat}"])(lambda seat: book(seat))("1A") == "1A"
    parent, child = audit.query("select step_id, parent_id from steps order by seq")
    assert child["parent_id"] == parent["step_id"] and book("1A") == "1A"


def test_a_gate_that_calls_itself_with_its_own_key_does_not_run_twice(ledger):
    runs = []

    @audit.gate(policy=allow, key="k", reconcile=lambda action: None, settle=0)
    def again():
        runs.append(1)
        pytest.raises(audit.ActionInDoubt, again)

    again()
    assert runs == [1] and statuses() == ["committed"]


def test_a_forked_child_inherits_no_lease_and_keeps_none_alive(sidecar):
    code = """
    allow = lambda state, action: (True, "")
    book = audit.gate(policy=allow, writes=["seat"], lease_timeout=0.2, name="book")(lambda: "booked")

    @audit.gate(policy=allow, writes=["seat"])
    def parent():
        reading, writing = os.pipe()
        if os.fork() == 0:
            try:
                book()
            except audit.ResourceBusy:
                print("busy", flush=True)
            os.write(writing, b".")
            print(audit.gate(policy=allow, writes=["seat"], name="later")(lambda: "booked")(), flush=True)
            os._exit(0)
        os.read(reading, 1)
        os._exit(0)

    parent()
    """
    assert python(code) == "busy\nbooked\n"


def test_a_sync_gate_does_not_freeze_the_loop_that_must_free_its_lease(ledger):
    async def main():
        inside, done = asyncio.Event(), asyncio.Event()

        @audit.gate(policy=allow, writes=["seat/1A"])
        async def hold():
            inside.set()
            await done.wait()

        task = asyncio.create_task(hold())
        await inside.wait()
        with pytest.raises(audit.ResourceBusy, match="Make this gate async"):
            booker("1d")("1A")
        done.set()
        await task

    asyncio.run(main())

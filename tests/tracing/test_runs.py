"""Runs, steps, threads, and the rows that tie steps together."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import auditable_sdk as audit
import support
from auditable_sdk._config.settings import seconds
from support import allow, column

pytestmark = pytest.mark.usefixtures("ledger")


@audit.tool
def note(text):
    return text


def runs_by_note():
    rows = audit.query("select args ->> 'text' as text, run_id from steps where name = 'note'")
    return {row["text"]: row["run_id"] for row in rows}


def dependencies():
    rows = audit.query("""select s.name, o.name as other, resource, grade from dependencies d
        join steps s on s.step_id = d.step_id join steps o on o.step_id = d.depends_on order by s.started_at""")
    return [tuple(row.values()) for row in rows]


def touches():
    rows = audit.query("select name, resource, mode, grade from touches join steps using (step_id) order by at, mode")
    return [tuple(row.values()) for row in rows]


def test_each_top_level_call_is_its_own_run_and_its_children_join_it():
    audit.tool(lambda: note("child"))()
    note("other")
    assert column("select count(*) from steps group by run_id order by 1") == [1, 2]


def test_runs_nest_and_end():
    with audit.run("outer", agent="planner") as outer:
        with audit.run() as inner:
            note("inner")
        with pytest.raises(KeyError), audit.run("failing"):
            raise KeyError
        note("outer")
    note("after")
    runs = runs_by_note()
    assert (outer.id, runs["outer"], runs["inner"]) == ("outer", "outer", inner.id)
    assert runs["after"] not in ("outer", "failing", inner.id)
    assert column("select agent from runs where run_id = 'outer'") == ["planner"]


def test_another_process_continues_a_run():
    support.python("with audit.run('shared', agent='first'): audit.tool(name='there')(lambda: 1)()")
    with audit.run("shared"):
        note("here")
    assert audit.query("select run_id, agent from runs") == [{"run_id": "shared", "agent": "first"}]
    assert column("select name from steps order by started_at") == ["there", "note"]


def test_interleaved_tasks_keep_their_runs():
    async def agent(name, barrier):
        async with audit.run(name), audit.step("turn"):
            await barrier.wait()
            note(name)
            await asyncio.to_thread(note, name + " thread")

    async def main():
        barrier = asyncio.Barrier(2)
        await asyncio.gather(agent("a", barrier), agent("b", barrier))

    asyncio.run(main())
    assert runs_by_note() == {"a": "a", "a thread": "a", "b": "b", "b thread": "b"}


def test_runs_that_share_a_pool_never_land_in_each_other():
    barrier = threading.Barrier(2)

    def entering(name, text):
        with audit.run(name):
            note(text)

    def agent(name):
        with audit.run(name):
            barrier.wait()
            for n in range(20):
                pool.submit(contextvars.copy_context().run, note, f"{name} copied {n}")
                pool.submit(entering, name, f"{name} entered {n}")
                pool.submit(note, f"{name} bare {n}")

    with ThreadPoolExecutor(3) as pool, ThreadPoolExecutor(2) as agents:
        list(agents.map(agent, "ab"))
    runs = runs_by_note()
    assert len(runs) == 120
    assert all(run == text[0] for text, run in runs.items() if "bare" not in text)
    assert len({run for text, run in runs.items() if "bare" in text} - {"a", "b"}) == 40


def test_bare_thread_is_gated_and_its_missing_history_is_not_a_clean_one():
    @audit.source("budget/{team}")
    def budget(team):
        return 5

    @audit.gate(reads={"budget": "budget/{team}"}, policy=allow)
    def lenient(team):
        return "paid"

    @audit.gate(reads={"budget": "budget/{team}"}, policy=allow, require_read=True)
    def strict(team):
        return "paid"

    with audit.run("r"), ThreadPoolExecutor(1) as pool:
        budget("ops")
        assert pool.submit(lenient, "ops").result() == "paid"
        assert isinstance(pool.submit(strict, "ops").exception(), audit.ActionBlocked)
        assert pool.submit(contextvars.copy_context().run, strict, "ops").result() == "paid"
    rows = audit.query("select status, blind, run_id = 'r' from actions order by seq")
    assert [tuple(row.values()) for row in rows] == [("committed", 1, 0), ("blocked", 1, 0), ("committed", 0, 1)]


def test_step_is_visible_while_it_runs_and_records_its_decision():
    with audit.step("choose", kind="decision", model="m-1", basis={"why": "cheapest"}) as step:
        assert column("select status from steps") == ["running"]
        note("child")
    assert audit.query("select step_id, kind, model, basis, status from steps where name = 'choose'") == [
        {"step_id": step.id, "kind": "decision", "model": "m-1", "basis": '{"why":"cheapest"}', "status": "ok"}
    ]
    assert column("select parent_id from steps where name = 'note'") == [step.id]


@pytest.mark.parametrize(("error", "status"), [(ValueError("no"), "error"), (KeyboardInterrupt("no"), "cancelled")])
def test_step_records_an_exception_and_lets_it_pass(error, status):
    with pytest.raises(type(error)), audit.step("work"):
        raise error
    assert audit.query("select status, error from steps") == [
        {"status": status, "error": f"{type(error).__name__}: no"}
    ]


def test_value_read_in_a_step_is_the_gates_snapshot():
    audit.source("stock/{item}")(lambda item: {"left": 1})

    @audit.gate(reads={"stock": "stock/{item}"}, policy=allow)
    def sell(item):
        return audit.current_action().snapshot

    with audit.run():
        with audit.step("look") as step:
            step.reads("stock/pen", seen := {"left": 9})
            seen["left"] = 0
        assert sell("pen") == {"stock": {"left": 9}}
    assert dependencies() == [("sell", "look", "stock/pen", "observed")]


def test_read_depends_on_the_latest_write_before_it():
    read = audit.source("doc/{id}")(lambda id: "text")
    peek = audit.tool(reads=["doc/{id}"], name="peek")(lambda id: None)
    read(1)
    audit.tool(writes=["doc/{id}"], name="draft")(lambda id: None)(1)
    with audit.step("edit") as step:
        step.reads("doc/1")
        step.writes("doc/1")
    peek(2)
    peek(1)
    read(1)
    assert dependencies() == [
        ("edit", "draft", "doc/1", "declared"),
        ("peek", "edit", "doc/1", "declared"),
        ("<lambda>", "edit", "doc/1", "observed"),
    ]


def test_failed_call_may_have_written_but_observed_nothing():
    @audit.tool(writes=["doc/{id}"])
    def save(id):
        raise OSError

    @audit.source("doc/{id}")
    def load(id):
        raise OSError

    for function in save, load:
        with pytest.raises(OSError):
            function(1)
    assert touches() == [("save", "doc/1", "write", "declared"), ("load", "doc/1", "read", "declared")]


def test_misuse_of_a_block_is_named():
    with pytest.raises(ValueError, match="cannot be empty"):
        audit.run("")
    with pytest.raises(ValueError, match="needs a name"):
        audit.step("")
    with audit.step("work") as step:
        with pytest.raises(TypeError, match="a resource is a string"):
            step.reads(7)
        with pytest.raises(RuntimeError, match="already entered"), step:
            pass
    with pytest.raises(RuntimeError, match="inside the step"):
        step.writes("doc/1")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *{"90s": 90, "7d": 604800, "1h 30m": 5400, "250ms": 0.25, "1.5H": 5400, "2w": 1209600, " 12 ": 12}.items(),
        *{0: 0, 2.5: 2.5, timedelta(minutes=1): 60}.items(),
    ],
)
def test_durations(given, expected):
    assert seconds(given, "watch") == expected


@pytest.mark.parametrize(
    "given",
    ["", "soon", "7 days", "6M", "-1s", "1e3", -1, True, None, float("nan"), float("inf"), 2**1024, timedelta(-1)],
    ids=lambda given: repr(given)[:12],
)
def test_bad_duration_names_its_setting(given):
    with pytest.raises(ValueError, match=r"watch=.* is not a duration"):
        seconds(given, "watch")

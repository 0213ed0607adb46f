"""A recorded generator behaves as it does bare, and leaves one record."""

import asyncio
import contextlib
import gc
import itertools
import json

import pytest

import auditable_sdk as audit
from support import column

pytestmark = pytest.mark.usefixtures("ledger")


def outcomes():
    return [(row["status"], json.loads(row["result"])) for row in audit.query("select * from steps")]


def echo(log):
    try:
        while True:
            try:
                got = yield len(log)
                log.append(got)
                if got == "stop":
                    return "done"
            except KeyError:
                log.append("caught")
    finally:
        log.append("finally")


async def async_echo(log):
    try:
        while True:
            try:
                got = yield len(log)
                await asyncio.sleep(0)
                log.append(got)
                if got == "stop":
                    return
            except KeyError:
                log.append("caught")
    finally:
        await asyncio.sleep(0)
        log.append("finally")


MOVES = [("send", None), ("send", "stop"), ("throw", KeyError), ("throw", OSError), ("close",)]
GAMES = [(MOVES[0], *rest) for rest in itertools.product(MOVES, repeat=3)]


def test_every_sequence_of_send_throw_and_close_goes_as_it_does_bare():
    def play(function, moves):
        running = function(log := [])
        seen = []
        for name, *given in (*moves, ("close",)):
            try:
                seen.append(getattr(running, name)(*given))
            except Exception as error:
                seen.append(repr(error))
        return seen, log

    for moves in GAMES:
        assert play(audit.tool(echo), moves) == play(echo, moves)
    assert column("select count(*) from steps") == [len(GAMES)]


def test_every_sequence_of_asend_athrow_and_aclose_goes_as_it_does_bare():
    async def play(function, moves):
        running = function(log := [])
        seen = []
        for name, *given in (*moves, ("close",)):
            try:
                seen.append(await getattr(running, "a" + name)(*given))
            except Exception as error:
                seen.append(repr(error))
        return seen, log

    async def main():
        for moves in GAMES:
            assert await play(audit.tool(async_echo), moves) == await play(async_echo, moves)

    asyncio.run(main())
    assert column("select count(*) from steps") == [len(GAMES)]


def test_result_is_what_was_yielded_as_it_was_then():
    @audit.tool
    def grow():
        items = []
        for number in range(2):
            items.append(number)
            yield items

    list(grow())
    assert outcomes() == [("ok", [[0], [0, 1]])]


def test_failure_keeps_the_items_before_it():
    @audit.tool
    def rows():
        yield 1
        raise OSError("gone")

    with pytest.raises(OSError, match="gone"):
        list(rows())
    assert outcomes() == [("error", [1])]


def test_abandoned_generators_are_cleaned_up_and_recorded():
    logs = [], [], []
    kept = []
    next(audit.tool(echo)(logs[0]))

    async def main():
        await anext(audit.tool(async_echo)(logs[1]))
        gc.collect()
        while not logs[1]:
            await asyncio.sleep(0)
        kept.append(audit.tool(async_echo)(logs[2]))  # for the loop to close as it shuts down
        await anext(kept[0])

    asyncio.run(main())
    assert logs == (["finally"],) * 3
    assert outcomes() == [("cancelled", [0])] * 3


def test_timeout_across_yields_still_fires():
    tasks = []

    @audit.tool
    async def ticks():
        async with asyncio.timeout(None) as limit:
            yield 1
            tasks.append(asyncio.current_task())
            limit.reschedule(asyncio.get_running_loop().time())
            yield 2
            await asyncio.Event().wait()

    async def main():
        tasks.append(asyncio.current_task())
        return [tick async for tick in ticks()]

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert tasks[0] is tasks[1]
    assert outcomes() == [("error", [1, 2])]


def test_cancellation_reaches_the_async_generator():
    seen = []

    @audit.tool
    async def wait():
        try:
            yield await asyncio.Event().wait()
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    async def main():
        task = asyncio.ensure_future(anext(wait()))
        await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert seen == ["cancelled"] and outcomes() == [("cancelled", [])]


@pytest.mark.parametrize("is_async", [False, True])
def test_no_context_leaks_to_the_consumer(is_async):
    inside, between = (audit.tool(name=name)(lambda: None) for name in ("inside", "between"))

    def produce():
        with audit.step("block"):
            yield 1
            inside()

    async def produce_async():
        with audit.step("block"):
            yield 1
            inside()

    async def main():
        with audit.run("r"):
            if is_async:
                async for _ in audit.tool(name="produce")(produce_async)():
                    between()
            else:
                for _ in audit.tool(produce)():
                    between()

    asyncio.run(main())
    rows = audit.query(
        "select s.name, p.name as up, s.run_id from steps s left join steps p on p.step_id = s.parent_id"
    )
    assert {row["name"]: row["up"] for row in rows} == {
        "produce": None,
        "block": "produce",
        "inside": "block",
        "between": None,
    }
    assert {row["run_id"] for row in rows} == {"r"}


def test_collecting_an_abandoned_task_does_not_move_the_collector_into_its_run():
    import contextvars
    import types

    @types.coroutine
    def pause():
        yield

    @audit.tool
    async def rows():
        yield await pause()

    @audit.tool
    async def wait():
        await pause()

    async def consume():
        with audit.run("abandoned"):
            await anext(rows())

    async def call():
        with audit.run("abandoned"):
            await wait()

    for abandoned in consume(), call():
        contextvars.copy_context().run(abandoned.send, None)
        with audit.run("mine"):
            abandoned.close()
            audit.tool(name="after")(lambda: None)()
    assert column("select run_id from steps where name = 'after'") == ["mine"] * 2


def test_generator_can_be_a_context_manager():
    @contextlib.contextmanager
    @audit.tool
    def opened():
        with contextlib.suppress(KeyError):
            yield "handle"

    with opened() as handle:
        raise KeyError(handle)
    assert outcomes() == [("ok", ["handle"])]


def test_long_stream_reaches_the_consumer_whole_and_the_ledger_cut():
    @audit.tool
    def chunks():
        yield from itertools.repeat("x " * 50_000, 1000)

    assert sum(1 for _ in chunks()) == 1000
    [(status, items)] = outcomes()
    assert (status, len(items), items[-1]) == ("ok", 12, "[cut]")

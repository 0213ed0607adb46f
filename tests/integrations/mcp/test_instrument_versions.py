"""What only one major version of the SDK has: tasks in 1.x; rounds of input, a client cache and a `Client` in 2.x."""

import pytest
from mcp import types

import auditable_sdk as audit
import support
from auditable_sdk.integrations.mcp import instrument
from support import column, statuses
from support.mcp_hosts import (
    Context,
    call,
    connect,
    high_level,
    hints,
    in_loop,
    low_level,
    only_v1,
    only_v2,
    rows,
    steps,
    text,
    touches,
)


def question(state=None):
    ask = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    requests = {"sure": {"method": "elicitation/create", "params": ask}}
    return types.InputRequiredResult.model_validate({"inputRequests": requests, "requestState": state})


async def agree(context, params):
    return types.ElicitResult(action="accept", content={})


@only_v2
@pytest.mark.parametrize("state", [None, "the server's own"])
@in_loop
async def test_a_tool_that_is_entered_again_for_input_does_not_repeat_its_keyless_gate(ledger, state):
    server, held, states = instrument(high_level()), [], []

    @audit.gate(policy=support.allow)
    def hold(seat):
        held.append(seat)

    @server.tool()
    def book(seat: str, ctx: Context):
        hold(seat)
        states.append(ctx.request_state)
        return "booked" if ctx.input_responses else question(state)

    async with connect(server, elicitation_callback=agree) as client:
        assert [text(await call(client, "book", seat="1A")) for _ in range(2)] == ["booked"] * 2
    assert held == ["1A"] * 2 and states == [None, state] * 2
    assert steps() == [("book", "paused"), ("hold", "ok"), ("book", "ok"), ("hold", "repeated")] * 2


@only_v2
@pytest.mark.parametrize("key", [None, "book/{seat}"])
@in_loop
async def test_a_gate_that_itself_asks_for_input_never_loops(ledger, key):
    server = instrument(high_level())

    @server.tool()
    @audit.gate(policy=support.allow, key=key)
    def book(seat: str, ctx: Context):
        return "booked" if ctx.input_responses else question()

    async with connect(server, elicitation_callback=agree) as client:
        assert ("must ask in a plain tool" if key else "booked") in text(await call(client, "book", seat="1A"))
    assert statuses() == (["in_doubt"] if key else ["failed", "committed"])


@only_v2
@pytest.mark.parametrize("later_rounds", [0, 1])
@in_loop
async def test_a_gate_that_returns_after_a_no_in_any_round_is_not_committed(ledger, later_rounds):
    server, answers = instrument(high_level()), iter(["decline", "accept"])

    async def answer(context, params):
        return types.ElicitResult(action=next(answers))

    @server.tool()
    @audit.gate(policy=support.allow)
    def book(ctx: Context):
        asked = int(ctx.request_state or 0)
        return "not booked" if asked > later_rounds else question(str(asked + 1))

    async with connect(server, elicitation_callback=answer) as client:
        assert text(await call(client, "book")) == "not booked"
    assert statuses() == ["failed"] * (later_rounds + 1) + ["in_doubt"]


@only_v2
@in_loop
async def test_a_client_keeps_its_cache_and_a_read_from_it_says_so(ledger):
    from mcp.server.caching import CacheHint

    server, served = high_level(cache_hints={"resources/read": CacheHint(ttl_ms=600_000)}), []
    server.resource("menu://today", name="menu")(lambda: served.append(1) or "soup")
    async with instrument(connect(server)) as client:
        await client.read_resource("menu://today")
        instrument(client.session)
        await client.read_resource("menu://today")
        await client.session.read_resource("menu://today")
    assert len(served) == 2 and column("select status from steps order by started_at") == ["ok", "cached", "ok"]


@only_v2
@pytest.mark.parametrize("mode", ["auto", "legacy", "2026-07-28"])
@in_loop
async def test_a_client_that_has_yet_to_connect_is_recorded_through_middleware_beside_its_own(ledger, mode):
    from mcp.server.caching import CacheHint

    async def theirs(message, call_next):
        return await call_next(message.with_meta({"user": "a"}))

    server, seen = high_level(cache_hints={"resources/read": CacheHint(ttl_ms=600_000)}), []
    server.resource("menu://today", name="menu")(lambda: "soup")

    @server.tool(annotations=hints(readOnlyHint=True))
    def look(ctx: Context):
        seen.append((ctx.request_context.meta["user"], ctx.request_context.meta["auditable/run"]))

    async with instrument(connect(server, mode, middleware=[theirs])) as client, audit.run("r"):
        await client.session.list_tools()
        await call(client.session, "look")
        assert "send_request" not in vars(instrument(client.session))
        for _ in range(2):
            await client.read_resource("menu://today")
    assert seen == [("a", "r")] and touches()[0] == ("look", "read", "mcp/shop", "inferred")
    assert steps() == [("look", "ok"), *[("read_resource", "ok")] * 2]  # their middleware still stops the cache


@only_v1
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@in_loop
async def test_a_gate_inside_a_task_lands_in_the_clients_run(ledger):
    server = low_level()
    server.experimental.enable_tasks()
    instrument(server)

    @audit.gate(policy=support.allow)
    def ship():
        return "shipped"

    @server.call_tool()
    async def handle(name, arguments):
        async def work(task):
            return types.CallToolResult(content=[types.TextContent(type="text", text=ship())])

        return await server.request_context.experimental.run_task(work)

    async with connect(server) as client, audit.run("order-1"):
        created = await instrument(client).experimental.call_tool_as_task("export", {})
        result = await client.experimental.get_task_result(created.task.taskId, types.CallToolResult)
    assert result.content[0].text == "shipped" and statuses() == ["committed"]
    assert rows("select name, status, run_id from steps order by started_at") == [
        *[("export", "paused", "order-1")] * 2,
        ("ship", "ok", "order-1"),
    ]

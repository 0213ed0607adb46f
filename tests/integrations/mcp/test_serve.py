"""`auditable mcp serve`, driven by the official client of whichever SDK is installed."""

import contextlib
import http.client
import json
import os
import re
import socket
import sys
from decimal import Decimal
from importlib.metadata import version

import anyio
import mcp
import pytest
from click.testing import CliRunner
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import memory
from starlette.datastructures import Headers

import auditable_sdk as audit
import support
from auditable_sdk.cli import main
from auditable_sdk.integrations.mcp.serve.server import Guard, Toolbox, build
from support import EXAMPLES, column, database, echo, finish, spawn, stop_ledger, verified
from support.nine_cases import cases, comparable

SERVE = ["-m", "auditable_sdk", "mcp", "serve"]
AUDITORS = ["audit_agent_step", "audit_agent_session", "encode_state"]
TOKEN = "a-token-for-this-test"
one_sdk = pytest.mark.skipif(hasattr(mcp, "Client"), reason="a question's process uses no SDK, so 1.x covers it")


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # sqlite-utils loads numpy, whose threads spin as they start


def listening(*args, **env):
    """Starts the server on a free port of loopback."""
    command = [sys.executable, *SERVE, "--transport", "http", "--host", "127.0.0.1", "--port", "0", *args]
    process = spawn(command, env=os.environ | env)
    return process, int(re.fullmatch(r"Serving MCP at http://127.0.0.1:(\d+)/mcp\n", process.stderr.readline())[1])


class Client:
    def __init__(self, portal, session):
        self._portal, self._session = portal, session

    def tools(self):
        return self._portal.call(self._session.list_tools).model_dump(by_alias=True)["tools"]

    def result(self, tool, arguments):
        return self._portal.call(self._session.call_tool, tool, arguments).model_dump(by_alias=True)

    def __call__(self, tool, **arguments):
        result = self.result(tool, arguments)
        assert not result["isError"], result
        assert json.loads(result["content"][0]["text"]) == result["structuredContent"]
        return result["structuredContent"]

    def error(self, tool, **arguments):
        result = self.result(tool, arguments)
        assert result["isError"], result
        return result["content"][0]["text"]


@contextlib.contextmanager
def connected(transport, *args, **env):
    """With "memory", the server is in this process, and `args` are its ledger and time limit."""
    if transport == "memory":
        target = build(Toolbox(*args or (None, 1)))
    elif transport == "stdio":
        target = mcp.StdioServerParameters(command=sys.executable, args=[*SERVE, *args], env=os.environ | env)
    else:
        target = f"http://127.0.0.1:{listening(*args, **env)[1]}/mcp"

    @contextlib.asynccontextmanager
    async def first_generation():
        opening = mcp.stdio_client(target, sys.__stderr__) if transport == "stdio" else streamable_http_client(target)
        async with opening as streams, mcp.ClientSession(*streams[:2]) as session:
            await session.initialize()
            yield session

    with anyio.from_thread.start_blocking_portal() as portal:
        if hasattr(mcp, "Client"):
            opened = mcp.Client(target)
        elif transport == "memory":
            opened = memory.create_connected_server_and_client_session(target)
        else:
            opened = first_generation()
        with portal.wrap_async_context_manager(opened) as session:
            yield Client(portal, session)


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_official_client_drives_the_three_tools_with_no_ledger(ledger, transport):
    flags, count, refusal = (["--no-ledger"], 3, "no such tool") if transport == "http" else ([], 9, "is no ledger")
    env = {"NINE_AUDIT_PORT": "not a number", "NINE_AUDIT_LANG": "zh", "NINE_AUDIT_JUMP": "many"}
    with connected(transport, *flags, **env) as call:
        tools = call.tools()
        assert [tool["name"] for tool in tools][:3] == AUDITORS and len(tools) == count
        assert all(tool["annotations"]["readOnlyHint"] and tool["description"] for tool in tools)
        for verdict in "OK", "ALERT", "BLOCK", "WATCH":
            scenario = json.loads((EXAMPLES / "nine" / f"{verdict.lower()}.json").read_text())
            assert call("audit_agent_session", **scenario)["verdict"] == verdict
        signals = {"toolCalls": 1, "intent": "reason", "evidence": 2, "citations": None}
        step = call("audit_agent_step", signals=signals)
        assert (step["idx"], step["semantic"]) == (9841, "九个维度均为中性")
        assert call("audit_agent_step", signals=json.dumps(signals)) == step
        assert call("encode_state", idx="0", vector=None, otherVector="000000000")["hamming"] == 9

        assert "step 2: intent is required" in call.error("audit_agent_session", steps=[signals, {"tool_calls": 1}])
        assert "length <= 10000" in call.error("audit_agent_session", steps=[{}] * 10_001)
        assert "takes signals" in call.error("audit_agent_step", **signals)
        assert "got `bool`" in call.error("encode_state", idx=True)
        assert "no such tool" in call.error("approve", action_id="1")
        assert refusal in call.error("list_runs")
    assert not ledger.dir.exists()


def test_the_reference_cases_match_through_the_sdk():
    usual = [case for case in cases() if not case["env"]]
    with connected("memory") as call:
        for case in usual:
            result = call.result(case["tool"], case["arguments"])
            assert (result["isError"], comparable(result["structuredContent"])) == (case["is_error"], case["expected"])
    assert len(usual) >= 85


@pytest.fixture
def invoice(sidecar, payments):
    echo(1)
    with audit.run("invoice-1", agent="payables"):
        payments.get_budget("ops")
        payments.pay("ops", "1", Decimal(5))
        pytest.raises(audit.ActionBlocked, payments.pay, "ops", "2", Decimal(9000))


def test_an_assistant_can_list_the_runs(sidecar, invoice):
    with connected("memory", support.client().directory, 10) as call:
        found = call("list_runs", limit=1)
    assert [(run["run_id"], run["actions"]) for run in found["runs"]] == [("invoice-1", 2)] and found["truncated"]


@one_sdk
def test_an_assistant_can_ask_the_ledger(sidecar, invoice):
    with connected("memory", support.client().directory, 10) as call:
        assert "refusal" in [finding["rule"] for finding in call("analyze_run", run_id="invoice-1")["findings"]]
        assert call("audit_run", run_id="invoice-1")["verdict"] == "BLOCK"
        assert "no run called" in call.error("analyze_run", run_id="invoice-2")
        blamed = call("blame_resource", resource="budget/*", since="2001-01-01")
        assert [step["key"] for step in blamed["steps"]] == [None, "pay/1", "pay/2"]
        found = call("query_ledger", sql="select status from actions where key = :key", params={"key": "pay/2"})
        assert found == {"rows": [{"status": "blocked"}], "truncated": False}
        found = call("verify_ledger", key=verified().key)
        assert found["ok"] and found["key_confirmed"] and found["records"] == len(column("select seq from records"))
        stop_ledger()
        with database(sidecar) as db:
            db.execute("update payloads set result = '2' where seq = ?", [support.opening_records()])
        found = call("verify_ledger")
        assert (found["ok"], found["seq"]) == (False, support.opening_records())


@one_sdk
def test_sql_cannot_write_and_has_limits_on_rows_size_time_and_memory(sidecar, tmp_path):
    echo(1)
    before, fleet = verified(), support.fleet_url()
    endless = "with recursive n(i) as (select 1 union all select i + 1 from n)"
    with connected("memory", support.client().directory, 10) as call:
        for sql in (
            "delete from records returning 1",
            f"vacuum into '{tmp_path}/copy'",
            f"attach '{tmp_path}/copy' as c",
        ):
            assert "read-only" in call.error("query_ledger", sql=sql)
        found = call("query_ledger", sql=f"{endless} select i, x'ff' as b, 1e999 as f from n", limit=2)
        assert found == {"rows": [{"i": i, "b": "ff", "f": "inf"} for i in (1, 2)], "truncated": True}
        found = call("query_ledger", sql=f"{endless} select :x as x from n", params={"x": "x" * 50000}, limit=1000)
        assert found["truncated"] and found["rows"][0]["x"].endswith("[cut]") and len(json.dumps(found)) < 100_100
        assert "<= 1000" in call.error("query_ledger", sql="select 1", limit=1001)
        vast = (
            "select repeat(repeat('x', 20000), 1000) from n"
            if fleet
            else "select zeroblob(9e6) || i from n order by -i"
        )
        assert "memory" in call.error("query_ledger", sql=f"{endless} {vast}")
    with connected("stdio", "--time-limit", "0.3s") as call:
        # One call of one function, which SQLite itself could not interrupt.
        sql = "select instr(hex(zeroblob(9e6)), hex(zeroblob(3e6)) || 1)"
        sql = f"{endless} select count(*) from n" if fleet else sql
        assert "stopped after 0.3 s" in call.error("query_ledger", sql=sql)
        assert call("encode_state", idx=9841)["is_center"]
    assert verified() == before and not (tmp_path / "copy").exists()


@pytest.mark.parametrize("token", [None, TOKEN])
def test_over_http_the_ledgers_tools_are_offered_only_with_a_token(sidecar, token):
    echo("a salary")
    process, port = listening(**{"AUDITABLE_MCP_TOKEN": token} if token else {})

    def ask(method, **params):
        headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/mcp", body, headers | {"Authorization": f"Bearer {TOKEN}"})
            return json.load(connection.getresponse())["result"]

    assert len(ask("tools/list")["tools"]) == (9 if token else 3)
    answer = ask("tools/call", name="query_ledger", arguments={"sql": "select args from steps"})
    assert ("a salary" in str(answer)) == bool(token)
    process.send_signal(2)
    assert ("set AUDITABLE_MCP_TOKEN" in process.stderr.read()) == (not token)


def test_http_checks_the_token_the_host_and_the_origin(ledger):
    allowed = ["--allow-host", "Audit.Example.com", "--allow-origin", "https://app.example.com/"]
    process, port = listening(*allowed, AUDITABLE_MCP_TOKEN=TOKEN)
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}

    def post(method="POST", path="/mcp", body=None, **changed):
        headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        headers |= {"Authorization": f"Bearer {TOKEN}"} | changed
        body = body or json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, body, {name: value for name, value in headers.items() if value})
            reply = connection.getresponse()
            return reply.status, reply.read()

    wrong = None, "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer \xe9"
    assert {post(Authorization=value)[0] for value in wrong} == {401}
    assert {post(Host=host)[0] for host in ("other.example", "localhost.example", "localhost:1@x", "192.0.2.1")} == {
        421
    }
    assert {post(Origin=url)[0] for url in ("null", "http://localhost.example", "http://app.example.com")} == {403}
    assert {post(Host=host)[0] for host in (f"localhost:{port}", "[::1]", "audit.example.com:443")} == {200}
    assert {post(Origin=url)[0] for url in ("http://localhost:3000", "https://app.example.com")} == {200}
    assert [post(path="/")[0], post("GET")[0], post(body="{")[0], post(path="/mcp/")[0]] == [404, 405, 400, 200]
    about = json.loads(post()[1])["result"]["serverInfo"]
    assert (about["name"], about["version"]) == ("agent-audit", version("auditable-sdk"))
    process.send_signal(2)
    assert finish(process) == ""


def test_off_loopback_a_token_is_required_and_names_must_be_listed():
    for address in "0.0.0.0", "::", "192.0.2.1":
        with pytest.raises(ValueError, match="needs a bearer token"):
            Guard(address, None, [], [])
    guard = Guard("0.0.0.0", TOKEN, [], [])

    def status(**headers):
        refusal = guard.refusal(Headers({"host": "192.0.2.1:9527", "authorization": f"bearer {TOKEN}"} | headers))
        return refusal and refusal.status_code

    found = status(), status(host="other.example"), status(origin="http://localhost"), status(authorization="")
    assert found == (None, 421, 403, 401)


@pytest.mark.parametrize(
    "args, env, message",
    [
        ([], {}, "cannot listen on 127.0.0.1"),
        ([], {"AUDITABLE_MCP_TOKEN": ""}, "16 or more"),
        ([], {"NINE_AUDIT_PORT": "http"}, "NINE_AUDIT_PORT is http"),
        (["--allow-host", "*"], {}, "no wildcard"),
        (["--allow-origin", "app.example.com"], {}, "takes an origin"),
        (["--time-limit", "0"], {}, "longer than zero"),
    ],
)
def test_a_bad_setting_is_named(args, env, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"NINE_AUDIT_HOST": "127.0.0.1", "NINE_AUDIT_PORT": str(taken.getsockname()[1])} | env
        result = CliRunner().invoke(main, ["mcp", "serve", "--transport", "http", *args], env=env)
    assert result.exit_code == 2 and message in result.stderr

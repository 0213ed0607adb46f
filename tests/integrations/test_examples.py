"""Each host's example: the budget drops, the gate refuses, the model reads why and goes on."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import auditable_sdk as audit
from support import EXAMPLES, column, finish, python, spawn, verified


def check(out):
    assert "the model reads: pay was not run: 1200 left; budget/ops: remaining was 5000, is 1200" in out
    assert "Done: paid 1200 towards 4471" in out
    actions = audit.query("select run_id, verdict, status, blind, decision_id from actions order by seq")
    assert [(row["verdict"], row["status"], row["blind"]) for row in actions] == [
        ("ROLLBACK", "blocked", 0),
        ("ALLOW", "committed", 0),
    ]
    assert column("select distinct run_id from steps where name <> 'cut_budget'") == [actions[0]["run_id"]]
    assert len({row["decision_id"] for row in actions} - {None}) == 2
    rested_on = """select o.name from actions a join dependencies d using (step_id)
        join steps o on o.step_id = depends_on where resource = 'budget/ops' and a.status = 'blocked' order by 1"""
    assert column(rested_on) == ["cut_budget", "get_budget"]
    verified()


@pytest.mark.parametrize("host", ["langchain", "langgraph", "own_loop"])
def test_an_example_runs(sidecar, host):
    check(finish(spawn([sys.executable, EXAMPLES / f"with_{host}.py"])))


def test_the_loop_takes_an_openai_compatible_endpoint(sidecar):
    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((self.path, request))
            name, arguments = next(moves)
            call = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            message = {"tool_calls": [call]} if name else {"content": f"Done: {request['messages'][-1]['content']}"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", **message}}]}).encode())

    payment = {"team": "ops", "invoice": "4471"}
    payments = [("pay", payment), *(("pay", payment | {"amount": amount}) for amount in (2000, 1200))]
    asked, moves = [], iter([("get_budget", {"team": "ops"}), *payments, (None, None)])
    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1"
            out = finish(spawn([sys.executable, EXAMPLES / "with_own_loop.py", url, "small"]))
        finally:
            server.shutdown()
    check(out)
    path, request = asked[0]
    assert (path, request["model"]) == ("/v1/chat/completions", "small") and "That call is wrong" in out
    assert request["tools"][1]["function"]["parameters"]["properties"]["amount"] == {"type": "integer"}


@pytest.mark.parametrize(
    ("absent", "statement", "extra"),
    [
        ("langchain_core", "from auditable_sdk.integrations.langchain import AuditHandler", "langchain"),
        ("langchain", "from auditable_sdk.integrations.langchain import AuditMiddleware", "langchain"),
        ("langgraph", "from auditable_sdk.integrations.langgraph import instrument", "langgraph"),
    ],
)
def test_a_missing_extra_names_its_install_command(absent, statement, extra):
    out = python(
        f"sys.modules[{absent!r}] = None\ntry:\n    {statement}\nexcept ImportError as error:\n    print(error)"
    )
    assert f"pip install 'auditable-sdk[{extra}]'" in out

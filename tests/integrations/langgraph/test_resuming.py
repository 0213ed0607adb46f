"""A LangGraph process is killed after a payment, and another resumes it from its SQLite checkpointer."""

import signal
import sys
from pathlib import Path

import pytest

from support import column, finish, spawn, statuses, verified
from support.chats import links, runs

AGENT = """
import os, signal, sys
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
import auditable_sdk as audit
from auditable_ledger import faults
from auditable_sdk.integrations.langchain import AuditMiddleware
from auditable_sdk.integrations.langgraph import instrument
from support.chats import HELLO, THREAD, call, model

host, durability, point = sys.argv[1:]
faults.handler = lambda name: name == point and os.kill(os.getpid(), signal.SIGKILL)

@audit.gate(policy=lambda *_: (True, ""), reconcile=lambda action: "paid" if os.path.exists("bank") else None)
def pay(amount: int) -> str:
    "Pays."
    with open("bank", "a") as bank:
        print(amount, file=bank)
    return "paid"

with SqliteSaver.from_conn_string("checkpoints.db") as saver:
    if host == "agent":
        graph = create_agent(model(call("pay", amount=5)), [pay], middleware=[AuditMiddleware()], checkpointer=saver)
    else:
        builder = StateGraph(MessagesState).add_edge(START, "plan").add_sequence([
            ("plan", lambda state: {"messages": [("ai", "5")]}),
            ("settle", lambda state: {"messages": [("ai", pay(int(state["messages"][-1].content)))]}),
        ])
        graph = instrument(builder.compile(saver))
    begun = graph.get_state(THREAD).created_at
    print(graph.invoke(None if begun else HELLO, THREAD, durability=durability)["messages"][-1].content)
"""


@pytest.mark.parametrize(
    ("host", "durability", "point"),
    [
        ("agent", "async", "gate.after_outcome"),
        ("agent", "sync", "gate.after_effect"),
        ("nodes", "sync", "gate.after_effect"),
        ("nodes", "async", "gate.after_outcome"),
    ],
)
def test_one_payment_though_the_gate_has_no_key(sidecar, monkeypatch, host, durability, point):
    root = Path(__file__).parents[3]
    monkeypatch.setenv("PYTHONPATH", f"{root / 'tests'}:{root / 'examples'}")
    finish(spawn([sys.executable, "-c", AGENT, host, durability, point]), -signal.SIGKILL)
    assert finish(spawn([sys.executable, "-c", AGENT, host, durability, "never"])).endswith("paid\n")
    assert Path("bank").read_text() == "5\n" and statuses() == ["committed"] and runs() == ["t1"]
    assert column("select count(*) from steps where parent_id not in (select step_id from steps)") == [0]
    if host == "nodes":
        assert ("settle", "plan", "messages") in links()
    verified()

"""What `instrument` adds to LangGraph's own time, on a line of 20 nodes that do next to nothing."""

import asyncio
import itertools
import statistics
import time
from typing import TypedDict

import auditable_sdk as audit
from report import heading, ratio, stop_ledger

NODES = 20


class State(TypedDict):
    count: int
    note: str


def line():
    from langgraph.graph import START, StateGraph

    nodes = [(f"node_{n}", lambda state: {"count": state["count"] + 1}) for n in range(NODES)]
    return StateGraph(State).add_sequence(nodes).add_edge(START, "node_0")


def compare(label, plain, invoke, rounds):
    from auditable_sdk.integrations.langgraph import instrument

    graphs, times, threads = (plain, instrument(plain)), ([], []), itertools.count()
    for round in range(rounds):
        for which in (0, 1) if round % 2 else (1, 0):
            config = {"configurable": {"thread_id": f"{label} {next(threads)}"}} if plain.checkpointer else None
            began = time.perf_counter()
            state = invoke(graphs[which], {"count": 0, "note": "x" * 1000}, config)
            times[which].append(time.perf_counter() - began)
            assert state["count"] == NODES
    bare, recorded = (statistics.median(some[rounds // 10 :]) for some in times)
    ratio(f"{label}: {bare * 1e3:.2f} ms, instrumented {recorded * 1e3:.2f} ms", recorded / bare, 1.15)
    return rounds * NODES


def main(folder, quick):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.checkpoint.sqlite import SqliteSaver

    heading(f"A graph of {NODES} nodes: median time of an invocation")
    audit.configure(dir=folder / "graphs")
    rounds = 200 if quick else 1000
    with asyncio.Runner() as loop, SqliteSaver.from_conn_string(str(folder / "checkpoints.db")) as on_disk:
        ways = {"invoke": lambda graph, *given: graph.invoke(*given), "ainvoke": lambda g, *a: loop.run(g.ainvoke(*a))}
        savers = {"no checkpointer": None, "in memory": InMemorySaver(), "SQLite": on_disk}
        cases = [(way, kept) for way in ways for kept in savers if (way, kept) != ("ainvoke", "SQLite")]
        nodes = sum(compare(f"{way}, {kept}", line().compile(savers[kept]), ways[way], rounds) for way, kept in cases)
    assert audit.query("select count(*) as n from steps where kind = 'node'") == [{"n": nodes}]
    stop_ledger(folder / "graphs")

"""A gate with no key, inside a node: what is the same call again, and what is another."""

import types

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import CachePolicy, Command, RetryPolicy

import auditable_sdk as audit
from auditable_sdk.integrations.langgraph import instrument
from support import allow, deny, needs_approval
from support.chats import HELLO, THREAD, both_ways, held, runs, step

pytestmark = pytest.mark.usefixtures("ledger")
savers = pytest.mark.parametrize("saver", [lambda: None, InMemorySaver], ids=["no saver", "saver"])
RETRY = RetryPolicy(initial_interval=0, jitter=False)


def one(node, **options):
    return StateGraph(MessagesState).add_node("node", node, **options).add_edge(START, "node")


@pytest.fixture
def bank():
    paid, failures = [], [ConnectionError()]
    pay = audit.gate(policy=allow, name="small")(lambda: paid.append("small"))
    big = audit.gate(policy=needs_approval, name="big")(lambda: paid.append("big"))

    def then_fail(state):
        pay()
        if failures:
            raise failures.pop()

    return types.SimpleNamespace(
        paid=paid, pay=pay, node=lambda state: pay(), then_fail=then_fail, then_hold=lambda state: pay() or big()
    )


@savers
def test_each_call_of_a_subgraph_pays(bank, saver):
    inner = instrument(one(bank.node).compile())
    instrument(one(lambda state: [inner.invoke(HELLO) for _ in range(3)].pop()).compile(saver())).invoke(HELLO, THREAD)
    plain = one(inner).compile(saver())
    for _ in range(2):
        plain.invoke(HELLO, THREAD)
    assert len(bank.paid) == 5


def test_each_turn_pays_though_its_thread_begins_afresh(bank):
    for _ in range(2):
        instrument(one(bank.node).compile(InMemorySaver())).invoke(HELLO, THREAD)
    assert len(bank.paid) == 2 and runs() == ["t1"]


@savers
@pytest.mark.parametrize("shape", ["subgraph", "called graph", "plain inner retry", "fallback"])
def test_a_retry_pays_once(bank, saver, shape):
    inner = instrument(one(bank.then_fail).compile())
    retrying = one(bank.then_fail, retry_policy=RETRY).compile()
    card = audit.gate(policy=deny, fallback=lambda action: bank.then_fail(None))(lambda: None)
    node = {
        "subgraph": inner,
        "called graph": lambda state: inner.invoke(state),
        "plain inner retry": lambda state: retrying.invoke(state),
        "fallback": lambda state: card(),
    }[shape]
    instrument(one(node, retry_policy=RETRY).compile(saver())).invoke(HELLO, THREAD)
    assert bank.paid == ["small"]


RESUMES = {
    "from its checkpoint": lambda graph, invoke: invoke(graph, None, graph.get_state(THREAD).config),
    "after an edit": lambda graph, invoke: invoke(graph, None, graph.update_state(THREAD, HELLO, as_node=START)),
    "with a bound thread": lambda graph, invoke: invoke(graph.with_config(THREAD), Command(resume=True)),
    "with a flat config": lambda graph, invoke: invoke(graph, Command(resume=True), {"thread_id": "t1"}),
    "inside a chain": lambda graph, invoke: invoke(RunnableLambda(lambda _: graph.invoke(None)), 0, THREAD),
}


@both_ways
@pytest.mark.parametrize("how", RESUMES)
def test_a_resume_does_not_repeat_what_the_node_had_done(bank, how, invoke):
    graph = instrument(one(bank.then_hold).compile(InMemorySaver()))
    invoke(graph, HELLO, THREAD)
    audit.approve(held(), by="finance")
    assert "__interrupt__" not in RESUMES[how](graph, invoke)
    assert bank.paid == ["small", "big"] and runs() == ["t1"]


def test_gates_inside_a_gated_node_are_known_again_after_a_clean_error(bank):
    node = audit.gate(policy=allow, clean_errors=audit.ReviewRequired)(bank.then_hold)
    graph = instrument(one(node).compile(InMemorySaver()))
    graph.invoke(HELLO, THREAD)
    audit.approve(held(), by="finance")
    graph.invoke(None, THREAD)
    assert bank.paid == ["small", "big"]


def test_a_breakpoint_is_a_pause(bank):
    instrument(one(bank.node).compile(InMemorySaver(), interrupt_before=["node"])).invoke(HELLO, THREAD)
    assert step("LangGraph")["status"] == "paused" and bank.paid == []


def test_graphs_that_share_a_cache_do_not_share_results():
    def yes(state):
        return {"messages": ["yes"]}

    def no(state):
        return {"messages": ["no"]}

    cache, policy = InMemoryCache(), CachePolicy(key_func=lambda state: "same")
    graphs = [instrument(one(node, cache_policy=policy).compile(cache=cache)) for node in (yes, no)]
    assert [graph.invoke(HELLO)["messages"][-1].content for graph in graphs] == ["yes", "no"]


def test_a_resume_whose_first_superstep_is_done_renumbers_no_other(bank):
    graph = instrument(one(bank.then_hold).compile(InMemorySaver()))
    graph.invoke(HELLO, THREAD)
    (given,) = [state.config for state in graph.get_state_history(THREAD) if state.metadata["source"] == "input"]
    saver = graph.checkpointer.storage["t1"][""]
    for later in [id for id in saver if id > given["configurable"]["checkpoint_id"]]:
        del saver[later]  # as if the process had died before these were written
    graph.invoke(None, THREAD)
    assert bank.paid == ["small"]


def test_a_paused_turn_that_is_ended_and_begun_again_is_another(bank):
    graph = instrument(one(bank.then_hold).compile(InMemorySaver()))
    graph.invoke(HELLO, THREAD)
    graph.update_state(THREAD, None, as_node=END)
    graph.update_state(THREAD, HELLO, as_node=START)
    graph.invoke(None, THREAD)
    assert bank.paid == ["small", "small"]


def test_a_resume_at_a_subgraphs_own_checkpoint_is_still_the_same_turn(bank):
    inner = one(bank.then_hold).compile()
    graph = instrument(one(inner).compile(InMemorySaver()))
    graph.invoke(HELLO, THREAD)
    audit.approve(held(), by="finance")
    graph.invoke(None, graph.get_state(THREAD, subgraphs=True).tasks[0].state.config)
    assert bank.paid == ["small", "big"]


def test_a_gate_inside_a_shadow_gate_is_known_again(bank):
    node = audit.gate(policy=allow, mode="shadow")(bank.then_fail)
    instrument(one(node, retry_policy=RETRY).compile()).invoke(HELLO)
    assert bank.paid == ["small"]

import asyncio
import copy
import dataclasses
import functools
import json
import operator
import pickle
from typing import Annotated, TypedDict

import pydantic
import pytest
import yaml
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Overwrite, RetryPolicy, Send, interrupt

import auditable_sdk as audit
from auditable_sdk.integrations.langchain import AuditHandler
from auditable_sdk.integrations.langgraph import instrument
from support import allow, column, deny, echo, needs_approval, statuses, verified
from support.chats import THREAD, both_ways, held, links, runs, step, touched, tree

pytestmark = pytest.mark.usefixtures("ledger")


class State(TypedDict, total=False):
    a: int
    b: int
    c: int
    log: Annotated[list, operator.add]


@dataclasses.dataclass
class Fields:
    a: int = 0
    b: int = 0
    c: int | None = None

    def total(self):
        return self.a + self.b


class Model(pydantic.BaseModel):
    a: int = 0
    b: int = 0
    c: int | None = None

    def total(self):
        return self.a + self.b


def layers(*supersteps, schema=State):
    """A builder in which the nodes of each dict run side by side."""
    builder, before = StateGraph(schema), [START]
    for nodes in supersteps:
        for name, node in nodes.items():
            builder.add_node(name, node)
            builder.add_edge(before if len(before) > 1 else before[0], name)
        before = list(nodes)
    return builder


def graph_of(*supersteps, schema=State, saver=None, declare=None):
    return instrument(layers(*supersteps, schema=schema), declare).compile(saver)


@both_ways
@pytest.mark.parametrize("at_once", [1, 4])
def test_siblings_do_not_depend_on_each_other_and_a_reducer_has_all_its_writers(invoke, at_once):
    graph = graph_of(
        {"first": lambda s: {"a": 1, "log": ["first"], "unknown": 0}},
        {"left": lambda s: {"a": s["a"] + 1, "log": ["left"]}, "right": lambda s: {"b": s["a"], "log": s["log"]}},
        {"last": lambda s: {"c": s["a"] + len(s["log"])}},
    )
    assert invoke(graph, {}, {"max_concurrency": at_once})["c"] == 5
    assert links() == {
        ("left", "first", "a"),
        ("right", "first", "a"),
        ("right", "first", "log"),
        ("last", "left", "a"),
        *(("last", writer, "log") for writer in ("first", "left", "right")),
    }
    assert touched("last", "read") == {"a": "observed", "log": "observed"}
    assert touched("first", "write") == {"a": "observed", "log": "observed"}
    assert (step("last")["kind"], step("last")["result"]) == ("node", {"c": 5}) and len(runs()) == 1
    verified()


def test_an_overwrite_ends_a_reducers_history():
    graph_of(
        {"old": lambda s: {"log": [1]}},
        {"reset": lambda s: {"log": Overwrite([])}},
        {"new": lambda s: {"log": [2]}},
        {"last": lambda s: {"a": len(s["log"])}},
    ).invoke({})
    assert links() == {("last", "reset", "log"), ("last", "new", "log")}


def test_invocations_in_one_run_do_not_share_state_and_those_on_a_thread_do():
    nodes = {"read": lambda s: {"b": s.get("a", 0)}}, {"write": lambda s: {"a": 1}}
    with audit.run("both"):
        for _ in range(2):
            graph_of(*nodes).invoke({}, THREAD)
    assert links() == set() and runs() == ["both"]
    graph = graph_of(*nodes, saver=InMemorySaver())
    for _ in range(2):
        graph.invoke({"c": 0}, THREAD)
    assert links() == {("read", "write", "a")}
    graph.invoke({"a": 7}, THREAD)
    sql = "select o.kind from dependencies d join steps o on o.step_id = depends_on order by d.step_id"
    assert column(sql) == ["node", "graph"], "new input replaces what a node wrote"


@pytest.mark.parametrize("schema", [Fields, Model])
def test_fields_are_seen_and_a_returned_object_is_a_write(schema):
    graph = graph_of(
        {"one": lambda s: {"a": 1}},
        {"two": lambda s: {"b": 2}},
        {"field": lambda s: {"c": s.a}, "method": lambda s: None if s.total() else {}},
        {"whole": lambda s: schema(a=s.c)},
        schema=schema,
    )
    assert graph.invoke({})["a"] == 1
    assert touched("field", "read") == {"a": "observed"}
    assert touched("method", "read") == dict.fromkeys("abc", "inferred")
    assert touched("whole", "write").keys() == set("abc" if schema is Fields else "ab")


def by_key(key, state):
    return {"c": state[key]}


class Callable:
    def __call__(self, state):
        return {"c": state.get("a", 0)}

    def method(self, state, config):
        return {"c": sum(state[key] for key in "a")}


async def awaited(state):
    return {"c": state["a"] if "a" in state else state["b"]}


@pytest.mark.parametrize(
    "node",
    [
        functools.partial(by_key, "a"),
        Callable(),
        Callable().method,
        awaited,
        lambda s: {"c": s["ab"[s["a"] - 1]]},
        lambda s: {"c": s[f"{'A'.lower()}"]},
    ],
)
def test_only_the_reads_that_happen_are_observed(node):
    asyncio.run(graph_of({"node": node}).ainvoke({"a": 1, "b": 2}))
    assert touched("node", "read") == {"a": "observed"}


def mutate(state):
    state["a"] += 1
    return state


def keep(state):
    def later():
        return state

    return {"log": [type(later()).__name__]}


def matches(state):
    match state:
        case {"a": a}:
            return {"c": a}


USES_OF_A_DICT = [
    lambda s: {"log": [json.dumps(s), yaml.safe_dump(s), repr(s), f"{s}", type(s) is dict]},
    lambda s: {"log": [pickle.loads(pickle.dumps(s)), copy.deepcopy(s), s.copy(), s | {}]},
    lambda s: {**s, "c": len(s)},
    lambda s: {"log": list(s.items()) and list(s)},
    lambda s: {"log": ["{a}".format(**s), "{a}".format_map(s)]},
    lambda s: {"log": [type(locals()["s"]).__name__]},
    lambda s: {"log": [s == {"a": 1, "log": []}, bool(s)]},
    lambda s: {"log": [type(s if s["a"] else None).__name__, type([s, 1][0]).__name__]},
    lambda s: RunnableLambda(lambda real: {"log": [type(real).__name__]}),
    mutate,
    keep,
    matches,
]
USES_OF_AN_OBJECT = [
    lambda s: s,
    lambda s: {"c": len(dataclasses.asdict(s) if dataclasses.is_dataclass(s) else s.model_dump())},
    lambda s: {"c": len(s.__class__.__name__) + len(vars(s))},
    lambda s: copy.copy(s),
]


@pytest.mark.parametrize(
    ("schema", "node"),
    [(State, node) for node in USES_OF_A_DICT] + [(cls, n) for cls in (Fields, Model) for n in USES_OF_AN_OBJECT],
)
def test_a_node_can_do_anything_with_its_state_and_what_was_not_seen_is_inferred(schema, node):
    builder = layers({"node": node}, schema=schema)
    assert instrument(builder).compile(InMemorySaver()).invoke({"a": 1}, THREAD) == builder.compile().invoke({"a": 1})
    assert set(touched("node", "read").values()) == {"inferred"} and "b" in touched("node", "read")


def test_a_narrow_input_schema_declares_the_reads():
    class Narrow(TypedDict):
        a: int

    def node(state: Narrow):
        return {"c": len(state)}

    assert graph_of({"node": node}).invoke({"a": 1, "b": 2})["c"] == 1
    assert touched("node", "read") == {"a": "declared"}


def test_a_state_with_no_fields_is_one_channel():
    graph = graph_of({"one": lambda s: [1]}, {"two": lambda s: [len(s)]}, schema=Annotated[list, operator.add])
    assert graph.invoke([0]) == [0, 1, 2] and links() == {("two", "one", "__root__")}


@both_ways
def test_commands_write_and_sends_depend_on_their_sender(invoke):
    builder = layers({"plan": lambda s: Command(update={"a": 1}, goto=[Send("work", n) for n in (1, 2)])})
    builder.add_node("work", lambda n: [Command(update=[("log", [n])])])
    builder.add_node("sum", lambda s: {"c": sum(s["log"]) + s["a"]})
    builder.add_edge("work", "sum")
    assert invoke(instrument(builder.compile()), {})["c"] == 4
    assert links() == {("work", "plan", None), ("sum", "work", "log"), ("sum", "plan", "a")}
    assert column("select count(*) from dependencies where resource like '%/log'") == [2]
    assert sorted(column("select args from steps where name = 'work'")) == ['{"input":1}', '{"input":2}']
    assert touched("work", "read") == {}


def test_what_a_router_sends_depends_on_what_it_names():
    builder = layers({"one": lambda s: {"a": 2}}, {"two": lambda s: {"b": 5}}, {"route": lambda s: None})
    builder.add_node("work", lambda s: {"log": [s["n"]]})
    builder.add_conditional_edges("route", lambda s: [Send("work", {"n": n}) for n in range(s["a"])], ["work"])
    assert instrument(builder).compile().invoke({})["log"] == [0, 1]
    assert links() == {("work", "route", None), ("work", "one", "a")}
    assert set(column("select grade from dependencies")) == {"inferred"}


@both_ways
@pytest.mark.parametrize("handlers", [[], [AuditHandler()]], ids=["alone", "with a handler"])
def test_dependencies_pass_into_and_out_of_a_subgraph(invoke, handlers):
    deepest = layers({"deep": lambda s: {"c": s["c"] + 1}}).compile()
    inner = layers(
        {"in1": lambda s: {"c": s["a"]}}, {"nested": deepest}, {"in2": lambda s: {"log": [s["c"]]}}
    ).compile()
    graph = graph_of(
        {"first": lambda s: {"a": 1, "b": 1}},
        {"sub": inner},
        {"last": lambda s: {"a": s["b"] + s["c"] + len(s["log"])}},
    )
    assert invoke(graph, {}, {"callbacks": handlers})["a"] == 4
    paths = ["", "/first", "/sub", "/sub/in1", "/sub/nested", "/sub/nested/deep", "/sub/in2", "/last"]
    assert tree() == [f"LangGraph{path}" for path in paths]
    assert links() == {
        ("in1", "first", "a"),
        ("deep", "in1", "c"),
        ("in2", "deep", "c"),
        ("last", "first", "b"),
        ("last", "deep", "c"),
        ("last", "in2", "log"),
    }


def test_a_command_to_the_parent_is_a_write_and_no_failure():
    inner = layers({"leave": lambda s: Command(graph=Command.PARENT, update={"a": 3}, goto="last")}).compile()
    builder = layers({"sub": inner})
    builder.add_node("last", lambda s: {"b": s["a"]})
    assert instrument(builder.compile()).invoke({})["b"] == 3
    assert links() == {("last", "sub", "a")} and set(column("select status from steps")) == {"ok"}


def test_a_graph_called_inside_a_node_lies_inside_it():
    inner = layers({"inner": lambda s: {"a": echo(1)}}).compile(name="plain")
    recorded = instrument(layers({"inner": lambda s: {"a": 1}}).compile(name="recorded"))
    graph_of({"outer": lambda s: inner.invoke({}) | recorded.invoke({})}).invoke({})
    paths = ["", "/plain", "/plain/inner", "/plain/inner/echo", "/recorded", "/recorded/inner"]
    assert tree() == ["LangGraph", *(f"LangGraph/outer{path}" for path in paths)]


async def events(graph):
    found = [event async for event in graph.astream_events({"a": 1}, version="v2")]
    return [(event["event"], event["name"]) for event in found], found[-1]["data"]["output"]


def test_streams_and_the_original_are_unchanged():
    def some(state):
        yield {"b": 1}
        yield {"c": 2}

    async def some_async(state):
        for chunk in some(state):
            yield chunk

    chunks = RunnableLambda(some, some_async)

    sub = layers({"inner": lambda s: {"log": [s["a"]]}}).compile()
    plain = layers({"one": lambda s: {"a": s["a"] + 1}}, {"chunks": chunks}, {"sub": sub}).compile()
    expected = list(plain.stream({"a": 1}, stream_mode=["updates", "values"])), asyncio.run(events(plain))
    graph = instrument(instrument(plain)).with_config(tags=["again"])
    assert plain.invoke({"a": 1}) and tree() == []
    assert (list(graph.stream({"a": 1}, stream_mode=["updates", "values"])), asyncio.run(events(graph))) == expected
    assert graph.batch([{"a": 1}] * 2) == [plain.invoke({"a": 1})] * 2
    assert graph.get_graph(xray=True).draw_mermaid() == plain.get_graph(xray=True).draw_mermaid()
    assert graph.nodes["one"].invoke({"a": 1}) == {"a": 2}
    assert len(runs()) == 4 and len(tree()) == 4 * 6 and touched("chunks", "write").keys() == {"c"}


def test_the_consumer_of_a_stream_is_outside_it_and_can_leave():
    for _ in graph_of({"one": lambda s: {"a": 1}}, {"two": lambda s: {"b": 1}}).stream({}):
        echo(1)
        break
    assert sorted(tree()) == ["LangGraph", "LangGraph/one", "echo"] and step("LangGraph")["status"] == "cancelled"


def test_a_builder_can_grow_after_it_is_instrumented_and_declare_fills_from_the_state():
    original = layers({"one": lambda s: {"a": 4}})
    builder = instrument(original, {"two": {"writes": ["order/{a}"]}})
    builder.add_node("two", lambda s: None).add_edge("one", "two")
    builder.compile().invoke({})
    assert touched("two", "write") == {"4": "declared"} and list(original.nodes) == ["one"]
    with pytest.raises(TypeError, match="takes a StateGraph or a compiled graph"):
        instrument(RunnableLambda(str))


@pytest.mark.parametrize("kind", ["tasks", "inner graph"])
def test_a_part_that_is_skipped_on_resume_does_not_hide_a_later_call_like_it(kind):
    paid = []
    pay = audit.gate(policy=allow)(lambda: paid.append(1))
    inner = layers({"one": lambda s: pay()}, {"two": lambda s: interrupt("?") and pay()}).compile()

    @task
    def part():
        pay()

    def flow(state):
        if kind == "inner graph":
            return inner.invoke({})
        return part().result(), interrupt("?"), part().result()

    graph = instrument(entrypoint(InMemorySaver())(flow))
    graph.invoke({"a": 1}, THREAD)
    graph.invoke(Command(resume=True), THREAD)
    assert paid == [1, 1] and column("select status from steps where name = 'flow'") == ["paused", "ok"]


def test_a_node_that_fails_writes_nothing_and_each_retry_is_on_record_but_pays_once():
    paid = []
    pay = audit.gate(policy=allow)(lambda to: paid.append(to))

    def flaky(state):
        pay("x")
        raise ConnectionError("down")

    builder = StateGraph(State).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = instrument(builder.add_edge(START, "flaky").compile())
    with audit.run():
        for _ in range(2):
            with pytest.raises(ConnectionError):
                graph.invoke({})
    assert paid == ["x", "x"], "once for each invocation"
    assert column("select error from steps where name = 'flaky'") == ["ConnectionError: down"] * 6


class TestAGatedNode:
    @pytest.fixture
    def paid(self):
        return []

    @pytest.fixture
    def gated(self, paid):
        def gated(policy):
            @audit.gate(policy=policy, key="pay/{state.a}")
            def settle(state: State, config):
                paid.append(state["a"])
                return {"b": state["a"]}

            return {"plan": lambda s: {"a": 7}}, {"pay": settle}, {"tell": lambda s: {"c": s["b"]}}

        return gated

    @both_ways
    def test_is_one_step_and_pays_once(self, gated, paid, invoke):
        graph = graph_of(*gated(allow))
        assert [invoke(graph, {})["c"] for _ in range(2)] == [7, 7] and paid == [7]
        assert column("select status from steps where name = 'pay' order by started_at") == ["ok", "repeated"]
        assert links() == {("pay", "plan", "a"), ("tell", "pay", "b")} and len(tree()) == 8

    @pytest.mark.parametrize(("policy", "error"), [(deny, audit.ActionBlocked), (needs_approval, audit.ReviewRequired)])
    def test_raises_its_refusal_where_nothing_can_pause(self, gated, paid, policy, error):
        with pytest.raises(error):
            graph_of(*gated(policy)).invoke({}, THREAD)
        assert paid == []

    @both_ways
    @pytest.mark.parametrize("nested", [False, True])
    def test_pauses_until_it_is_approved_in_the_ledger(self, gated, paid, invoke, nested):
        nodes = [{"sub": layers(*gated(needs_approval)).compile()}] if nested else gated(needs_approval)
        graph = graph_of(*nodes, saver=InMemorySaver())
        assert invoke(graph, {}, THREAD)["__interrupt__"][0].value["action_id"] == held()
        assert invoke(graph, Command(resume=True), THREAD)["__interrupt__"] and paid == []
        audit.approve(held(), by="finance")
        assert invoke(graph, Command(resume=False), THREAD)["c"] == 7 and statuses() == ["committed"]
        assert column("select status from steps where kind = 'graph' order by started_at") == ["paused", "paused", "ok"]
        assert {("pay", "plan", "a"), ("tell", "pay", "b")} <= links()


def test_the_value_that_resumes_a_hold_answers_none_of_the_nodes_own_questions():
    pay = audit.gate(policy=needs_approval)(lambda: "paid")
    graph = graph_of(
        {"node": lambda s: {"log": [interrupt("before"), pay(), interrupt("after")]}}, saver=InMemorySaver()
    )
    (question,) = graph.invoke({}, THREAD)["__interrupt__"]
    graph.invoke(Command(resume={question.id: "first"}), THREAD)
    audit.approve(held(), by="finance")
    assert graph.invoke(Command(resume="for the hold"), THREAD)["__interrupt__"][0].value == "after"
    assert graph.invoke(Command(resume="second"), THREAD)["log"] == ["first", "paid", "second"]
    assert statuses() == ["committed"]


def test_a_resumed_node_does_not_depend_on_the_sibling_that_finished_while_it_was_paused():
    graph = graph_of(
        {"first": lambda s: {"a": 1}},
        {"done": lambda s: {"a": 2}, "asks": lambda s: {"b": s["a"] + interrupt("?")}},
        saver=InMemorySaver(),
    )
    graph.invoke({}, THREAD)
    assert (step("asks")["status"], step("asks")["error"]) == ("paused", None)
    assert graph.invoke(Command(resume=10), THREAD)["b"] == 11
    assert links() == {("asks", "first", "a")}

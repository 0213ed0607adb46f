import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM, GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableConfig, RunnableLambda, RunnableParallel, RunnablePassthrough
from langchain_core.tools import BaseTool, InjectedToolCallId, ToolException, tool

import auditable_sdk as audit
from auditable_sdk.integrations.langchain import AuditHandler
from auditable_sdk.integrations.langchain.runs import open_runs
from support import all_bytes, allow, column, deny, echo, statuses, verified
from support.chats import both_ways, call, links, model, runs, step, touched, tree


@pytest.fixture
def config(ledger, caplog):
    yield {"callbacks": [AuditHandler()]}
    assert open_runs == {}
    assert [record.message for record in caplog.get_records("call") if "callback" in record.message] == []


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [
            Document("Refunds take 5 days.", id="faq/1", metadata={"source": "faq.md"}),
            Document("Returns are free.", metadata={"source": "faq.md"}),
        ]


def rag():
    prompt = ChatPromptTemplate.from_template("{context} {question}")
    chat = GenericFakeChatModel(messages=iter(lambda: AIMessage("In 5 days."), None))
    context = RunnableParallel(context=Shelf(), question=RunnablePassthrough()).with_config(run_name="gather")
    return (context | prompt | chat | StrOutputParser()).with_config(run_name="rag")


async def drained(chunks):
    return "".join([chunk async for chunk in chunks])


WAYS = {
    "invoke": lambda chain, config: chain.invoke("when?", config),
    "ainvoke": lambda chain, config: asyncio.run(chain.ainvoke("when?", config)),
    "stream": lambda chain, config: "".join(chain.stream("when?", config)),
    "astream": lambda chain, config: asyncio.run(drained(chain.astream("when?", config))),
    "batch": lambda chain, config: chain.batch(["when?"], config)[0],
    "abatch": lambda chain, config: asyncio.run(chain.abatch(["when?"], config))[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_chain_is_one_run_with_its_parents_right(config, way):
    assert WAYS[way](rag(), config) == "In 5 days."
    assert sorted(tree()) == [
        "rag",
        "rag/ChatPromptTemplate",
        "rag/GenericFakeChatModel",
        "rag/StrOutputParser",
        "rag/gather",
        "rag/gather/RunnablePassthrough",
        "rag/gather/Shelf",
    ]
    assert len(runs()) == 1 and set(column("select status from steps")) == {"ok"}
    assert (step("rag")["args"], step("rag")["result"]) == ({"input": "when?"}, "In 5 days.")
    assert step("Shelf")["result"][0] == {"id": "faq/1", "text": "Refunds take 5 days.", "source": "faq.md"}
    read = touched("Shelf", "read")
    assert len(read) == 2 and read["faq%2F1"] == "observed"
    assert {("GenericFakeChatModel", "Shelf", None), ("StrOutputParser", "GenericFakeChatModel", None)} <= links()
    assert step("GenericFakeChatModel")["basis"] == "In 5 days."
    verified()


def test_each_input_of_a_batch_is_a_run_unless_one_encloses_them(config):
    chain = RunnableLambda(lambda x: echo(x), name="first") | RunnableLambda(lambda x: echo(-x), name="second")
    chain.batch([1, 2, 3], config)
    by_run = column("select json_group_array(abs(result + 0)) from steps where name = 'echo' group by run_id")
    assert sorted(by_run) == ["[1,1]", "[2,2]", "[3,3]"]
    with audit.run("all"):
        asyncio.run(chain.abatch([1, 2], config))
    assert column("select count(*) from steps where run_id = 'all'") == [10]


@both_ways
def test_the_thread_names_the_run_unless_a_run_encloses_it(config, invoke):
    chain, config = RunnableLambda(lambda x: echo(x)) | RunnableLambda(str), config | {"configurable": {"thread_id": 7}}
    invoke(chain, 1, config)
    with audit.run("outer"):
        invoke(chain, 1, config)
    assert column("select run_id from steps order by started_at") == ["7"] * 4 + ["outer"] * 4


def test_a_model_call_is_a_decision_with_its_name_tokens_and_basis(config):
    model(call("pay", "c1", amount=5)).invoke([HumanMessage("pay")], config)
    FakeListLLM(responses=["plain"]).invoke("older kind", config)
    decision = step("ScriptedModel")
    assert (decision["kind"], decision["model"], decision["basis"]) == ("decision", "scripted", "turn 0")
    assert decision["args"] == {"messages": [{"role": "user", "content": "pay"}]}
    assert decision["result"]["usage"] == {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}
    assert decision["result"]["tool_calls"] == [{"id": "c1", "name": "pay", "args": {"amount": 5}}]
    assert (step("FakeListLLM")["kind"], step("FakeListLLM")["result"]["content"]) == ("decision", "plain")


def decorated_tools(decorator):
    def look(id: int) -> dict:
        """Look."""
        return {"id": id}

    async def later(id: int) -> dict:
        """Look."""
        return {"id": id}

    class Subclassed(BaseTool):
        name: str = "named"
        description: str = "Look."

        @decorator(["self"])
        def _run(self, id: int) -> dict:
            return {"id": id}

    return [tool("named")(decorator([])(look)), tool("named")(decorator([])(later)), Subclassed()]


@pytest.mark.parametrize("which", range(3), ids=["sync", "async", "subclass"])
@pytest.mark.parametrize(
    "decorator", [lambda _: audit.tool, lambda ignore: audit.gate(policy=allow, ignore=ignore)], ids=["tool", "gate"]
)
def test_a_decorated_tool_that_two_handlers_see_is_one_step(config, decorator, which):
    made = decorated_tools(decorator)[which]
    config["callbacks"].append(AuditHandler({"named": {"reads": ["order/{id}"]}}))
    chain = (RunnablePassthrough() | made).with_config(run_name="chain")
    assert asyncio.run(chain.ainvoke({"id": 3}, config)) == {"id": 3}
    assert tree() == ["chain", "chain/RunnablePassthrough", "chain/named"]
    assert step("named")["result"] == {"id": 3} and touched("named", "read") == {"3": "declared"}


@both_ways
def test_what_a_plain_tool_calls_lies_inside_it_and_nothing_leaks_after(config, invoke):
    @tool
    def outer(value: int) -> int:
        """Calls others."""
        with audit.step("block"):
            RunnableLambda(lambda x: echo(x), name="inner").invoke(value)
        return echo(value)

    invoke(outer, {"value": 1}, config)
    echo(2)
    assert tree() == ["outer", "outer/block", "outer/block/inner", "outer/block/inner/echo", "outer/echo", "echo"]
    assert len(runs()) == 2


def test_declared_reads_and_writes_become_dependencies(ledger):
    save, load = tool("save", description="-")(lambda id: "saved"), tool("load", description="-")(lambda id: "x")
    handler = AuditHandler({"save": {"writes": ["order/{id}"]}, "load": {"reads": ["order/{id}", "other/{absent}"]}})
    for made in save, load:
        made.invoke({"id": "9"}, {"callbacks": [handler]})
    assert links() == {("load", "save", "9")}


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        ({"a": {"read": ["x"]}}, "has the key 'read'"),
        ({"a": ["x"]}, "must be a dict"),
        ({"a": {"reads": ["x/{"]}}, "brace"),
        ({"a": {"reads": ["x/{}"]}}, "names no argument"),
        (["a"], "maps names"),
    ],
)
def test_a_mistake_in_declare_fails_at_once(declare, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        AuditHandler(declare)


def test_failures_are_recorded_and_unchanged(config):
    def fail(how: str) -> str:
        """Fails."""
        raise ToolException(how)

    handled = tool("handled")(fail)
    handled.handle_tool_error = True
    assert handled.invoke(call("handled", how="softly"), config).status == "error"
    with pytest.raises(ToolException, match="hard"):
        tool(fail).invoke({"how": "hard"}, config)
    with pytest.raises(audit.ActionBlocked):
        tool("gated")(audit.gate(policy=deny)(fail)).invoke({"how": "never"}, config)
    assert [
        tuple(row.values()) for row in audit.query("select name, status, error from steps order by started_at")
    ] == [
        ("handled", "error", "softly"),
        ("fail", "error", "ToolException: hard"),
        ("gated", "refused", "never"),
    ]


def test_an_abandoned_stream_and_a_cancelled_tool_are_closed(config):
    chunks = GenericFakeChatModel(messages=iter(["In 5 days."]), name="chat").stream("when?", config)
    next(chunks)
    echo("between chunks")
    chunks.close()
    assert step("chat")["status"] == "cancelled" and step("echo")["parent_id"] is None

    @tool
    async def slow(x: int) -> None:
        """Waits."""
        waiting.set()
        await asyncio.Event().wait()

    async def cancel(runnable):
        task = asyncio.create_task(runnable.ainvoke({"x": 1}, config))
        await waiting.wait()
        task.cancel()
        await asyncio.wait([task])

    for runnable in RunnablePassthrough() | slow, slow:
        waiting = asyncio.Event()
        asyncio.run(cancel(runnable))
    assert column("select status from steps where name = 'slow'") == ["cancelled"] * 2


def test_a_secret_is_masked_in_every_step_that_passes_it_on(config, ledger):
    secret = "hunter2-hunter2"

    @tool
    @audit.tool
    def log_in(user: str) -> dict:
        """Logs in."""
        return {"password": secret}

    chain = log_in | RunnableLambda(lambda found: f"use {found['password']}") | model()
    assert secret in chain.invoke({"user": "u"}, config).content
    audit.flush()
    assert secret.encode() not in all_bytes(ledger.dir)


def test_injected_arguments_are_neither_recorded_nor_compared(config):
    paid = []

    def own_account(state, action):
        return action.args["config"]["configurable"]["account"] == "mine", "checked"

    @tool
    @audit.gate(policy=own_account, key="pay/{invoice}")
    def pay(invoice: str, config: RunnableConfig, call_id: Annotated[str, InjectedToolCallId]) -> str:
        """Pays."""
        paid.append(call_id)
        return "paid"

    for id in "c1", "c2":
        assert pay.invoke(call("pay", id, invoice="1"), config | {"account": "mine", "tags": [id]}).content == "paid"
    assert paid == ["c1"] and column("select args from steps") == ['{"invoice":"1"}'] * 2


class TestAGateWithNoKey:
    @pytest.fixture
    def sent(self):
        return []

    @pytest.fixture
    def send(self, sent):
        @audit.gate(policy=allow)
        def send(to: str) -> int:
            """Sends."""
            sent.append(to)
            if to == "timeout":
                raise TimeoutError
            return len(sent)

        return send

    def test_knows_a_re_execution_by_run_id_and_arguments(self, config, send, sent):
        made = tool(send)
        with audit.run("one"):
            answers = [made.invoke(call("send", id, to=to), config).content for id, to in ("1a", "1a", "2a", "1b")]
        with audit.run("two"):
            made.invoke(call("send", "1", to="a"), config)
            made.invoke({"to": "a"}, config)
            made.invoke({"to": "a"}, config)
        assert answers == ["1", "1", "2", "3"] and "".join(sent) == "aabaaa"
        assert column("select key from actions") == [None] * 6

    def test_counts_identical_calls_inside_one_tool(self, config, send, sent):
        twice = tool("twice", description="-")(lambda to: [send(to), send(to)])
        with audit.run():
            answers = [twice.invoke(call("twice", "1", to="a"), config).content for _ in range(2)]
        assert answers == ["[1, 2]"] * 2 and sent == ["a", "a"]

    def test_does_not_retry_what_is_in_doubt(self, config, send, sent):
        with audit.run(), pytest.raises(audit.ActionInDoubt):
            tool(send).with_retry(wait_exponential_jitter=False).invoke(call("send", "1", to="timeout"), config)
        assert sent == ["timeout"] and statuses() == ["in_doubt"]

    def test_tells_apart_the_turns_of_a_model_that_reuses_an_id(self, config, send, sent):
        chat, messages = model(*[call("send", "0", to="a")] * 2), [HumanMessage("go")]
        with audit.run():
            for _ in range(2):
                messages.append(chat.invoke(messages, config))
                messages.append(tool(send).invoke(messages[-1].tool_calls[0], config))
        assert sent == ["a", "a"]


def test_an_action_is_bound_to_the_decision_that_asked_for_it(config):
    pay = tool("pay", description="-")(audit.gate(policy=allow)(lambda amount: "paid"))
    with audit.run():
        asked = model(call("pay", amount=1)).invoke("first", config)
        model().invoke("a later decision, about something else", config)
        pay.invoke(asked.tool_calls[0], config)
    assert column("select basis from actions join steps s on s.step_id = decision_id") == ["turn 0"]


def test_runs_that_share_a_thread_pool_keep_their_records_and_a_bare_thread_is_blind(config):
    """Field fault 17."""

    @audit.source("stock/{item}")
    def stock(item):
        return 1

    @audit.gate(reads={"stock": "stock/{item}"}, policy=allow)
    def sell(item):
        return item

    @audit.gate(reads={"stock": "stock/{item}"}, policy=allow, require_read=True)
    def sell_strictly(item):
        return item

    def work(item):
        stock(item)
        together.wait()
        sell(item)
        pool.submit(sell, item).result()
        assert isinstance(pool.submit(sell_strictly, item).exception(), audit.ActionBlocked)

    def one_run(item):
        with audit.run(item):
            RunnableLambda(work).invoke(item, config)

    together = threading.Barrier(2)
    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(2) as agents:
        list(agents.map(one_run, "ab"))
    for row in audit.query("select run_id, args from steps where run_id in ('a', 'b')"):
        assert list(json.loads(row["args"]).values()) == [row["run_id"]]
    sql = "select run_id in ('a', 'b') own, blind, count(*) n from actions where status = 'committed' group by 1, 2"
    assert audit.query(sql) == [{"own": 0, "blind": 1, "n": 2}, {"own": 1, "blind": 0, "n": 2}]

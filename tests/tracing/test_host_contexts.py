"""What a host hands to a tool beside the model's arguments is neither recorded nor compared."""

import asyncio
import dataclasses
import json

import pytest

import auditable_sdk as audit
from support import allow, column, needs_approval, optional

pytestmark = pytest.mark.usefixtures("ledger")


def pydantic_ai():
    from pydantic_ai import RunContext, RunUsage
    from pydantic_ai.models.test import TestModel

    return RunContext(deps=object(), model=TestModel(), usage=RunUsage(), prompt="my IBAN")


def openai_agents():
    return pytest.importorskip("agents").RunContextWrapper(object())


def openai_agents_tool():
    made = pytest.importorskip("agents.tool_context").ToolContext
    return made(object(), tool_name="pay", tool_call_id="c1", tool_arguments="{}")


def adk_invocation():
    agents, sessions = map(optional, ["google.adk.agents", "google.adk.sessions"])
    session, service = sessions.Session(id="s", app_name="a", user_id="u"), sessions.InMemorySessionService()
    agent = agents.Agent(name="a")
    return agents.InvocationContext(session_service=service, invocation_id="i", agent=agent, session=session)


def adk_tool():
    return optional("google.adk.tools.tool_context").ToolContext(adk_invocation())


def adk_callback():
    return optional("google.adk.agents.callback_context").CallbackContext(adk_invocation())


def fastmcp():
    module = optional("fastmcp")
    return module.Context(module.FastMCP())


def llama_index():
    from llama_index.core.workflow import Context, StartEvent, StopEvent, Workflow, step

    class Flow(Workflow):
        @step
        async def only(self, event: StartEvent) -> StopEvent:
            return StopEvent()

    return Context(Flow())


def langgraph():
    return pytest.importorskip("langgraph.runtime").Runtime(context=object())


HOSTS = [
    *(pydantic_ai, openai_agents, openai_agents_tool, adk_invocation, adk_tool, adk_callback),
    *(fastmcp, llama_index, langgraph),
]


def recorded():
    return [json.loads(args) for args in column("select args from steps order by seq")]


@pytest.mark.parametrize("context", HOSTS)
def test_a_repeat_with_another_context_is_the_same_call(context):
    given, contexts = [], [context(), context()]

    @audit.gate(policy=allow, key="pay/{invoice}")
    def pay(anything: int, invoice):
        given.append(anything)

    for each in contexts:
        pay(each, "1")
    assert len(given) == 1 and given[0] is contexts[0] and recorded() == [{"invoice": "1"}] * 2


@pytest.mark.parametrize("context", HOSTS)
def test_an_observed_call_leaves_its_context_out(context):
    audit.tool(lambda tool_context, n: n)(context(), 1)
    assert recorded() == [{"n": 1}]


def test_an_observed_call_leaves_out_a_context_whatever_its_parameter_is_called():
    audit.tool(lambda c, n: n)(pydantic_ai(), 1)
    assert recorded() == [{"n": 1}]


def test_a_context_among_variadic_arguments_is_left_out():
    audit.gate(policy=allow, name="any")(lambda *args, **kwargs: None)(pydantic_ai(), 1, c=pydantic_ai(), n=2)
    assert recorded() == [{"args": [1], "kwargs": {"n": 2}}]


@pytest.mark.parametrize("module", ["shop", "workflows.payments", "agents", "mcp_tools"])
@pytest.mark.parametrize("name", ["Context", "Store", "RunContext", "RunnableConfig", "StreamWriter"])
@pytest.mark.parametrize("as_text", [False, True])
def test_a_users_class_with_a_hosts_name_is_an_ordinary_argument(module, name, as_text):
    cls = dataclasses.make_dataclass(name, ["tenant"], namespace={"__module__": module})
    names = {name: cls}
    exec(f"def pay(ctx: {repr(name) if as_text else name}): pass", names)
    pay = audit.gate(policy=allow, key="only")(names["pay"])
    pay(cls("acme"))
    with pytest.raises(audit.KeyConflict):
        pay(cls("globex"))
    assert recorded()[0] == {"ctx": {"tenant": "acme"}}


def test_an_approved_call_runs_in_a_later_pydantic_ai_run():
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.test import TestModel

    @audit.gate(policy=needs_approval, key="refund/{order}")
    def refund(c: RunContext[dict], order: str) -> str:
        return "PAID"

    agent = Agent(TestModel(), tools=[refund], deps_type=dict)
    with pytest.raises(audit.ReviewRequired) as held:
        asyncio.run(agent.run("my IBAN", deps={"db": 1}))
    audit.approve(held.value.action_id, by="finance")
    assert "PAID" in asyncio.run(agent.run("again", deps={"db": 2})).output
    assert column("select args from actions") == ['{"order":"a"}']

"""Real CrewAI crews with a scripted model. CrewAI is imported here, away from the home directory."""

import atexit
import json
import os
import shutil
import tempfile
import types
from unittest import mock

import pytest
from pydantic import Field

import auditable_sdk as audit
from support import column

_home = tempfile.mkdtemp(prefix="crewai-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
AWAY = {"HOME": _home, "CREWAI_STORAGE_DIR": _home, "CREWAI_TESTING": "true"}  # else a first run collects traces

with mock.patch.dict(os.environ, AWAY):
    import crewai
    from crewai import hooks as hooks
    from crewai.tools import tool as tool

    from auditable_sdk.integrations.crewai import instrument


class Scripted(crewai.BaseLLM):
    """Plays its turns in order: a call or a list of calls, a final answer, an error, or a function that gives one."""

    script: object = Field(exclude=True)
    native: bool

    def supports_function_calling(self):
        return self.native

    def call(self, messages, *args, **kwargs):
        self.script.shown.append([dict(message) for message in messages])
        turn = self.script.turns.pop(0) if self.script.turns else "done"
        if callable(turn):
            turn = turn()
        if isinstance(turn, Exception):
            raise turn
        self._track_token_usage_internal({"prompt_tokens": 10 * len(messages), "completion_tokens": 7})
        if isinstance(turn, str):
            return turn if kwargs.get("tools") else f"Final Answer: {turn}"
        if not self.native:
            return f"Thought: I should {turn[0]}.\nAction: {turn[0]}\nAction Input: {json.dumps(turn[1])}"
        calls = turn if isinstance(turn, list) else [turn]
        return [{"id": "call_0", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls]


class Script:
    def __init__(self, turns):
        self.turns, self.shown = list(turns), []


def agent(*turns, tools=(), native=False, role="clerk", **options):
    llm = options.pop("llm", None) or Scripted(model="scripted-1", script=Script(turns), native=native)
    tools = [one if isinstance(one, crewai.tools.BaseTool) else tool(one) for one in tools]
    return crewai.Agent(
        role=role, goal="g", backstory="b", llm=llm, tools=tools, respect_context_window=False, **options
    )


def task(name, worker, **options):
    return crewai.Task(name=name, description=f"Do {name}.", expected_output="A line", agent=worker, **options)


def plain_crew(*work, **options):
    """A crew of these tasks, where an agent stands for one task of its own."""
    tasks = [one if isinstance(one, crewai.Task) else task("settle", one) for one in work]
    options.setdefault("agents", list({id(one.agent): one.agent for one in tasks if one.agent}.values()))
    return crewai.Crew(tasks=tasks, **options)


def crew(*work, declare=None, **options):
    return instrument(plain_crew(*work, **options), declare)


def told(worker):
    """The tool results in the last conversation that its model was shown."""
    messages = worker.llm.script.shown[-1]
    written = [m["content"] for m in messages if m["role"] == "assistant" and "Observation: " in (m["content"] or "")]
    native = [m["content"] for m in messages if m["role"] == "tool"]
    return native or [text.split("Observation: ")[1].split("\n\n")[0].strip() for text in written]


def steps(kind="tool_call"):
    rows = audit.query("select name, status from steps where kind = ? order by started_at", [kind])
    return [(row["name"], row["status"]) for row in rows]


def tree():
    """Each step as the path of names that leads to it."""
    paths = {}
    for row in audit.query("select step_id, parent_id, name from steps order by started_at"):
        paths[row["step_id"]] = f"{paths[row['parent_id']]}/{row['name']}" if row["parent_id"] else row["name"]
    return list(paths.values())


def rests_on(kind):
    sql = """select s.name || ' < ' || o.name from dependencies d join steps s using (step_id)
        join steps o on o.step_id = d.depends_on where s.kind = ? and d.resource is null"""
    return sorted(column(sql, kind))


# CrewAI reads its own deprecated fields, and objects to local functions as callbacks.
QUIET = pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai", "ignore:.*cannot be saved in a checkpoint")
READ = "get_budget", {"team": "ops"}


def paying(amount, invoice="1"):
    return "pay", {"team": "ops", "invoice": invoice, "amount": amount}


@pytest.fixture(params=[False, True], ids=["text", "native"])
def native(request):
    return request.param


@pytest.fixture(autouse=True)
def desk(ledger, monkeypatch, caplog):
    """A budget of 5000, its source, and `gated(...)`, which makes a `pay`. No hook may have failed meanwhile."""
    for name, value in AWAY.items():
        monkeypatch.setenv(name, value)
    books = types.SimpleNamespace(left=5000, paid=[], reads=0)

    @audit.source("budget/{team}")
    def get_budget(team: str) -> dict:
        """Say what is left."""
        books.reads += 1
        return {"remaining": books.left}

    def within_budget(state, action):
        return state["budget"]["remaining"] >= action.args["amount"], f"{state['budget']['remaining']} left"

    def gated(then=lambda: None, policy=within_budget, **options):
        @audit.gate(reads={"budget": "budget/{team}"}, writes=["budget/{team}"], policy=policy, name="pay", **options)
        def pay(team: str, invoice: str, amount: int) -> str:
            """Pay an invoice."""
            books.left -= amount
            books.paid.append(amount)
            then()
            return f"paid {amount}"

        return pay

    def cut_then(turn, left=1200):
        return lambda: setattr(books, "left", left) or turn

    books.get_budget, books.gated, books.cut_then = get_budget, gated, cut_then
    theirs = {point: hooks.get_hooks(point) for point in hooks.InterceptionPoint}
    yield books
    for point, before in theirs.items():
        for hook in hooks.get_hooks(point):
            if hook not in before:
                hooks.unregister_hook(point, hook)
    assert [record.message for record in caplog.get_records("call") if "could not be recorded" in record.message] == []

import pytest
from crewai import Agent, BaseLLM, Crew, Process, Task
from crewai.tools import BaseTool, tool

from auditable_sdk.integrations.crewai import instrument
from auditable_sdk.integrations.lowering import lower
from support.lowered_tools import BUDGET, bare_pay, edges, findings, gated_pay, get_budget, named, never

BARRIER, ESCALATION = "missing_revalidation_barrier", "scope_escalation_across_handoff"


class Silent(BaseLLM):
    def call(self, *args, **kwargs):
        never()


class Send(BaseTool):
    name: str = "send"
    description: str = "Not decorated."

    def _run(self, team: str):
        never()


def agent(role, *tools, **settings):
    made = [each if isinstance(each, BaseTool) else tool(each) for each in tools]
    return Agent(role=role, goal="g", backstory="b", llm=Silent(model="silent"), tools=made, **settings)


def task(name, agent=None, **settings):
    return Task(name=name, description=name, expected_output="text", agent=agent, **settings)


def crew(paying, first=None, second=None):
    reader, payer = agent("reader", get_budget), agent("payer", paying)
    tasks = [task("check", reader, **first or {}), task("pay", payer, **second or {})]
    return Crew(agents=[reader, payer], tasks=tasks)


@pytest.mark.parametrize("form", [lambda made: made, instrument])
def test_a_gate_is_a_barrier_in_a_crew(form):
    assert findings(form(crew(bare_pay))) == [
        ("flippable_dependency_annotation", "check/get_budget"),
        ("missing_human_gate", "pay/bare_pay"),
        (BARRIER, "pay/bare_pay"),
        (ESCALATION, "pay"),
    ]
    assert findings(form(crew(gated_pay))) == []


def test_a_task_with_no_context_rests_on_no_earlier_read():
    alone = crew(bare_pay, second={"context": []})
    assert named(alone, BARRIER) == [] and named(alone, "write_with_no_prior_read") == ["pay/bare_pay"]


def test_human_input_comes_after_the_tasks_own_tools():
    assert named(crew(bare_pay, first={"human_input": True}), "missing_human_gate") == []
    assert named(crew(bare_pay, second={"human_input": True}), "missing_human_gate") == ["pay/bare_pay"]


def test_declare_covers_a_tool_that_is_not_decorated():
    assert lower(crew(Send()))["notes"][0].endswith(": send.")
    assert named(instrument(crew(Send()), {"send": {"writes": [BUDGET]}}), BARRIER) == ["pay/send"]


def test_async_tasks_run_side_by_side():
    one = agent("one")
    tasks = [task("a", one), task("b", one, async_execution=True), task("c", one, async_execution=True), task("d", one)]
    assert edges(Crew(agents=[one], tasks=tasks)) == {("a", "b"), ("a", "c"), ("a", "d"), ("b", "d"), ("c", "d")}


def test_delegation_reaches_a_coworkers_tools():
    desk, payer = agent("desk", allow_delegation=True), agent("payer", bare_pay)
    managed = Crew(agents=[payer], tasks=[task("t")], process=Process.hierarchical, manager_llm=Silent(model="silent"))
    for team in Crew(agents=[desk, payer], tasks=[task("t", desk)]), managed:
        assert named(team, ESCALATION) == ["t/payer"] and named(team, "unbounded_execution_topology") == []

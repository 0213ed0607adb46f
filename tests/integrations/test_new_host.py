"""The seam for hosts, through a framework that the package has no integration for."""

import asyncio

import pytest
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import auditable_sdk as audit
from auditable_sdk.integrations._host import Host
from support import allow, column, deny, needs_approval, statuses, verified
from support.pydantic_ai_host import Audited

pytestmark = pytest.mark.usefixtures("ledger")


def call(name, id, /, **arguments):
    return ToolCallPart(name, arguments, id)


def agent(tools, *turns, declare=None):
    """Each turn is a tool call, or a function that returns one."""

    def answer(messages, info):
        done = sum(isinstance(message, ModelResponse) for message in messages)
        turn = turns[done] if done < len(turns) else TextPart("done")
        return ModelResponse([turn() if callable(turn) else turn])

    model = FunctionModel(answer, model_name="scripted")
    return Agent(model, tools=tools, capabilities=[Audited(declare)], output_type=[str, DeferredToolRequests])


def run(agent, *prompt, **options):
    return asyncio.run(agent.run(*prompt, **options))


def told(result):
    parts = [part for message in result.all_messages() for part in message.parts]
    return [part.content for part in parts if isinstance(part, ToolReturnPart)]


def paying(paid, then=lambda: "paid", **options):
    @audit.gate(**{"policy": allow, "name": "pay"} | options)
    def pay(to: str):
        paid.append(to)
        return then()

    return pay


def test_a_stale_payment_is_refused_and_rests_on_its_read_and_its_decision():
    world = {"left": 100}

    @audit.source("budget/{team}")
    def budget(team: str) -> int:
        return world["left"]

    def cut_then_pay():
        world["left"] = 10
        return call("pay", "2", to="x")

    pay = paying(paid := [], reads={"budget": "budget/ops"}, policy=lambda state, _: (state["budget"] > 50, "too low"))
    result = run(agent([budget, pay], call("budget", "1", team="ops"), cut_then_pay), "Pay x.")
    assert told(result) == [100, "pay was not run: too low; budget/ops: was 100, is 10."] and paid == []
    steps = ["scripted ok", "budget ok", "scripted ok", "pay refused", "scripted ok"]
    assert column("select name || ' ' || status from steps order by started_at") == steps
    assert column("select run_id from runs") == [result.conversation_id]
    decided = "select verdict, blind, d.basis, d.model from actions join steps d on d.step_id = decision_id"
    assert audit.query(decided) == [{"verdict": "ROLLBACK", "blind": 0, "basis": "calls pay", "model": "scripted"}]
    behind = """select o.name from steps s join dependencies using (step_id) join steps o on o.step_id = depends_on
        where s.basis = 'calls pay' order by 1"""
    assert column(behind) == ["budget", "scripted"]
    verified()


def test_a_hold_pauses_until_the_ledger_approves_it_and_a_second_resume_repeats_nothing():
    clerk = agent([paying(paid := [], policy=needs_approval)], call("pay", "1", to="x"))
    paused = run(clerk, "Pay x.")

    def resume():
        answers = DeferredToolResults(approvals={"1": True})
        return run(clerk, message_history=paused.all_messages(), deferred_tool_results=answers)

    assert isinstance(resume().output, DeferredToolRequests) and paid == []
    audit.approve(paused.output.metadata["1"]["action_id"], by="finance")
    assert told(resume()) == told(resume()) == ["paid"]
    assert paid == ["x"] and statuses() == ["committed"]
    assert column("select status from steps where name = 'pay' order by seq")[-2:] == ["ok", "repeated"]


def test_a_model_that_reuses_an_id_pays_each_time_that_it_asks():
    run(agent([paying(paid := [])], *[call("pay", "0", to="x")] * 2), "Pay x twice.")
    assert paid == ["x", "x"]


@pytest.mark.parametrize("caught", [False, True])
def test_the_model_hears_of_a_doubt_even_if_the_tool_hides_it(caught):
    def time_out():
        raise TimeoutError("no answer")

    pay = paying(paid := [], time_out, key="pay/{to}")

    def checkout(to: str) -> str:
        try:
            return pay(to)
        except TimeoutError:
            if caught:
                return "Try another card."
            raise

    texts = told(run(agent([checkout], call("checkout", "1", to="x"), call("checkout", "2", to="x")), "Pay x."))
    assert [("may have run" in text, "Do not try it another way" in text) for text in texts] == [(True, True)] * 2
    assert "no answer" in texts[0] and paid == ["x"] and statuses() == ["in_doubt"]


def test_a_repeat_whose_result_is_incomplete_tells_the_model_that_it_has_run():
    pay = paying(paid := [], lambda: {"id": 7, "password": "hunter2-hunter2"}, key="pay/{to}")
    _, again = told(run(agent([pay], call("pay", "1", to="x"), call("pay", "2", to="x")), "Pay x."))
    assert "already run" in again and "hunter2" not in again and paid == ["x"]


def test_an_error_that_leaves_no_doubt_is_the_frameworks_and_a_plain_tool_can_be_declared():
    def lookup(id: int) -> str:
        return {7: "paid"}[id]

    turns = call("lookup", "1", id=7), call("lookup", "2", id=8)
    with pytest.raises(KeyError):
        run(agent([lookup], *turns, declare={"lookup": {"reads": ["order/{id}"]}}), "Look.")
    assert column("select status from steps where name = 'lookup' order by seq") == ["ok", "error"]
    assert column("select resource from touches order by 1") == ["order/7", "order/8"]


def test_a_refusal_also_warns_of_a_doubt_that_came_before_it():
    first, second = paying([], lambda: 1 / 0), paying([], policy=deny, name="backup")
    with Host().tool_call("checkout", {}) as step:
        try:
            first("x")
        except ZeroDivisionError:
            second("x")
    assert step.outcome.kind == "refused" and step.outcome.text.startswith("backup was not run")
    (in_doubt,) = column("select action_id from actions where status = 'in_doubt'")
    assert step.outcome.text.endswith(f"Do not try it another way: action {in_doubt} must be settled first.")


def test_a_cancellation_passes_through_though_it_leaves_a_doubt():
    def cancel():
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError), Host().tool_call("checkout", {}) as step:
        paying([], cancel)("x")
    assert step.outcome.kind == "in_doubt"

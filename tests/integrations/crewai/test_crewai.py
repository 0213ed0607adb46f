"""What an instrumented crew records."""

import asyncio
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import auditable_sdk as audit
from support import EXAMPLES, all_bytes, column, crews, finish, python, spawn, verified
from support.crews import (
    READ,
    agent,
    crew,
    crewai,
    hooks,
    instrument,
    paying,
    plain_crew,
    rests_on,
    steps,
    task,
    told,
    tree,
)

desk, native, pytestmark = crews.desk, crews.native, crews.QUIET


def lookup(id: str) -> str:
    """Find an order."""
    return f"order {id}"


LOOKUP = "lookup", {"id": "7"}


def test_the_example_is_refused_then_pays_what_is_left_and_keeps_out_of_home(tmp_path):
    (home := tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if "CREWAI" not in name} | {"HOME": str(home)}
    audit.flush()
    env["AUDITABLE_DIR"] = str(tmp_path / "own")
    out = finish(spawn([sys.executable, EXAMPLES / "with_crewai.py"], env=env))
    assert "The model reads: pay was not run: 1200 left; budget/ops: remaining was 5000, is 1200." in out
    assert [" ".join(line.split()) for line in out.split("\n\n")[-1].splitlines()] == [
        "crew payables ok",
        "task settle ok",
        "agent clerk ok",
        "decision scripted ok",
        "tool_call get_budget ok scripted",
        "decision scripted ok get_budget, scripted",
        "tool_call pay refused get_budget (budget/ops), scripted",
        "decision scripted ok pay, scripted",
        "tool_call pay ok get_budget (budget/ops), scripted",
        "decision scripted ok pay, scripted",
    ]
    assert list(home.iterdir()) == []


def test_a_kickoff_is_one_run_of_nested_steps(desk, native):
    clerk = agent(READ, paying(900), "all paid", tools=[desk.get_budget, desk.gated()], native=native, role="clerk\n")
    assert crew(clerk, name="payables").kickoff({"week": 9}).raw == "all paid"

    inside = ["scripted-1", "get_budget", "scripted-1", "pay", "scripted-1"]
    inside = [f"payables/settle/clerk/{name}" for name in inside]
    assert tree() == ["payables", "payables/settle", "payables/settle/clerk", *inside]
    assert column("select distinct status from steps") == ["ok"]
    assert column("select distinct agent from steps where kind <> 'crew'") == ["clerk"]
    assert column("select count(*) from runs") == [1]
    assert audit.query("select args, result from steps where kind = 'crew'") == [
        {"args": '{"week":9}', "result": '"all paid"'}
    ]
    assert rests_on("tool_call") == ["get_budget < scripted-1", "pay < scripted-1"]
    assert rests_on("decision") == ["scripted-1 < get_budget", "scripted-1 < pay", *["scripted-1 < scripted-1"] * 2]
    verified()


def decisions():
    rows = audit.query("select * from steps where kind = 'decision' order by started_at")
    return [row | {"args": json.loads(row["args"]), "result": json.loads(row["result"] or "null")} for row in rows]


def bound_decision():
    (detail,) = column("select detail from payloads join actions on payloads.seq = intent_seq")
    return json.loads(detail)["decision"]


def test_a_gate_is_bound_to_the_decision_that_asked_for_it(desk, native):
    clerk = agent(READ, paying(900), tools=[desk.get_budget, desk.gated()], native=native)
    crew(clerk).kickoff()
    _, asked, _ = decisions()
    shown = clerk.llm.script.shown[1]
    assert [message["role"] for message in asked["args"]["messages"]] == [message["role"] for message in shown]
    assert "5000" in json.dumps(asked["args"])
    assert asked["result"]["tool_calls"] == [
        {"id": "call_0" if native else None, "name": "pay", "args": paying(900)[1]}
    ]
    assert asked["result"]["usage"].items() >= {"input_tokens": 10 * len(shown), "output_tokens": 7}.items()
    bound = bound_decision()
    assert (bound["step"], bound["model"]) == (asked["step_id"], "scripted-1")
    assert bound["basis"].startswith("calls pay" if native else "Thought: I should pay.")


@pytest.fixture
def provider():
    """CrewAI's own OpenAI client, and a server here that gives it `replies`. None is a failure."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = 400, {"error": {"message": "overloaded"}}
            if self.path.endswith("/chat/completions") and (reply := replies.pop(0)):
                choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **reply}}
                usage = {
                    "prompt_tokens": 100 + len(replies),
                    "completion_tokens": 9,
                    "total_tokens": 109 + len(replies),
                }
                status, body = 200, {"id": "r", "model": "gpt-4o", "choices": [choice], "usage": usage}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield replies, lambda: crewai.LLM(model="gpt-4o", api_key="test", base_url=url, max_retries=0)
        server.shutdown()


def test_a_real_provider_gives_one_decision_for_each_request_with_its_own_tokens(desk, provider):
    call = {"id": "c1", "type": "function", "function": {"name": "pay", "arguments": json.dumps(paying(900)[1])}}
    replies, llm = provider
    replies += [None, {"content": None, "tool_calls": [call]}, {"content": "all paid"}]
    assert crew(agent(tools=[desk.gated()], llm=llm())).kickoff().raw == "all paid"

    failed, asked, answered = decisions()
    assert failed["status"] == "error" and "overloaded" in failed["error"]
    assert asked["result"] == {
        "content": "",
        "tool_calls": [{"id": "c1", "name": "pay", "args": paying(900)[1]}],
        "usage": {"input_tokens": 101, "output_tokens": 9, "total_tokens": 110},
    }
    assert (answered["model"], answered["result"]["usage"]["input_tokens"]) == ("gpt-4o", 100)
    assert bound_decision()["step"] == asked["step_id"]


@pytest.mark.parametrize("through", ["a tool", "a callback"])
def test_a_gate_is_not_bound_to_the_later_decision_of_an_async_task_beside_it(desk, through):
    asked, overtaken, pay = threading.Event(), threading.Event(), desk.gated()

    def settle(_: object = None) -> None:
        """Pay once the other task has decided."""
        asked.set()
        overtaken.wait(60)
        pay("ops", "1", 10)

    def note() -> None:
        """Say that a decision has been made."""
        overtaken.set()

    turns, callback = ([("settle", {})], None) if through == "a tool" else ([], settle)
    first = task("a", agent(*turns, tools=[settle], role="payer"), async_execution=True, callback=callback)
    other = agent(lambda: asked.wait(60) and ("note", {}), tools=[note], role="other")
    crew(first, task("b", other, async_execution=True), task("c", other)).kickoff()
    assert column("select agent from steps where step_id = ?", bound_decision()["step"]) == ["payer"]


def test_planned_steps_that_run_side_by_side_keep_their_own_decisions(desk):
    from crewai.events.types.llm_events import LLMCallType

    begun, overtaken, paid = threading.Event(), threading.Event(), threading.Event()

    def reply(messages, available_functions):
        if available_functions:
            plan = [{"step_number": n, "description": name} for n, name in enumerate(["PAY", "IDLE"], 1)]
            return json.dumps({"plan": "both", "steps": plan, "ready": True})
        if len(messages) == 2 and "Current Step\nIDLE" in messages[1]["content"]:
            overtaken.set()
            paid.wait(60)
        elif len(messages) == 2 and "Current Step\nPAY" in messages[1]["content"]:
            begun.set()
            overtaken.wait(60)
            return [{"id": "c", "function": {"name": "pay", "arguments": json.dumps(paying(10)[1])}}]
        return "done"

    class Planner(crews.Scripted):
        def call(self, messages, *args, available_functions=None, from_agent=None, **kwargs):
            if "Current Step\nIDLE" in messages[-1]["content"]:
                begun.wait(60)
            self._emit_call_started_event(messages, from_agent=from_agent)
            answer = reply(messages, available_functions)
            self._emit_call_completed_event(answer, LLMCallType.LLM_CALL, from_agent=from_agent)
            return answer

    llm, config = Planner(model="planner", script=None, native=True), crewai.PlanningConfig(observe_steps=False)
    crew(agent(tools=[desk.gated(paid.set)], llm=llm, planning_config=config)).kickoff()
    assert column("select distinct status from steps") == ["ok"]
    assert bound_decision()["basis"] == "calls pay"


def test_a_call_that_nothing_ran_for_is_not_recorded_as_done():
    delegate = "delegate_work_to_coworker", {"task": "Pay it", "context": "", "coworker": "clerk"}
    boss = agent(delegate, delegate, role="boss", allow_delegation=True)
    clerk = agent("paid", ("invented", {}), tools=[lookup], native=True)
    declare = {"delegate_work_to_coworker": {"writes": ["job"]}, "invented": {"writes": ["thing"]}}
    crew(task("a", boss), task("b", clerk), declare=declare).kickoff()
    assert [status for _, status in steps()] == ["ok", "refused", "error"]
    assert column("select resource from touches") == ["job"]


def test_arguments_that_do_not_fit_are_an_error_for_the_users_tools_and_for_crewais(native):
    turns = ("lookup", {"order": 7}), ("delegate_work_to_coworker", {"task": "x"})
    boss = agent(*turns, tools=[lookup], native=native, role="boss", allow_delegation=True)
    crew(boss, agents=[boss, agent()]).kickoff()
    assert steps() == [("lookup", "error"), ("Delegate work to coworker", "error")]
    assert all("validation failed" in error for error in column("select error from steps where kind = 'tool_call'"))


def test_tool_calls_made_side_by_side_each_rest_on_their_decision(desk):
    together = threading.Barrier(3, timeout=60)

    def wait(n: int) -> int:
        """Wait for the others."""
        together.wait()
        return n

    crew(agent([("wait", {"n": n}) for n in range(3)], tools=[wait], native=True)).kickoff()
    assert sorted(column("select args || result from steps where name = 'wait'")) == [
        f'{{"n":{n}}}{n}' for n in range(3)
    ]
    assert rests_on("tool_call") == ["wait < scripted-1"] * 3
    assert steps("decision") == [("scripted-1", "ok")] * 2


def test_declare_gives_resources_to_tools_by_either_name_and_to_tasks(native):
    named = crews.tool("Find Order")(lookup)
    clerk = agent(LOOKUP, ("find_order", {"id": "8"}), tools=[lookup, named], native=native)
    made = crew(clerk, declare={"lookup": {"reads": ["order/{id}"]}, "settle": {"writes": ["report/{week}"]}})
    assert instrument(made, {"find_order": {"writes": ["note/{id}"]}}) is made
    made.kickoff({"week": 9})
    touches = "select name || ' ' || mode || ' ' || resource || ' ' || grade from touches join steps using (step_id)"
    assert sorted(column(touches)) == [
        "Find Order write note/8 declared",
        "lookup read order/7 declared",
        "settle write report/9 declared",
    ]


def test_mistakes_fail_at_once():
    with pytest.raises(ValueError, match="has the key 'read'"):
        crew(agent(), declare={"lookup": {"read": ["order/{id}"]}})
    with pytest.raises(TypeError, match="takes a Crew, not 'Agent'"):
        instrument(agent())
    with pytest.raises(TypeError, match="beneath the framework's"):
        audit.tool(crews.tool(lookup))


def test_a_missing_extra_names_the_install_command():
    code = """
        sys.modules["crewai"] = None
        try:
            import auditable_sdk.integrations.crewai
        except ImportError as error:
            print(error)"""
    assert "pip install 'auditable-sdk[crewai]'" in python(code)


def test_instrumenting_twice_or_after_a_first_kickoff_records_each_step_once(native):
    made = plain_crew(agent("first", LOOKUP, tools=[lookup], native=native))
    made.kickoff()
    instrument(instrument(made)).kickoff()
    assert [path.rpartition("/")[2] for path in tree()] == [
        "crew",
        "settle",
        "clerk",
        "scripted-1",
        "lookup",
        "scripted-1",
    ]


def test_context_is_all_earlier_tasks_or_those_listed_or_none():
    clerk = agent("same", "same", "c", "d", "e", "f")
    a, b = task("a", clerk), task("b", clerk, context=[])
    b.description = a.description  # so their keys collide
    crew(a, b, task("c", clerk), task("d", clerk, context=[b]), task("e", clerk, context=None)).kickoff()
    assert rests_on("task") == ["c < a", "c < b", "d < b"]
    assert steps("handoff") == []


def test_context_can_be_of_another_crew_and_never_of_a_skipped_task():
    from crewai.tasks.conditional_task import ConditionalTask

    clerk, other = agent("a", "b", "c", "d"), agent(role="other")
    crew(a := task("a", clerk)).kickoff()
    skipped = ConditionalTask(description="d", expected_output="e", agent=other, condition=lambda output: False)
    crew(task("b", clerk, context=[a]), skipped, task("c", clerk)).kickoff()
    assert rests_on("task") == ["b < a", "c < b"]
    assert steps("handoff") == []


def handoffs():
    return sorted(column("select (args ->> 'from') || ' > ' || (args ->> 'to') from steps where kind = 'handoff'"))


def test_a_change_of_agent_is_a_handoff():
    reader, payer = agent(role="reader"), agent(role="payer")
    crew(task("a", reader), task("b", reader), task("c", payer), task("d", reader)).kickoff()
    assert handoffs() == ["payer > reader", "reader > payer"]
    assert rests_on("handoff") == ["handoff < b", "handoff < c"]


@pytest.mark.parametrize("start", ["kickoff", "akickoff"])
def test_async_tasks_keep_their_own_steps_and_do_not_follow_each_other(start):
    together = threading.Barrier(2, timeout=60)

    def meeting(turn):
        return lambda: together.wait() is None or turn

    lead = agent("the plan", "the end", role="lead")
    x, y = (agent(meeting(("lookup", {"id": role})), f"from {role}", tools=[lookup], role=role) for role in "xy")
    plan = task("plan", lead)
    side_by_side = task("tx", x, async_execution=True), task("ty", y, async_execution=True, context=[plan])
    result = getattr(crew(plan, *side_by_side, task("join", lead)), start)()
    if start == "akickoff":
        asyncio.run(result)

    assert {"crew/tx/x/lookup", "crew/ty/y/lookup"} < set(tree())
    assert sorted(column("select agent || (args ->> 'id') from steps where name = 'lookup'")) == ["xx", "yy"]
    given_the_plan = ["tx < plan"] if "the plan" in json.dumps(x.llm.script.shown[0]) else []
    assert rests_on("task") == ["join < plan", "join < tx", "join < ty", *given_the_plan, "ty < plan"]
    assert handoffs() == ["lead > x", "lead > y", "x > lead", "y > lead"]
    assert column("select count(*) from runs") == [1]


@pytest.mark.parametrize("hierarchical", [True, False])
def test_delegation_is_a_handoff_inside_the_tool_call(desk, native, hierarchical):
    clerk = agent(
        READ, desk.cut_then(paying(2000)), "could not pay", tools=[desk.get_budget, desk.gated()], native=native
    )
    delegate = "delegate_work_to_coworker", {"task": "Pay it", "context": "", "coworker": "clerk"}
    boss = agent(delegate, role="boss", native=native, allow_delegation=True)
    if hierarchical:
        crew(task("settle", None), agents=[clerk], process="hierarchical", manager_llm=boss.llm).kickoff()
    else:
        crew(boss, agents=[boss, clerk]).kickoff()
    name = "Crew Manager" if hierarchical else "boss"
    inside = f"crew/settle/{name}/Delegate work to coworker"
    assert {f"{inside}/handoff", f"{inside}/clerk/get_budget", f"{inside}/clerk/pay"} < set(tree())
    assert handoffs() == [f"{name} > clerk"]
    assert steps() == [("Delegate work to coworker", "ok"), ("get_budget", "ok"), ("pay", "refused")]
    assert "1200 left" in told(clerk)[-1] and told(boss) == ["could not pay"]
    assert column("select agent from steps where name = 'pay'") == ["clerk"]


def streamed(made):
    made.stream = True
    return list(made.kickoff())


STARTS = {
    "kickoff": lambda made: [made.kickoff(), made.kickoff()],
    "kickoff_async": lambda made: [asyncio.run(made.kickoff_async()) for _ in range(2)],
    "akickoff": lambda made: [asyncio.run(made.akickoff()) for _ in range(2)],
    "kickoff_for_each": lambda made: made.kickoff_for_each([{}, {}]),
    "kickoff_for_each_async": lambda made: asyncio.run(made.kickoff_for_each_async([{}, {}])),
    "akickoff_for_each": lambda made: asyncio.run(made.akickoff_for_each([{}, {}])),
    "stream": lambda made: [streamed(made), streamed(made)],
}


class Steady(crews.Scripted):
    """Its copies can run at once, since its turn follows from the conversation."""

    def call(self, messages, *args, **kwargs):
        if any(message["role"] == "tool" for message in messages):
            return "done"
        return [{"id": "c", "function": {"name": "pay", "arguments": json.dumps(paying(10)[1])}}]


@pytest.mark.parametrize("start", STARTS)
def test_each_kickoff_is_a_run_unless_an_enclosing_run_names_it(desk, start):
    clerk = agent(tools=[desk.gated()], llm=Steady(model="steady", script=None, native=True))
    made = crew(clerk, declare={"pay": {"reads": ["invoice/{invoice}"]}})
    STARTS[start](made)
    assert column("select count(*) from steps group by run_id") == [6, 6]
    with audit.run("named"):
        STARTS[start](made)
    assert column("select count(*) from steps where run_id = 'named'") == [12]
    assert column("select count(*) from touches where resource = 'invoice/1'") == [4]
    assert desk.paid == [10] * 4
    assert column("select distinct status from steps") == ["ok"]


def test_callbacks_are_in_the_run_and_what_follows_the_kickoff_is_not(desk):
    def read(passed):
        desk.get_budget("ops")
        return passed

    made = crew(task("a", agent(), callback=read), before_kickoff_callbacks=[read], after_kickoff_callbacks=[read])
    made.kickoff()
    desk.get_budget("ops")
    reads = [path for path in tree() if path.endswith("get_budget")]
    assert reads == ["crew/get_budget", "crew/a/get_budget", "crew/get_budget", "get_budget"]


def test_a_failure_ends_every_step_that_it_passes_through(desk):
    with pytest.raises(ValueError, match="no model"):
        crew(agent(ValueError("no model"), max_retry_limit=0)).kickoff()
    assert column("select kind from steps where status = 'error' and error like '%no model' order by started_at") == [
        *("crew", "task", "agent", "decision")
    ]
    desk.get_budget("ops")
    assert tree()[-1] == "get_budget"


def test_a_keyboard_interrupt_leaves_no_later_call_in_the_run(desk):
    def interrupt(output):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crew(task("a", agent(), callback=interrupt)).kickoff()
    desk.get_budget("ops")
    crew(task("b", agent())).kickoff()
    assert tree()[4:] == ["get_budget", "crew", "crew/b", "crew/b/clerk", "crew/b/clerk/scripted-1"]


def test_a_cancelled_kickoff_is_recorded_as_cancelled():
    asked, cancelled = threading.Event(), threading.Event()

    async def main():
        running = asyncio.create_task(crew(agent(lambda: asked.set() or (cancelled.wait(60) and "late"))).akickoff())
        await asyncio.to_thread(asked.wait, 60)
        running.cancel()
        await asyncio.wait([running])
        cancelled.set()

    asyncio.run(main())
    assert column("select status from steps") == ["cancelled"] * 4


def test_a_replay_is_a_run_that_rests_on_the_stored_outputs():
    clerk = agent("a", "b", "b again")
    made = crew(task("a", clerk), b := task("b", clerk))
    made.kickoff()
    assert made.replay(str(b.id)).raw == "b again"
    assert column("select count(*) from steps where status = 'ok' group by run_id order by min(started_at)") == [7, 4]
    assert rests_on("task") == ["b < a", "b < a"]


class Clock(crewai.tools.BaseTool):
    name: str = "clock"
    description: str = "Tell the time."
    time: str = "noon"

    def _run(self) -> str:
        return self.time


def test_the_users_tools_stay_in_their_places_and_can_be_changed_between_kickoffs(native):
    clock = Clock(max_usage_count=5)
    clerk = agent(("clock", {}), "done", ("clock", {}), tools=[clock], native=native)
    made = crew(clerk)
    made.kickoff()
    assert clerk.tools[0] is clock and made.copy().agents[0].tools[0] is clock
    assert "auditable_sdk" not in made.model_dump_json()
    clerk.tools[0].time, clerk.tools[0].result_as_answer = "one", True
    assert made.kickoff().raw == "one"


def test_a_crew_restored_from_json_as_from_a_checkpoint_is_still_instrumented():
    made = crew(agent(tools=[Clock()], native=True))
    made.kickoff()
    restored = crewai.Crew.model_validate_json(made.model_dump_json(), context={"from_checkpoint": True})
    for clerk in *restored.agents, restored.tasks[0].agent:  # a scripted model is not saved
        clerk.llm, clerk.agent_executor = agent(("clock", {}), native=True).llm, None
    restored.kickoff()
    assert column("select result from steps where name = 'clock'") == ['"noon"']
    assert column("select count(*) from runs") == [2]


def test_of_two_crews_at_once_only_the_instrumented_one_is_recorded(desk, native):
    together, shared = threading.Barrier(2, timeout=60), crews.tool(lookup)

    def make(role):
        return agent(lambda: together.wait() is None or LOOKUP, tools=[shared], native=native, role=role)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda made: made.kickoff(), [crew(make("ours")), plain_crew(make("theirs"))]))
    assert column("select distinct agent from steps where agent is not null") == ["ours"]
    assert steps() == [("lookup", "ok")]


def test_an_agent_is_as_it_was_in_a_crew_that_is_not_instrumented(desk):
    clerk = agent("first", paying(9000), tools=[desk.gated()])
    crew(clerk).kickoff()
    plain_crew(clerk).kickoff()
    assert steps() == [("pay", "refused")] * 6  # CrewAI's own retries
    assert len(steps("decision")) == 1


@pytest.mark.parametrize("make", [crew, plain_crew])
def test_a_crew_that_a_tool_starts_lies_inside_that_call(desk, make):
    def consult() -> str:
        """Ask the other crew."""
        return make(task("inner", agent(READ, tools=[desk.get_budget], role="expert")), name="other").kickoff().raw

    crew(agent(("consult", {}), LOOKUP, tools=[consult, lookup])).kickoff()
    inside = "other/inner/expert/" if make is crew else ""
    assert {f"crew/settle/clerk/consult/{inside}get_budget", "crew/settle/clerk/lookup"} < set(tree())
    assert len(steps("decision")) == (5 if make is crew else 3)
    assert column("select distinct status from steps") == ["ok"]


def test_a_tool_class_keeps_its_state_its_format_and_its_usage_limit(native):
    class Counter(crewai.tools.BaseTool):
        name: str = "count"
        description: str = "Count."
        calls: int = 0

        @audit.tool(writes=["count/{n}"])
        def _run(self, n: int) -> int:
            self.calls += 1
            return n

        def format_output_for_agent(self, raw_result):
            return f"<{raw_result}>"

    def observed(make):
        counter, turns = Counter(max_usage_count=2), [*[("count", {"n": n}) for n in range(3)], "done"]
        clerk = agent(*turns, *turns, tools=[counter], native=native)
        make(task("a", clerk), task("b", clerk)).kickoff()
        return counter.calls, counter.current_usage_count, clerk.llm.script.shown

    with_us = observed(crew)
    recorded = steps()
    assert with_us == observed(plain_crew)
    assert recorded.count(("count", "ok")) == with_us[0] > 0
    assert recorded.count(("count", "refused")) == 6 - with_us[0] > 0


@pytest.mark.parametrize("first", [True, False])
def test_a_call_that_another_hook_blocks_is_recorded_as_refused(desk, native, first):
    clerk = agent(paying(10), tools=[desk.gated()], native=native)
    made = plain_crew(clerk) if first else crew(clerk)
    hooks.register_before_tool_call_hook(lambda context: False)
    instrument(made).kickoff()
    assert steps() == [("pay", "refused")] and desk.paid == []
    assert "blocked by hook" in column("select error from steps where name = 'pay'")[0]


def test_a_secret_that_a_tool_returns_stays_out_of_the_decisions_that_are_shown_it(ledger, native):
    def plain() -> dict:
        """Sign in."""
        return {"password": "hunter2-plain"}

    @audit.tool
    def decorated() -> dict:
        """Sign in."""
        return {"password": "hunter2-decorated"}

    clerk = agent(("plain", {}), ("decorated", {}), "it is hunter2-decorated", tools=[plain, decorated], native=native)
    crew(clerk).kickoff()
    audit.flush()
    assert "hunter2-decorated" in told(clerk)[1]
    assert b"hunter2" not in all_bytes(ledger.dir)

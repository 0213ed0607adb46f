import asyncio
import json
import pickle
from datetime import UTC
from decimal import Decimal

import pytest

import auditable_sdk as audit
from auditable_sdk import Verdict
from support import allow, column, deny, open_reviews, python, statuses


def action_row():
    (row,) = audit.query("select * from actions")
    return row


def test_an_action_that_holds_runs_and_its_record_binds_data_model_and_harness(payments, funds):
    with audit.run("invoice-1", agent="payables"):
        payments.get_budget("ops")
        with audit.step("choose", kind="decision", model="old"):
            pass
        with audit.step("choose", kind="decision", model="m-1", basis="it is due") as decision:
            assert payments.pay("ops", "1", Decimal("20.50")) == {"transfer": 2}
    row = action_row()
    expected = {"run_id": "invoice-1", "gate": "pay", "key": "pay/1", "status": "committed", "verdict": "ALLOW"}
    assert row.items() >= (expected | {"blind": 0, "cost": 20.5, "decision_id": decision.id}).items()
    assert json.loads(row["args"]) == {"team": "ops", "invoice": "1", "amount": "20.50"}
    (payload,) = audit.query("select detail, states from payloads join records using (seq) where kind = 'action'")
    detail, states = json.loads(payload["detail"]), json.loads(payload["states"])
    assert detail["decision"] == {"step": decision.id, "model": "m-1", "basis": "it is due"}
    assert detail["reads"]["budget"]["age"] > 0
    assert states["snapshot"]["budget"]["json"] == states["before"]["budget"]["json"] == {"remaining": "3000.00"}
    assert audit.query("select * from dependencies") == [
        {
            "step_id": row["step_id"],
            "depends_on": column("select step_id from steps where name = 'get_budget'")[0],
            "resource": "budget/ops",
            "grade": "observed",
        }
    ]


def test_a_stale_action_is_rolled_back_and_says_what_changed(payments, funds):
    with audit.run(), pytest.raises(audit.ActionBlocked) as caught:
        payments.get_budget("ops")
        funds.cut(1800)
        payments.pay("ops", "1", Decimal("2083.20"))
    error, row = caught.value, action_row()
    assert error.reason == "2083.20 asked, 1200.00 left; budget/ops: remaining was 3000.00, is 1200.00"
    assert error.reason in str(error) and error.verdict is Verdict.ROLLBACK
    assert error.state == {"budget": {"remaining": 1200}}
    assert (row["action_id"], row["status"], row["verdict"]) == (error.action_id, "blocked", "ROLLBACK")
    assert funds.paid() == [] and column("select mode from touches where mode = 'write'") == []


def test_an_action_that_was_never_justified_is_blocked(payments):
    with audit.run(), pytest.raises(audit.ActionBlocked) as caught:
        payments.get_budget("ops")
        payments.pay("ops", "1", Decimal(5000))
    assert caught.value.verdict == "BLOCK" == action_row()["verdict"]


def test_live_state_alone_decides_that_an_action_may_run(payments, funds):
    with audit.run():
        payments.get_budget("ops")
        funds.cut(-2000)
        payments.pay("ops", "1", Decimal(5000))
    assert statuses() == ["committed"]


def test_an_undecidable_call_is_held_and_repeating_it_opens_no_second_review(ledger):
    def unsure(state, action):
        raise audit.ReplayUndecidable("over the limit")

    ran = []
    for key in "hold/{amount}", None:
        send = audit.gate(policy=unsure, key=key, name=f"send {key}")(lambda amount: ran.append(amount))
        errors = [pytest.raises(audit.ReviewRequired, send, 5).value for _ in range(6)]
        assert len({error.action_id for error in errors}) == 1
        assert {(error.verdict, error.reason) for error in errors} == {("HUMAN_REVIEW", "over the limit")}
    assert ran == [] and open_reviews() == ["over the limit"] * 2 and statuses() == ["pending_review"] * 2
    assert column("select count(*) from steps") == [12]


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (lambda state, action: 1 / 0, "raised ZeroDivisionError"),
        (lambda state, action: input(), "raised OSError"),
        (lambda state, action: next(iter(())), "raised"),
        (lambda state, action: True, "returned bool"),
        (lambda state, action: None, "returned NoneType"),
        (lambda state, action: (1, "ok"), r"returned \(int, str\)"),
        (lambda state, action: (True, None), r"returned \(bool, NoneType\)"),
        (lambda state, action: [True, "ok"], "returned list"),
        (lambda state, action: (True, "ok", 3), "returned tuple"),
    ],
)
def test_a_faulty_policy_fails_closed(ledger, policy, reason):
    ran = []
    with pytest.raises(audit.ActionBlocked, match=reason):
        audit.gate(policy=policy)(ran.append)(1)
    assert ran == [] and statuses() == ["blocked"]


def test_a_crashing_or_missing_source_fails_closed(ledger):
    ran = []
    buy = audit.gate(policy=allow, reads={"price": "price/{sku}"})(lambda sku: ran.append(sku))
    with pytest.raises(audit.ActionBlocked, match=r"no source reads price/\{sku\}"):
        buy("a")

    @audit.source("price/{sku}")
    def price(sku):
        raise ConnectionError("down")

    with pytest.raises(audit.ActionBlocked, match="source of price/a raised ConnectionError: down") as caught:
        buy("a")
    assert isinstance(caught.value.__cause__, ConnectionError) and ran == [] and statuses() == ["blocked"] * 2


def test_only_the_agents_own_last_read_in_this_run_is_the_snapshot(ledger):
    level, seen = {"n": 1}, []

    @audit.source("level")
    def get_level():
        return level

    def policy(state, action):
        seen.append(action.snapshot["level"]["n"])
        get_level()
        return True, ""

    @audit.gate(policy=policy, reads={"level": "level"})
    def bump():
        level["n"] += 1
        get_level()

    with audit.run("other"):
        get_level()
    with audit.run("mine"):
        pytest.raises(audit.ActionBlocked, bump)
        level["n"] += 1
        get_level()
        bump()
        bump()
        with audit.step("look") as step:
            step.reads("level", {"n": 40})
            bump()
    pytest.raises(audit.ActionBlocked, bump)
    assert seen == [2, 2, 40]
    assert column("select blind from actions order by seq") == [1, 0, 0, 0, 1]


def test_the_snapshot_may_come_from_another_process(sidecar, payments, funds):
    python("import payments\nwith audit.run('r'): payments.get_budget('ops')\nos._exit(0)")
    funds.cut(2999)
    with audit.run("r"), pytest.raises(audit.ActionBlocked) as caught:
        payments.pay("ops", "1", Decimal(10))
    assert caught.value.verdict == "ROLLBACK"


def test_require_read_blocks_a_blind_call(payments):
    @audit.gate(policy=allow, reads={"budget": "budget/{cost_centre}"}, require_read=True)
    def spend(cost_centre):
        return "spent"

    @audit.gate(policy=allow)
    def read_and_spend():
        payments.get_budget("ops")
        return spend("ops")

    with audit.run():
        assert read_and_spend() == "spent"
        with pytest.raises(audit.ActionBlocked, match="has not read budget/ops"):
            spend("ops")
        payments.get_budget("ops")
        assert spend("ops") == "spent"


def test_current_action(ledger):
    action = audit.gate(policy=allow, key="k/{n}", name="g")(lambda n, unit="kg": audit.current_action())(3)
    assert (action.id, action.gate, action.key) == (action_row()["action_id"], "g", "k/3")
    assert action.args == {"n": 3, "unit": "kg"} and action.approved_by is None
    assert action.at.tzinfo is UTC and action.compensation_key not in ("", action.key, action.id)
    with pytest.raises(RuntimeError, match="only inside"):
        audit.current_action()


@pytest.mark.parametrize("caller", ["sync", "sync inside a loop", "async"])
@pytest.mark.parametrize("callbacks", ["sync", "async"])
def test_any_caller_works_with_any_callbacks(ledger, caller, callbacks):
    def shaped(function):
        async def later(*args):
            await asyncio.sleep(0)
            return function(*args)

        return later if callbacks == "async" else function

    read = shaped(lambda: 5)

    async def read_async():
        return await read()

    audit.source("limit")(read_async if callbacks == "async" else read)
    policy = shaped(lambda state, action: (action.args["n"] <= state["limit"], "limit"))
    decorate = audit.gate(policy=policy, reads={"limit": "limit"})

    async def double(n):
        return n * 2

    gated = decorate(double if caller == "async" else lambda n: n * 2)

    async def in_loop(n):
        return await gated(n) if caller == "async" else gated(n)

    def call(n):
        return gated(n) if caller == "sync" else asyncio.run(in_loop(n))

    assert call(5) == 10
    pytest.raises(audit.ActionBlocked, call, 6)
    assert statuses() == ["committed", "blocked"]


def test_a_coroutine_cannot_slip_out_of_a_sync_gate(ledger):
    ran = []

    async def effect():
        ran.append(1)

    with pytest.raises(TypeError, match="outside the gate"):
        audit.gate(policy=allow)(lambda: effect())()
    assert ran == []


def test_refusals_cross_process_boundaries(ledger):
    error = pytest.raises(audit.ActionBlocked, audit.gate(policy=deny)(lambda: None)).value
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
    assert not issubclass(audit.ActionInDoubt, audit.ActionRefused)


def test_a_generator_source_gives_the_list_of_its_items(ledger):
    rows = [1, 2]

    @audit.source("rows")
    def plain():
        yield from rows

    @audit.source("later")
    async def later():
        for row in rows:
            yield row

    def policy(state, action):
        return state == {"a": [1, 2], "b": [1, 2]}, "rows"

    act = audit.gate(policy=policy, reads={"a": "rows", "b": "later"})(lambda: "done")
    with audit.run():
        assert list(plain()) == [1, 2] and act() == "done"
        rows[0] = 9
        next(plain())
        with pytest.raises(audit.ActionBlocked, match="rows: 0 was 1, is 9"):
            act()


def test_a_value_that_raises_at_any_touch_passes_through_a_gate(ledger):
    touchy = type("Touchy", (), {"__getattribute__": lambda *_: 1 / 0})()
    audit.source("thing")(lambda: touchy)
    assert audit.gate(policy=allow, reads={"thing": "thing"})(lambda: touchy)() is touchy
    assert statuses() == ["committed"]


def test_a_secret_seen_only_by_a_tool_inside_a_gate_is_masked_in_the_gates_result(ledger):
    charge = audit.tool(lambda api_key: f"charged with {api_key}")
    assert audit.gate(policy=allow)(lambda: charge("plain-old-value"))() == "charged with plain-old-value"
    assert column("select result from actions") == ['"charged with [redacted]"']

import asyncio
import os
import signal
from decimal import Decimal

import pytest

import auditable_sdk as audit
from support import allow, client, column, commands, deny, open_reviews, statuses, verified


def test_a_quarantine_holds_the_gates_that_read_it_until_its_release(payments, funds):
    done = payments.pay("ops", "0", Decimal(1))
    funds.cut(-100, "dev")
    assert (
        commands.run_json("quarantine", "budget/ops", "--by", "dana", "--note", "bad import")[0]["resource"]
        == "budget/ops"
    )
    for _ in range(3):
        with pytest.raises(audit.ReviewRequired, match=r"budget/ops was quarantined by dana \(bad import\)"):
            payments.pay("ops", "1", Decimal(1))
    payments.pay("dev", "2", Decimal(1))
    assert payments.pay("ops", "0", Decimal(1)) == done and len(open_reviews()) == 1

    assert "These are: budget/ops" in commands.run("quarantine", "budget/opps", "--release", exit=2)
    assert "Nothing is quarantined" in commands.run("quarantine", "budget/ops", "--release")
    payments.pay("ops", "1", Decimal(1))
    assert funds.paid() == ["0", "2", "1"] and open_reviews() == [] and statuses() == ["committed"] * 3
    assert verified().gaps == []


def test_an_approval_lifts_only_the_quarantine_that_the_reviewer_saw(payments, funds):
    audit.quarantine("budget/ops", by="dana")
    held = pytest.raises(audit.ReviewRequired, payments.pay, "ops", "1", Decimal(1)).value.action_id
    audit.approve(held, by="erin")
    audit.quarantine("budget/*", by="dana")
    pytest.raises(audit.ReviewRequired, payments.pay, "ops", "1", Decimal(1))
    audit.approve(held, by="erin")
    payments.pay("ops", "1", Decimal(1))
    held = pytest.raises(audit.ReviewRequired, payments.pay, "ops", "2", Decimal(9000)).value.action_id
    audit.approve(held, by="erin")
    pytest.raises(audit.ActionBlocked, payments.pay, "ops", "2", Decimal(9000))
    assert funds.paid() == ["1"]


def test_a_sweep_reverses_nothing_on_a_quarantined_resources_word(payments, funds):
    payments.pay("ops", "1", Decimal(2000))
    funds.cut(3000)
    audit.quarantine("budget/*", by="dana")
    (result,) = audit.sweep()
    assert (result.status, funds.refunded()) == ("committed", []) and "quarantined" in result.reason
    audit.release("budget/*", by="dana")
    assert audit.sweep()[0].status == "compensated"


def test_an_agent_can_decide_again_from_the_refusal(payments, funds):
    with pytest.raises(audit.ActionBlocked) as caught:
        payments.pay("ops", "1", Decimal(5000))
    payments.pay("ops", "1", caught.value.state["budget"]["remaining"])
    assert funds.left() == 0


def test_a_fallback_answers_a_blocked_call_and_is_recorded_as_such(ledger):
    async def small_model(action):
        return f"short answer to {action.args['question']}"

    ask = audit.gate(policy=deny, fallback=small_model)(lambda question: 1 / 0)
    assert ask("why") == "short answer to why" and statuses() == ["blocked"]
    refused, fallback = audit.query("select * from steps order by seq")
    assert (fallback["kind"], fallback["name"], fallback["result"]) == (
        "fallback",
        "small_model",
        '"short answer to why"',
    )
    assert (fallback["parent_id"], fallback["action_id"]) == (refused["step_id"], refused["action_id"])


def test_a_fallback_that_is_a_gate_with_the_same_key_excludes_the_first_choice(ledger):
    sent, is_open = [], [False]

    @audit.gate(policy=allow, key="ship/{order}")
    def by_post(order):
        sent.append("post")

    @audit.gate(policy=lambda state, action: (is_open[0], ""), key="ship/{order}", fallback=by_post)
    def by_air(order):
        sent.append("air")

    by_air(1)
    is_open[0] = True
    pytest.raises(audit.KeyConflict, by_air, 1)
    assert sent == ["post"]


def test_no_fallback_runs_for_a_call_that_may_yet_have_its_own_effect(ledger):
    fell = []

    def unsure(state, action):
        raise audit.ReplayUndecidable

    pytest.raises(audit.ReviewRequired, audit.gate(policy=unsure, fallback=fell.append, name="a")(lambda: 0))
    crash = audit.gate(policy=allow, key="k", fallback=fell.append, name="b")(lambda: 1 / 0)
    pytest.raises(ZeroDivisionError, crash)
    pytest.raises(audit.ActionInDoubt, crash)
    pytest.raises(KeyError, audit.gate(policy=deny, fallback=lambda action: {}["x"], name="c")(lambda: 0))
    assert fell == [] and column("select error from steps where kind = 'fallback'") == ["KeyError: 'x'"]


@pytest.fixture
def shadowed(payments):
    options = {"reads": {"budget": "budget/{team}"}, "writes": ["budget/{team}"], "key": "pay/{invoice}", "watch": "7d"}
    callbacks = {"policy": payments.within_budget, "rewind": payments.add_back, "compensate": payments.refund}
    return audit.gate(mode="shadow", name="pay", **options, **callbacks)(payments.pay.__wrapped__)


def test_shadow_mode_records_verdicts_and_enforces_none(payments, shadowed, funds):
    with audit.run():
        payments.get_budget("ops")
        for invoice, amount in ("1", 2000), ("2", 2000), ("3", 9000), ("1", 2000):
            assert shadowed("ops", invoice, Decimal(amount))["transfer"]
    assert funds.paid() == ["1", "2", "3", "1"] and statuses() == ["committed"] * 4
    assert column("select verdict from actions where shadow order by seq") == ["ALLOW", "ROLLBACK", "BLOCK", "BLOCK"]
    assert "already used" in column("select reason from actions order by seq")[-1]


def test_a_sweep_only_records_what_it_would_do_to_a_shadow_action(shadowed, funds):
    shadowed("ops", "1", Decimal(2000))
    funds.cut(2000)
    assert [(result.verdict, result.status) for result in audit.sweep()] == [("ROLLBACK", "committed")]
    size = verified().records
    audit.sweep()
    assert (funds.refunded(), open_reviews(), verified().records) == ([], [], size)
    assert column("select verdict from actions") == ["ROLLBACK"]


def test_a_key_used_in_shadow_is_known_once_the_gate_enforces(payments, shadowed, funds):
    assert shadowed("ops", "1", Decimal(5)) == payments.pay("ops", "1", Decimal(5)) and funds.paid() == ["1"]


def test_nothing_stops_a_shadow_gate(sidecar):
    def unsure(state, action):
        raise audit.ReplayUndecidable

    async def seven():
        return 7

    for name, options in {
        "crashes": {"policy": lambda state, action: 1 / 0},
        "unsure": {"policy": unsure},
        "sourceless": {"policy": allow, "reads": {"x": "nowhere"}, "require_read": True},
    }.items():
        assert asyncio.run(audit.gate(mode="shadow", name=name, **options)(seven)()) == 7
    pytest.raises(ZeroDivisionError, audit.gate(mode="shadow", policy=deny, name="raises")(lambda: 1 / 0))
    audit.sweep()
    assert column("select verdict from actions order by seq") == ["BLOCK", "HUMAN_REVIEW", "BLOCK", "BLOCK"]
    assert open_reviews() == []

    audit.configure(timeout=0.3)
    pid = client().status().pid
    os.kill(pid, signal.SIGSTOP)
    try:
        assert audit.gate(mode="shadow", policy=deny, name="alone")(lambda: 8)() == 8
    finally:
        os.kill(pid, signal.SIGCONT)
    audit.configure(timeout=30)
    assert column("select result from steps order by started_at")[-1] == "8"


def test_a_misspelt_mode_fails_at_decoration(ledger):
    with pytest.raises(ValueError, match="not known"):
        audit.gate(policy=allow, mode="shadw")(lambda: 0)

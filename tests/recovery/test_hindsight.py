from decimal import Decimal

import pytest

import auditable_sdk as audit
from support import EXAMPLES, allow, cli, cli_json, commands, verified


@pytest.fixture
def week(ledger):
    """On Tuesday a price reaches an order through a quote. On Monday and Wednesday it does the same."""

    @audit.source("price/{sku}")
    def get_price(sku):
        return 10

    @audit.tool(writes=["quote/{sku}"])
    def make_quote(sku):
        return get_price(sku) * 2

    @audit.source("quote/{sku}")
    def get_quote(sku):
        return 20

    @audit.gate(policy=allow, reads={"quote": "quote/{sku}"}, key="order/{day}", cost="total", name="order")
    def order(day, sku, total):
        pass

    @audit.tool
    def chat():
        pass

    starts = {}
    for day in "monday", "tuesday", "wednesday":
        starts[day] = ledger.clock.now().isoformat()
        with audit.run(f"{day}-pricing"):
            make_quote("tea")
            chat()
        with audit.run(f"{day}-sales"):
            get_quote("coffee")
            order(day, "tea", get_quote("tea"))
        ledger.clock.advance("1d")
    return starts


def blamed(*args):
    return [(row["run_id"], row["name"]) for row in commands.run_json("blame", *args)]


def test_blame_follows_a_resource_across_runs_and_through_writes(week):
    window = "--since", week["tuesday"], "--until", week["wednesday"]
    found = commands.run_json("blame", "price/tea", *window)
    assert [(row["run_id"], row["name"], row["hops"]) for row in found] == [
        ("tuesday-pricing", "make_quote", 1),
        ("tuesday-pricing", "get_price", 0),
        ("tuesday-sales", "get_quote", 2),
        ("tuesday-sales", "order", 2),
    ]
    assert (found[-1]["key"], found[-1]["status"], found[-1]["cost"]) == ("order/tuesday", "committed", 20)
    assert "Steps: 4. Runs: 2. Actions: 1, of which committed: 1." in commands.run("blame", "price/tea", *window)
    assert ("tuesday-pricing", "chat") in blamed("price/tea", "--inferred", *window)
    assert len(blamed("price/*")) == 12 and len(blamed("price/tea", "--since", "36h")) == 4


def test_blame_matches_names_exactly_and_refuses_a_time_it_cannot_read(week):
    assert blamed("price/t%") == blamed("price/te") == blamed("price/tea", "--since", "2999-01-01") == []
    for time in "tuesday", "2026", "01/02/2026":
        assert "is no time" in commands.run("blame", "price/tea", "--since", time, exit=2)


def test_blame_follows_a_snapshot_a_decision_and_a_reversal(payments, funds, ledger):
    with audit.run("r"):
        payments.get_budget("ops")
        with audit.step("choose", kind="decision") as decision:
            decision.reads("news", "rumour")
        ledger.clock.advance("1d")
        payments.pay("ops", "1", Decimal(2000))
    funds.cut(2000)
    audit.sweep()
    assert blamed("news") == [("r", "choose"), ("r", "pay"), ("r", "refund")]
    assert blamed("budget/ops", "--until", "12h") == [("r", name) for name in ("get_budget", "choose", "pay", "refund")]


POLICIES = f"""
import sys
sys.path.append({str(EXAMPLES)!r})
from payments import audit, within_budget

def keep_a_reserve(state, action):
    assert action.result is None
    if action.args["amount"] == 50:
        raise audit.ReplayUndecidable("odd amount")
    return state["budget"]["remaining"] - action.args["amount"] >= 1000, "keep 1000"

def anything(state, action):
    return True, "fine"

def broken(state, action):
    return state["nope"]
"""


@pytest.mark.slow
def test_backtest_lists_the_verdicts_that_would_change_from_recorded_states(payments, funds, tmp_path):
    (tmp_path / "policies.py").write_text(POLICIES)
    with audit.run():
        payments.get_budget("ops")
        for invoice, amount in ("a", 50), ("b", 1500), ("c", 1000):
            payments.pay("ops", invoice, Decimal(amount))
        pytest.raises(audit.ActionBlocked, payments.pay, "ops", "d", Decimal(5000))
    funds.cut(1000)
    audit.sweep()
    size = verified().records
    (tmp_path / "bank.db").unlink()  # the live state is not needed

    def changes(policy):
        return [(row["key"], row["was"], row["verdict"]) for row in cli_json("backtest", policy)]

    assert changes("policies:keep_a_reserve") == [("pay/a", "ALLOW", "HUMAN_REVIEW"), ("pay/c", "ALLOW", "ROLLBACK")]
    assert changes("policies.py:anything") == [("pay/d", "BLOCK", "ALLOW")]
    assert "Judged: 4. Would change: 0." in cli("backtest", "policies:within_budget")
    assert "Not judged: 4 of pay" in cli("backtest", "policies:broken", exit=1)
    assert "no function called nope" in cli("backtest", "policies:nope", exit=2)
    assert "MODULE:POLICY" in cli("backtest", "policies", exit=2)
    assert "The gates are: pay" in cli("backtest", "policies:anything", "--gate", "refund", exit=2)
    assert verified().records == size

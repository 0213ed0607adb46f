"""Ways in which a sweep could reverse the wrong action, reverse one twice, or stop short."""

import asyncio
import enum
from decimal import Decimal

import pytest

import auditable_sdk as audit
import bank
from support import all_bytes, allow, column, commands, needs_approval, open_reviews, statuses, stop_ledger


@pytest.fixture
def make(payments):
    """A variant of the example's gate."""

    def make(name="variant", function=payments.pay.__wrapped__, **options):
        defaults = {"reads": {"budget": "budget/{team}"}, "writes": ["budget/{team}"], "watch": "7d"}
        defaults |= {"policy": payments.within_budget, "rewind": payments.add_back, "compensate": payments.refund}
        return audit.gate(name=name, **defaults | options)(function)

    return make


@pytest.mark.parametrize("error", [ConnectionError, audit.ReplayUndecidable])
def test_a_newer_payment_waits_for_an_older_one_that_cannot_be_judged(payments, make, funds, error):
    down = []

    def policy(state, action):
        if down and action.args["invoice"] == "big":
            raise error
        return payments.within_budget(state, action)

    pay = make(policy=policy)
    pay("ops", "big", Decimal(2000)), pay("ops", "small", Decimal(900))
    funds.cut(1500)
    down.append(True)
    big, small = audit.sweep()
    assert funds.refunded() == [] and "stands or falls with" in small.reason
    down.clear()
    if error is audit.ReplayUndecidable:
        audit.reject(big.action_id, by="dana")
    audit.sweep()
    assert funds.refunded() == ["big"] and open_reviews() == []


def test_a_watched_gate_inside_another_is_not_refunded_twice(payments, make, funds):
    make(function=lambda team, invoice, amount: payments.pay(team, invoice, amount))("ops", "1", Decimal(100))
    funds.cut(9000)
    audit.sweep()
    assert funds.refunded() == [] and ["nested" in reason for reason in open_reviews()] == [True, True]


def test_a_refund_through_a_watched_gate_is_not_taken_for_a_standing_action(payments, make, funds):
    credit = make("credit", policy=allow)
    pay = make(compensate=lambda action: credit("ops", f"undo {action.args['invoice']}", -action.args["amount"]))
    for invoice, amount in ("a", 2000), ("b", 400), ("c", 500):
        pay("ops", invoice, Decimal(amount))
    for cut in 500, 200:
        funds.cut(cut)
        audit.sweep()
    assert funds.paid()[3:] == ["undo c", "undo b"]


def test_a_refund_that_has_not_landed_protects_payments_made_after_it(make, funds, ledger):
    pending = []
    pay = make(compensate=pending.append)
    pay("ops", "1", Decimal(2000))
    funds.cut(1200)
    audit.sweep()
    funds.cut(-1000)
    pay("ops", "2", Decimal(700))
    funds.cut(300)
    audit.sweep()
    assert len(pending) == 1 and "not yet show" in open_reviews()[0]


def test_a_refund_is_seen_to_land_even_when_nothing_else_is_watched(payments, make, funds):
    pending = []
    pay = make(compensate=pending.append)
    pay("ops", "1", Decimal(2000))
    funds.cut(1200)
    audit.sweep()
    payments.refund(pending.pop())
    assert audit.sweep() == []
    pay("ops", "2", Decimal(700))
    funds.cut(1300)
    assert audit.sweep()[0].status == "compensated"


def test_a_rejection_outlives_a_failed_refund(payments, make, funds):
    errors = [TimeoutError()]

    def refund(action):
        if errors:
            raise errors.pop()
        payments.refund(action)

    make(compensate=refund)("ops", "1", Decimal(2000))
    funds.cut(2000)
    (result,) = audit.sweep(max_compensations=0)
    funds.cut(-2000)
    audit.reject(result.action_id, by="dana")
    audit.sweep()
    audit.resolve(result.action_id, happened=False, by="dana")
    audit.sweep()
    assert funds.refunded() == ["1"]


def test_a_refund_that_needs_a_redacted_value_ends_in_an_ordinary_review(make, funds):
    def pay(team, invoice, amount, api_key):
        return bank.transfer("payment", team, -amount, invoice)

    make(function=pay, compensate=lambda action: action.args["api_key"])("ops", "1", Decimal(2000), "not-a-real-key")
    funds.cut(2000)
    (result,) = audit.sweep()
    audit.resolve(result.action_id, happened=False, by="dana")
    audit.sweep()
    assert statuses() == ["committed"] and "not in the ledger" in open_reviews()[0]
    audit.approve(result.action_id, by="dana")
    assert audit.sweep() == []


def test_shadow_actions_neither_excuse_nor_obstruct_enforced_ones(payments, make, funds):
    def sometimes(team, invoice, amount):
        return bank.transfer("payment", team, -amount, invoice) if amount else 1 / 0

    shadow = make(function=sometimes, mode="shadow")
    shadow("ops", "shadow", Decimal(2000))
    pytest.raises(ZeroDivisionError, shadow, "ops", "broken", Decimal(0))
    payments.pay("ops", "enforced", Decimal(900))
    funds.cut(1050)
    audit.sweep()
    assert funds.refunded() == ["enforced"]


def test_in_shadow_a_key_stays_with_the_try_that_succeeded(ledger):
    replies = [TimeoutError(), "sent"]

    def send():
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    shadow = audit.gate(policy=allow, key="once", mode="shadow")(send)
    pytest.raises(TimeoutError, shadow)
    shadow()
    audit.resolve(column("select action_id from actions order by seq")[0], happened=False, by="dana")
    assert audit.gate(policy=allow, key="once")(send)() == "sent"


def test_a_sweep_stores_no_secret_that_a_callback_quotes_from_live_state(ledger):
    account = {"open": True, "password": "plain-old-value"}
    audit.source("account")(lambda: account)

    def refund(action):
        raise ConnectionError(f"refused {account['password']}")

    def policy(state, action):
        return (True, "ok") if state["a"]["open"] else (False, f"shut to {state['a']['password']}")

    audit.gate(policy=policy, reads={"a": "account"}, watch="1d", compensate=refund)(lambda: None)()
    account["open"] = False
    said = str(audit.replay(column("select action_id from actions")[0])) + str(audit.sweep())
    assert "shut" in said and "refused" in said and "plain-old-value" not in said
    stop_ledger()
    assert b"plain-old-value" not in all_bytes(ledger.dir)


@pytest.mark.parametrize("sweep", [audit.sweep, lambda: asyncio.run(audit.asweep())])
def test_a_source_whose_inner_task_was_cancelled_is_only_an_outage(payments, funds, sweep):
    down = []

    @audit.source("feed")
    async def feed():
        task = asyncio.ensure_future(asyncio.sleep(0))
        if down:
            task.cancel()
        return await task

    payments.pay("ops", "1", Decimal(2000))
    audit.gate(policy=allow, reads={"feed": "feed"}, watch="1d")(lambda: None)()
    funds.cut(2000)
    down.append(True)
    refunded, outage = sweep()
    assert refunded.status == "compensated" and "was cancelled" in outage.error


def test_an_approved_call_that_cannot_be_rebuilt_does_not_stop_the_sweep(ledger):
    rail = enum.Enum("Rail", ["OLD", "NEW"])
    send = audit.gate(policy=needs_approval, key="send/{by}")(lambda by: by.name)
    for member in rail:
        audit.approve(pytest.raises(audit.ReviewRequired, send, member).value.action_id, by="dana")
    del rail._value2member_map_[1], rail._member_map_["OLD"]  # as if a new release had dropped it
    old, new = audit.sweep(run_approved=True)
    assert "the agent must make the call again" in old.error and new.status == "committed"


def test_a_sweep_does_not_run_an_approved_call_through_another_users_closure(ledger):
    def tools_for(user):
        return audit.gate(policy=needs_approval)(lambda: user)

    audit.approve(pytest.raises(audit.ReviewRequired, tools_for("ada")).value.action_id, by="dana")
    tools_for("bo")
    assert "a factory made several" in audit.sweep(run_approved=True)[0].error


def test_a_review_is_announced_even_if_its_call_is_being_cancelled(ledger):
    heard = []
    audit.on_notice(heard.append)

    def cancel_and_hold(state, action):
        asyncio.current_task().cancel()
        raise audit.ReplayUndecidable

    @audit.gate(policy=cancel_and_hold)
    async def send():
        pass

    pytest.raises(asyncio.CancelledError, asyncio.run, send())
    assert len(heard) == len(open_reviews()) == 1


def test_a_quarantine_matches_a_name_as_people_write_it_or_warns(ledger, caplog):
    audit.source("rate/{pair}")(lambda pair: 1)
    trade = audit.gate(policy=allow, reads={"rate": "rate/{pair}"})(lambda pair: None)
    audit.quarantine("rate/EUR/USD", by="dana")
    pytest.raises(audit.ReviewRequired, trade, "EUR/USD")
    audit.quarantine("rates/*", by="dana")
    assert "rates/* is quarantined, but nothing recorded has that name" in caplog.text


def test_blame_is_not_cut_short_by_a_write_that_failed(ledger):
    audit.tool(reads=["feed"], writes=["quote"])(lambda: None)()
    pytest.raises(ZeroDivisionError, audit.tool(writes=["quote"])(lambda: 1 / 0))
    audit.tool(reads=["quote"], name="buy")(lambda: None)()
    assert commands.run_json("blame", "feed")[-1]["name"] == "buy"


@pytest.mark.parametrize("fate", ["deleted", "refunded"])
def test_a_refund_that_the_budget_shows_stalls_nothing_whatever_became_of_its_order(payments, make, funds, fate):
    orders = {"1": "open", "2": "open"}
    audit.source("order/{invoice}")(lambda invoice: orders[invoice])

    def pay(team, invoice, amount):
        orders[invoice] = "paid"
        return bank.transfer("payment", team, -amount, invoice)

    def refund(action):
        payments.refund(action)
        orders.pop(action.args["invoice"]) if fate == "deleted" else orders.update({action.args["invoice"]: fate})

    resources = {"budget": "budget/{team}", "order": "order/{invoice}"}
    gated = make(
        function=pay,
        reads=resources,
        writes=list(resources.values()),
        rewind=lambda state, action: payments.add_back(state, action) | {"order": "open"},
        compensate=refund,
    )
    for invoice, amount, cut in ("1", 2000, 1500), ("2", 1000, 600):
        gated("ops", invoice, Decimal(amount))
        funds.cut(cut)
        audit.sweep()
    size = column("select count(*) from records")
    assert audit.sweep() == [] and column("select count(*) from records") == size
    assert funds.refunded() == ["1", "2"] and open_reviews() == []

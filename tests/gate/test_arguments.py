import asyncio
from decimal import Decimal

import pytest

import auditable_sdk as audit
from support import column, statuses


def test_callbacks_get_copies(ledger):
    stock = {"items": ["a"]}
    audit.source("stock")(lambda: stock)

    def vandal(state, action):
        for items in state["stock"]["items"], action.args["items"], action.before["stock"]["items"]:
            items.clear()
        return True, ""

    @audit.gate(policy=vandal, reads={"stock": "stock"})
    def ship(items):
        return items, audit.current_action().args, audit.current_action().before

    assert ship(["b"]) == (["b"], {"items": ["b"]}, {"stock": {"items": ["a"]}}) and stock == {"items": ["a"]}


def test_a_call_that_does_not_fit_the_signature_records_no_action(payments):
    with pytest.raises(TypeError, match="amount"):
        payments.pay("ops", "1")
    assert statuses() == []


def test_an_argument_that_changes_while_the_gate_waits_is_judged_again(ledger):
    @audit.gate(policy=lambda state, action: (action.args["order"]["amount"] < 100, "limit"), cost="order.amount")
    async def send(order):
        return order["amount"]

    async def send_and_change_to(amount):
        order = {"amount": Decimal(10)}
        task = asyncio.create_task(send(order))
        await asyncio.sleep(0)
        order["amount"] = amount
        return await task

    pytest.raises(audit.ActionBlocked, asyncio.run, send_and_change_to(9000))
    assert asyncio.run(send_and_change_to(20)) == 20
    assert column("select cost from actions where status = 'committed'") == [20]


def test_calls_that_share_an_argument_act_on_the_real_one(ledger):
    account = {"left": 1000}

    @audit.gate(policy=lambda state, action: (action.args["account"]["left"] >= 90, ""), writes=["account"])
    async def withdraw(account):
        await asyncio.sleep(0)
        account["left"] -= 90

    async def main():
        await asyncio.gather(*(withdraw(account) for _ in range(20)), return_exceptions=True)

    asyncio.run(main())
    assert account == {"left": 10} and sorted(statuses()) == ["blocked"] * 9 + ["committed"] * 11


def test_an_argument_that_never_holds_still_is_blocked(ledger):
    restless, ran = [], []
    with pytest.raises(audit.ActionBlocked, match="its argument items kept changing"):
        audit.gate(policy=lambda *_: (restless.append(1) or True, ""))(lambda items: ran.append(1))(restless)
    assert ran == [] and set(statuses()) == {"failed"}

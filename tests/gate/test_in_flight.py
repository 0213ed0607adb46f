"""An action keeps the resources that it writes until the world can show its effect."""

import asyncio
import threading
import time
from datetime import UTC, datetime

import pytest

import auditable_sdk as audit
from auditable_ledger import clock
from support import allow, column, python, statuses, verified


class Bank:
    """`shown` is what its source reports. `left` is the truth."""

    def __init__(self, **options):
        self.left = self.shown = 1000
        self.sent, self.landed, self.times_out, self.lags = [], {}, False, False
        audit.source("bank/{team}")(self.read)
        defaults = {
            "policy": lambda state, action: (state["bank"] >= action.args["amount"], "budget"),
            "rewind": lambda state, action: {"bank": state["bank"] + action.args["amount"]},
            "reconcile": lambda action: self.landed.get(action.args["id"]),
            "lease_timeout": 0,
        }
        where = {"reads": {"bank": "bank/{team}"}, "writes": ["bank/{team}"], "key": "{id}", "cost": "amount"}
        self.pay = audit.gate(name="pay", **where | defaults | options)(self._pay)

    def read(self, team):
        return self.shown

    def _pay(self, id, amount, team="ops"):
        self.sent.append(id)
        if self.times_out:
            raise TimeoutError
        self.land(id, amount)

    def land(self, id, amount):
        self.landed[id], self.left = "receipt", self.left - amount
        self.shown = self.shown if self.lags else self.left

    def lose_reply(self):
        self.times_out = True
        pytest.raises(TimeoutError, self.pay, 1, 800)
        self.times_out = False
        return self


def test_a_doubt_keeps_its_resource_in_any_spelling_and_the_refusal_names_it(either):
    bank = Bank().lose_reply()
    (doubt,) = column("select action_id from actions")
    for team in "ops", " OPS":
        pytest.raises(audit.ResourceBusy, bank.pay, 2, 800, team).match(f"bank/ops is kept by pay .action {doubt}")
    pytest.raises(audit.ResourceBusy, audit.gate(policy=allow, writes=["bank/ops"], lease_timeout=0)(lambda: 0))
    bank.pay(3, 1, "sales")
    assert bank.sent == [1, 3] and verified()


def test_a_waiting_gate_asks_reconcile_and_is_judged_on_what_landed(ledger):
    asked = threading.Event()
    bank = Bank(lease_timeout=60, reconcile=lambda action: (bank.landed.get(1), asked.set())[0]).lose_reply()
    provider = threading.Thread(target=lambda: asked.wait() and bank.land(1, 800))
    provider.start()
    pytest.raises(audit.ActionBlocked, bank.pay, 2, 800)
    provider.join()
    assert statuses() == ["committed", "blocked"] and bank.left == 200


def test_a_waiter_holds_nothing_so_the_doubt_can_be_settled_meanwhile(ledger):
    @audit.gate(policy=allow, writes=["seat"], key="{id}", lease_timeout=60, reconcile=lambda action: 1 / 0)
    async def book(id):
        return {"ok": id != 1}

    async def main():
        await book(1)
        waiter = asyncio.create_task(book(2))
        with pytest.raises(audit.ActionInDoubt) as caught:
            await book(1)
        assert not waiter.done()
        audit.resolve(caught.value.action_id, happened=False, by="ann")
        return await waiter

    assert asyncio.run(main()) == {"ok": True}


@pytest.mark.parametrize(("reconcile", "status"), [(lambda action: None, "failed"), (None, "in_doubt")])
def test_settle_must_pass_on_both_clocks(ledger, reconcile, status):
    bank = Bank(reconcile=reconcile).lose_reply()
    ledger.clock.advance("30d")
    pytest.raises(audit.ResourceBusy, bank.pay, 2, 800)
    pytest.raises(audit.ActionInDoubt, bank.pay, 1, 800)
    ledger.clock.advance("61s", monotonic=True)
    bank.pay(2, 800)
    assert statuses() == [status, "committed"] and verified()


def test_on_another_host_settle_is_counted_from_when_it_first_looks(ledger, monkeypatch):
    bank = Bank().lose_reply()
    monkeypatch.setattr(clock, "boot_id", lambda: "another")
    ledger.clock.advance("10m", monotonic=True)
    pytest.raises(audit.ActionInDoubt, bank.pay, 1, 800)
    ledger.clock.advance("61s", monotonic=True)
    bank.pay(1, 800)
    assert statuses() == ["failed", "committed"] and verified()


def test_a_killed_call_keeps_its_resource_from_a_process_that_lacks_its_gate(sidecar):
    code = (
        "die_at('gate.after_effect'); audit.gate(policy=lambda s, a: (True, ''), writes=['seat'], settle='5m')(id)(1)"
    )
    python(code, exit=-9)
    book = audit.gate(policy=allow, writes=["seat"], lease_timeout=0)(lambda: "booked")
    sidecar.clock.advance("4m", monotonic=True)
    pytest.raises(audit.ResourceBusy, book).match("is in doubt")
    sidecar.clock.advance("2m", monotonic=True)
    assert book() == "booked"


def test_a_commit_keeps_its_resource_until_the_source_shows_it(either):
    bank = Bank()
    bank.lags = True
    bank.pay(1, 800)
    for bank.shown in 1000, 950, 1500:  # nothing yet, and then other people's changes
        pytest.raises(audit.ResourceBusy, bank.pay, 2, 800).match("its source does not show that yet")
    bank.shown = bank.left
    pytest.raises(audit.ActionBlocked, bank.pay, 2, 800)
    assert bank.sent == [1] and column("select count(*) from in_flight") == [0] and verified()


def test_a_small_change_by_someone_else_holds_nothing_up(ledger):
    bank = Bank(succeeded=lambda result: setattr(bank, "shown", bank.shown + 1) is None)
    for id in 1, 2:
        bank.pay(id, 100)
    assert bank.sent == [1, 2]


@pytest.mark.parametrize("now", [time.time, time.time_ns, lambda: datetime.now(UTC), clock.now])
def test_the_time_of_a_reading_does_not_show_an_effect(ledger, now):
    audit.source("budget")(lambda: {"left": 1000, "as_of": now()})
    where = {"reads": {"b": "budget"}, "writes": ["budget"], "lease_timeout": 0}
    pay = audit.gate(policy=allow, rewind=lambda state, action: action.before, **where)(lambda: None)
    pay()
    pytest.raises(audit.ResourceBusy, pay)


def test_or_until_settle_has_passed(ledger):
    bank = Bank()
    bank.lags = True
    bank.pay(1, 100)
    ledger.clock.advance("61s", monotonic=True)
    bank.pay(2, 100)
    assert bank.sent == [1, 2]


def test_a_reconciled_action_keeps_it_while_the_source_lags(ledger):
    bank = Bank().lose_reply()
    bank.lags = True
    bank.land(1, 800)
    pytest.raises(audit.ResourceBusy, bank.pay, 2, 800).match("does not show")
    assert statuses() == ["committed"]


def restore_status(state, action):
    if state["order"]["status"] == action.after["order"]["status"]:
        state["order"]["status"] = action.before["order"]["status"]
    return state


def drop_item(state, action):
    state["order"]["items"] = [item for item in state["order"]["items"] if item != action.args["item"]]
    return state


@pytest.mark.parametrize("rewind", [restore_status, drop_item])
def test_an_effect_that_is_no_sum_can_lag_too(ledger, rewind):
    order, seen = {"status": "open", "items": []}, []
    audit.source("order")(lambda: order)
    where = {"reads": {"order": "order"}, "writes": ["order"], "lease_timeout": 0}
    ship = audit.gate(policy=lambda s, a: (seen.append(1) is None, ""), rewind=rewind, **where)(lambda item: None)
    ship("tea")
    pytest.raises(audit.ResourceBusy, ship, "jam")
    order.update(status="shipped", items=["tea"])
    ship("jam")
    assert len(seen) == 2


@pytest.mark.parametrize(("amount", "options"), [(0, {}), (5, {"rewind": lambda state, action: state})])
def test_an_action_with_nothing_to_show_keeps_nothing(ledger, amount, options):
    bank = Bank(**options)
    bank.lags = True
    bank.pay(1, amount)
    bank.pay(2, amount)
    assert bank.sent == [1, 2]

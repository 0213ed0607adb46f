"""What a policy reads beyond the state that it is given."""

import contextlib
import threading

import pytest

import auditable_sdk as audit
from support import allow, column, statuses


def swallows(state, action):
    with contextlib.suppress(Exception):
        return action.snapshot["order"] == state["order"], ""
    return True, ""


@pytest.mark.parametrize("policy", [lambda state, action: (state == action.snapshot, ""), swallows])
def test_the_snapshot_of_what_was_never_read_is_not_the_live_state(ledger, policy):
    get_order = audit.source("order")(lambda: {"address": "A"})
    ship = audit.gate(reads={"order": "order"}, policy=policy)(lambda: "shipped")
    with audit.run():
        pytest.raises(audit.ActionBlocked, ship).match("this run has not read order")
        get_order()
        assert ship() == "shipped"


def test_a_source_outside_reads_is_leased_and_recorded(ledger):
    left, inside, go = [1000], threading.Event(), threading.Event()
    budget = audit.source("budget/{team}")(lambda team: left[0])

    @audit.gate(policy=lambda state, action: (budget("ops") >= 800, ""), key="{id}", lease_timeout=0)
    def pay(id):
        inside.set()
        go.wait()
        left[0] -= 800

    first = threading.Thread(target=pay, args=[1])
    first.start()
    inside.wait()
    try:
        pytest.raises(audit.ResourceBusy, pay, 2).match("budget/ops")
    finally:
        go.set()
        first.join()
    pytest.raises(audit.ActionBlocked, pay, 2)
    assert left == [200]
    assert column("select resource from touches join actions using (step_id)") == ["budget/ops"] * 2


def test_it_waits_for_effects_in_flight_and_heeds_quarantines_too(ledger):
    price = audit.source("price/{sku}")(lambda sku: 4)
    buy = audit.gate(policy=lambda s, a: (price(a.args["sku"]) < 5, ""), lease_timeout=0, name="buy")(lambda sku: sku)
    audit.gate(policy=allow, writes=["price/tea"], name="reprice")(lambda: False)()
    audit.quarantine("price/jam", by="ann")
    pytest.raises(audit.ResourceBusy, buy, "tea")
    pytest.raises(audit.ReviewRequired, buy, "jam")
    assert statuses() == ["in_doubt", "pending_review"]

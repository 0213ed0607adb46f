import contextlib
from decimal import Decimal

import pytest

import auditable_sdk as audit
from auditable_sdk import evidence
from auditable_sdk._recovery.replay import backtest
from support import (
    all_bytes,
    allow,
    client,
    column,
    needs_approval,
    open_reviews,
    statuses,
    verified,
)
from support.commands import run, run_json


def erase(**options):
    return evidence.erase(by="privacy", **options)


def traces(text):
    return all_bytes(client().directory.path).count(text.encode())


def pay(payments, invoice, amount):
    with audit.run(invoice):
        payments.get_budget("ops")
        payments.pay("ops", invoice, Decimal(amount))
    return column("select action_id from actions where run_id = ?", invoice)[0]


def test_a_watched_action_needs_force_and_then_goes_to_a_person(payments, funds):
    action = pay(payments, "a", 2000)
    assert f"action {action} is watched" in run("erase", "--run", "a", exit=1)
    assert "Needs --force" in run("erase", "--run", "a", "--dry-run")
    run("erase", "--run", "a", "--force")
    funds.cut(2000)
    (result,) = audit.sweep()
    assert (result.verdict, result.error, open_reviews()) == ("HUMAN_REVIEW", None, [result.reason])
    assert "erased" in result.reason and audit.replay(action).reason == result.reason
    assert "it was erased" in audit.replay(action, live_state={"budget": {"remaining": 1}}).reason
    assert "erased" in backtest(payments.within_budget).not_judged[0].reason
    assert run_json("review", "list")[0]["args"] is None and "erased" in run("review", "list")
    assert run_json("show", action)["erased"] and "[erased]" in run("show", "a")
    assert run_json("blame", "budget/ops") == []
    audit.reject(action, by="dana")
    audit.sweep()
    assert statuses() == ["compensation_failed"] and "it was erased" in open_reviews()[0]
    assert funds.refunded() == [] and verified()


def test_an_action_past_its_watch_needs_no_force(ledger, payments):
    pay(payments, "a", 1)
    ledger.clock.advance("8d")
    assert erase(run="a").actions == 1 and audit.sweep() == []


def test_an_erased_payment_does_not_get_an_innocent_one_reversed(payments, funds):
    older = pay(payments, "a", 2000)
    pay(payments, "b", 900)
    assert erase(run="b", force=True).entangled == [older]
    assert audit.sweep()[0].verdict == "ALLOW"
    funds.cut(500)  # with both on record, the 900 would go and the 2000 stand
    assert "in the way was erased" in audit.sweep()[0].reason
    assert funds.refunded() == [] and verified()


def test_an_erased_doubt_or_held_call_never_pays_twice(ledger):
    calls = []

    def send(name):
        calls.append(name)
        raise TimeoutError(name)

    unsure = audit.gate(name="unsure", policy=allow, key="u/{name}", settle=0, reconcile=lambda a: a.args["name"])(send)
    held = audit.gate(name="held", policy=needs_approval, key="h/{name}")(lambda name: calls.append(name))
    with audit.run("one"):
        pytest.raises(TimeoutError, unsure, "Zelda")
        waiting = pytest.raises(audit.ReviewRequired, held, "Zelda").value.action_id
    with pytest.raises(evidence.NeedsForce, match=r"is in_doubt; .* is pending_review"):
        erase(run="one")
    erase(run="one", force=True)
    audit.approve(waiting, by="dana")
    doubt, approved = audit.sweep(run_approved=True)
    assert "reconcile needs a value" in doubt.reason and "make the call again" in approved.error
    assert traces("Zelda") == 0 and calls == ["Zelda"] and len(run_json("review", "list")) == 1
    audit.resolve(doubt.action_id, happened=True, result="sent", by="dana")
    pytest.raises(audit.ReviewRequired, held, "Zelda")  # what dana was asked went with the erasure
    audit.approve(waiting, by="dana")
    held("Zelda"), held("Zelda")
    assert unsure("Zelda") == "sent" and calls == ["Zelda", "Zelda"] and verified()


@pytest.mark.parametrize(
    "look",
    [
        lambda args: args.get("who"),
        lambda args: "who" in args or None,
        lambda args: args["who"],
        lambda args: str(*args.values()) or None,
    ],
)
def test_no_erased_argument_passes_for_one_that_was_never_given(ledger, look):
    @audit.gate(policy=allow, key="k", settle=0, reconcile=lambda action: look(action.args))
    def send():  # with no parameters, like a proxied tool
        raise TimeoutError

    with audit.run("one"):
        pytest.raises(TimeoutError, send)
    erase(run="one", force=True)
    assert "it was erased" in audit.sweep()[0].reason and statuses() == ["in_doubt"]


@pytest.mark.parametrize("settled_first", [True, False])
@pytest.mark.parametrize("erased", ["first", "repeat"])
def test_a_key_that_a_shadow_repeat_inherits_survives(ledger, erased, settled_first):
    calls = []

    def send(name):
        calls.append(name)
        if len(calls) == 1:
            raise TimeoutError

    shadow = audit.gate(name="send", policy=allow, key="k/{name}", mode="shadow")(send)
    with audit.run("first"):
        pytest.raises(TimeoutError, shadow, "Zelda")
    with audit.run("repeat"):
        shadow("Zelda")
    first = column("select action_id from actions order by seq")[0]
    if settled_first:
        audit.resolve(first, happened=False, by="dana")
    erase(run=erased, force=True)
    if not settled_first:
        audit.resolve(first, happened=False, by="dana")
    with pytest.raises(audit.AlreadyDone) if erased == "repeat" else contextlib.nullcontext():
        audit.gate(name="send", policy=allow, key="k/{name}")(send)("Zelda")
    assert len(calls) == 2 and verified()


def test_an_effect_that_its_source_does_not_show_yet_is_erased_only_once_it_has_settled(ledger):
    audit.source("till")(lambda: 100)

    @audit.gate(
        policy=allow, reads={"till": "till"}, writes=["till"], rewind=lambda state, _: {"till": state["till"] + 5}
    )
    def take():
        return "taken"

    with audit.run("r"):
        take()
    pytest.raises(evidence.NeedsForce, evidence.erase, run="r", by="privacy").match("not yet shown")
    assert column("select count(*) from in_flight") == [1]
    ledger.clock.advance("61s", monotonic=True)
    assert evidence.erase(run="r", by="privacy").actions == 1
    assert column("select count(*) from in_flight") == [0] and verified().erased

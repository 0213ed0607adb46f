import asyncio
import types
from decimal import Decimal

import pytest

import auditable_sdk as audit
from support import (
    EXAMPLES,
    allow,
    cli,
    cli_json,
    column,
    commands,
    needs_approval,
    open_reviews,
    python,
    statuses,
    stop_ledger,
    verified,
)


@pytest.fixture(params=["always asks", "looks for an approval"])
def shop(ledger, request):
    """Every order needs a person, and must be within the limit on the live quote."""
    state = types.SimpleNamespace(price=10, limit=100, bought=[], down=False, approvers=[])
    state.looks = request.param != "always asks"

    @audit.source("quote/{sku}")
    def quote(sku):
        assert not state.down
        return {"price": state.price}

    def policy(now, action):
        state.approvers.append(approver := action.approved_by if state.looks else None)
        if now["quote"]["price"] > state.limit:
            return False, "over the limit"
        if approver:
            return True, "approved"
        raise audit.ReplayUndecidable("orders need a person")

    def buy(order, sku, lines):
        state.bought.append((order, lines))
        return "bought"

    options = {"policy": policy, "reads": {"quote": "quote/{sku}"}}
    state.quote = quote
    state.buy = audit.gate(key="order/{order}", name="buy", watch="7d", **options)(buy)
    state.buy_without_key = audit.gate(name="keyless", **options)(buy)
    state.hold = lambda: pytest.raises(audit.ReviewRequired, state.buy, 1, "tea", [[10]]).value
    return state


def test_an_approval_runs_the_call_once(shop):
    held = shop.hold().action_id
    audit.approve(held, by="dana", note="checked")
    assert statuses() == ["approved"] and shop.bought == []
    stop_ledger()
    assert [shop.buy(1, "tea", [[10]]) for _ in range(3)] == ["bought"] * 3
    # A policy that looked at the approval is asked again without it, to see that its question is the same.
    assert shop.bought == [(1, [[10]])] and shop.approvers == ([None, "dana", None] if shop.looks else [None, None])
    assert audit.query("select action_id, status, approved_by from actions") == [
        {"action_id": held, "status": "committed", "approved_by": "dana"}
    ]
    assert audit.query("select decided_by, decision, note from reviews") == [
        {"decided_by": "dana", "decision": "approved", "note": "checked"}
    ]
    assert [result.verdict for result in audit.sweep()] == ["ALLOW"] and verified().gaps == []


def test_an_approval_with_no_key_is_spent_too(shop):
    audit.approve(pytest.raises(audit.ReviewRequired, shop.buy_without_key, 1, "tea", []).value.action_id, by="dana")
    pytest.raises(audit.ReviewRequired, shop.buy_without_key, 2, "tea", [])
    shop.buy_without_key(1, "tea", [])
    pytest.raises(audit.ReviewRequired, shop.buy_without_key, 1, "tea", [])
    assert shop.bought == [(1, [])]


def test_an_approval_binds_the_arguments_as_they_were(shop):
    lines = [[10]]
    held = pytest.raises(audit.ReviewRequired, shop.buy, 1, "tea", lines).value.action_id
    lines[0].append(999)
    audit.approve(held, by="dana")
    for changed in lines, [[11]], [["10"]]:
        pytest.raises(audit.KeyConflict, shop.buy, 1, "tea", changed)
    assert shop.bought == []
    audit.sweep(run_approved=True)
    assert shop.bought == [(1, [[10]])]


def test_an_approval_expires(shop, ledger):
    audit.approve(shop.hold().action_id, by="dana")
    ledger.clock.advance("25h")
    assert "the approval by dana has expired" in shop.hold().reason
    assert shop.bought == [] and shop.approvers == [None, None] and len(open_reviews()) == 1


def test_a_policy_tightened_after_the_approval_blocks(shop):
    audit.approve(shop.hold().action_id, by="dana")
    stop_ledger()
    shop.limit = 5
    pytest.raises(audit.ActionBlocked, shop.buy, 1, "tea", [[10]])
    shop.limit = 100
    shop.hold()
    assert shop.bought == [] and statuses() == ["blocked", "pending_review"]


def test_an_approval_on_a_stale_quote_returns_to_review(shop):
    first = shop.hold()
    shop.price = 20
    audit.approve(first.action_id, by="dana")
    second = shop.hold()
    assert second.action_id == first.action_id and "quote/tea: price was 10, is 20" in second.reason
    audit.approve(second.action_id, by="erin")
    assert shop.buy(1, "tea", [[10]]) == "bought"
    assert column("select decided_by from reviews order by seq") == ["dana", "erin"]


def test_an_outage_during_a_sweep_does_not_use_up_an_approval(shop):
    audit.approve(shop.hold().action_id, by="dana")
    shop.down = True
    assert "source of quote/tea raised" in audit.sweep(run_approved=True)[0].error
    shop.down = False
    assert shop.buy(1, "tea", [[10]]) == "bought"


def test_a_call_that_the_agent_was_told_is_blocked_never_runs_later(shop):
    audit.approve(shop.hold().action_id, by="dana")
    shop.down = True
    pytest.raises(audit.ActionBlocked, shop.buy, 1, "tea", [[10]])
    shop.down = False
    assert audit.sweep(run_approved=True) == [] == shop.bought and statuses() == ["blocked"]


def test_a_rejected_call_with_no_key_stays_rejected_in_its_run(shop):
    with audit.run():
        audit.reject(pytest.raises(audit.ReviewRequired, shop.buy_without_key, 1, "tea", []).value.action_id, by="dana")
        with pytest.raises(audit.ActionBlocked, match="dana rejected this call"):
            shop.buy_without_key(1, "tea", [])
    assert open_reviews() == []
    pytest.raises(audit.ReviewRequired, shop.buy_without_key, 1, "tea", [])


def test_a_rejection_is_for_good_and_a_decision_is_made_once(shop):
    held = shop.hold().action_id
    audit.reject(held, by="dana")
    with pytest.raises(audit.ActionBlocked, match="rejected"):
        shop.buy(1, "tea", [[10]])
    with pytest.raises(ValueError, match="no open review"):
        audit.approve(held, by="mallory")
    assert audit.sweep(run_approved=True) == [] and shop.bought == []


def test_bad_decisions_say_what_to_do(shop):
    held = shop.hold().action_id
    with pytest.raises(LookupError, match="no action 'nope'"):
        audit.approve("nope", by="dana")
    with pytest.raises(ValueError, match="name of whoever"):
        audit.approve(held, by=" ")
    with pytest.raises(ValueError, match="no doubt to resolve"):
        audit.resolve(held, happened=True, by="dana")
    with pytest.raises(TypeError, match="True or False"):
        audit.resolve(held, happened="no", by="dana")
    assert statuses() == ["pending_review"]


def test_a_sweep_runs_approved_calls_only_when_asked_and_in_their_own_run(shop):
    with audit.run("first"):
        audit.approve(shop.hold().action_id, by="dana")
    assert audit.sweep() == audit.sweep(run_approved=True, dry_run=True) == [] == shop.bought
    assert [(r.verdict, r.status, r.error) for r in audit.sweep(run_approved=True)] == [("ALLOW", "committed", None)]
    assert shop.buy(1, "tea", [[10]]) == "bought" and len(shop.bought) == 1
    assert column("select run_id from actions") == ["first"]


def test_a_sweep_runs_an_async_gate_but_never_one_whose_arguments_were_redacted(ledger):
    sent = []

    @audit.gate(policy=needs_approval)
    async def send(amount, *, password=None):
        await asyncio.sleep(0)
        sent.append((amount, password))

    for password in None, "correct horse":
        held = pytest.raises(audit.ReviewRequired, asyncio.run, send(Decimal("1.50"), password=password))
        audit.approve(held.value.action_id, by="dana")
    left, ran = audit.sweep(run_approved=True)
    assert sent == [(Decimal("1.50"), None)] and ran.status == "committed"
    assert left.status == "approved" and "the agent must make the call again" in left.error
    asyncio.run(send(Decimal("1.50"), password="correct horse"))
    assert statuses() == ["committed"] * 2


@pytest.fixture
def reviewed(payments, funds):
    """Two committed payments that no longer stand, each in review."""
    for invoice in "12":
        payments.pay("ops", invoice, Decimal(1000))
    funds.cut(3000)
    return [result.action_id for result in audit.sweep(max_compensations=0)]


def test_after_a_commit_approve_keeps_and_reject_reverses(reviewed, funds, ledger, payments):
    assert payments.pay("ops", "1", Decimal(1000)) == {"transfer": 2}
    audit.approve(reviewed[0], by="dana")
    ledger.clock.advance("30d")
    funds.cut(-9000)
    audit.reject(reviewed[1], by="dana")
    assert [(result.action_id, result.status) for result in audit.sweep()] == [(reviewed[1], "compensated")]
    assert audit.sweep() == [] and funds.refunded() == ["2"] and statuses() == ["committed", "compensated"]


def test_approving_ends_the_watch(reviewed, funds):
    for action_id in reviewed:
        audit.approve(action_id, by="dana")
    assert audit.sweep() == [] == funds.refunded()


@pytest.mark.parametrize("happened", [True, False])
def test_a_person_resolves_a_doubt(ledger, happened):
    replies = [TimeoutError(), "second"]

    @audit.gate(policy=allow, key="once")
    def send():
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    pytest.raises(TimeoutError, send)
    doubtful = pytest.raises(audit.ActionInDoubt, send).value.action_id
    with pytest.raises(ValueError, match="Resolve it"):
        audit.approve(doubtful, by="dana")
    audit.resolve(doubtful, happened=happened, result={"id": Decimal(7)} if happened else None, by="dana")
    assert send() == ({"id": Decimal(7)} if happened else "second")
    assert column("select decision from reviews") == ["happened" if happened else "did_not_happen"]
    assert set(column("select verdict from actions")) == {"ALLOW"}


def test_listeners_hear_of_each_review_and_reversal_once_with_the_leases_free(payments, funds):
    heard = []
    touch = audit.gate(policy=allow, writes=["budget/dev"], lease_timeout=0)(lambda: None)

    @audit.on_notice
    def broken(notice):
        raise RuntimeError("the pager is down")

    @audit.on_notice
    async def page(notice):
        touch()
        heard.append((notice.kind, notice.gate, notice.status, notice.action_id))

    hold = audit.gate(policy=needs_approval, writes=["budget/dev"], name="hold")(lambda: None)
    held = [pytest.raises(audit.ReviewRequired, hold).value.action_id for _ in range(3)]
    pytest.raises(ZeroDivisionError, audit.gate(policy=allow, name="crash")(lambda: 1 / 0))
    for invoice in "12":
        payments.pay("ops", invoice, Decimal(1000))
    funds.cut(3000)
    audit.sweep(max_compensations=1), audit.sweep()
    assert heard[0][3] == held[0] and [notice[:3] for notice in heard] == [
        ("review", "hold", "pending_review"),
        ("review", "crash", "in_doubt"),
        ("reversal", "pay", "compensated"),
        ("review", "pay", "committed"),
    ]


def test_a_reviewer_sees_arguments_snapshot_live_state_and_the_difference(payments, funds):
    audit.quarantine("budget/ops", by="dana")
    with audit.run(), pytest.raises(audit.ReviewRequired) as caught:
        payments.get_budget("ops")
        funds.cut(100)
        payments.pay("ops", "1", Decimal("5.00"))
    funds.cut(100)
    (review,) = cli_json("review", "list", EXAMPLES / "payments.py")
    assert review["args"] == {"team": "ops", "invoice": "1", "amount": "5.00"} and review["live"]
    assert (review["snapshot"], review["latest"]) == tuple(
        {"budget/ops": {"remaining": n}} for n in ("3000.00", "2800.00")
    )
    assert review["difference"] == "budget/ops: remaining was 3000.00, is 2800.00"
    recorded = cli("review", "list")
    assert "last recorded" in recorded and "is 2900.00" in recorded and "review list MODULE" in recorded

    commands.run("review", "approve", caught.value.action_id, "--by", "erin")
    assert "no open review" in commands.run("review", "reject", caught.value.action_id, exit=2)
    assert "No review is open" in cli("review", "list")
    assert cli_json("sweep", EXAMPLES / "payments.py", "--run-approved")[0]["status"] == "committed"
    assert funds.paid() == ["1"]


def test_the_command_rejects_and_resolves(reviewed, funds):
    assert cli_json("review", "list")[0]["latest"] == {"budget/ops": {"remaining": "-2000.00"}}
    commands.run("review", "reject", reviewed[1], "--by", "erin", "--note", "too much")
    python("import payments; die_at('compensate.after_effect'); audit.sweep()", exit=-9)
    audit.sweep()
    assert cli_json("review", "list")[-1]["answers"] == ["resolve"]
    assert "--happened or" in commands.run("review", "resolve", reviewed[1], exit=2)
    assert "not JSON" in commands.run("review", "resolve", reviewed[1], "--happened", "--result", "sent", exit=2)
    commands.run("review", "resolve", reviewed[1], "--happened", "--result", '"sent"')
    assert statuses() == ["committed", "compensated"] and funds.refunded() == ["2"]

"""`examples/refunds.py`: a service class, SQLAlchemy rows and the real Stripe SDK, against a stand-in on loopback."""

import runpy
import sys
import types

import pytest
import stripe

import auditable_sdk as audit
from stripe_stand_in import StandIn
from support import EXAMPLES, all_bytes, cli, finish, spawn, statuses, verified


@pytest.fixture
def shop(sidecar, tmp_path, monkeypatch):
    with StandIn() as provider:
        for name, value in (provider.environment("acme", "globex") | {"TICKETS_DIR": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        module = types.ModuleType("refunds")
        monkeypatch.setitem(sys.modules, "refunds", module)
        vars(module).update(runpy.run_path(str(EXAMPLES / "refunds.py"), run_name="refunds"))
        sessions = {tenant: module.session_for(tenant) for tenant in ("acme", "globex")}

        def desk(tenant, amount, id=1):
            """A service object, a session, and a ticket that a commit has expired."""
            provider.charges.get((tenant, "ch_1")) or provider.charge(tenant, "ch_1", 1_000_000)
            sessions[tenant].add(ticket := module.Ticket(id=id, charge_id="ch_1", amount=amount))
            sessions[tenant].commit()
            return module.Billing(tenant), sessions[tenant], ticket

        def refunded():
            return [(tenant, r["amount"]) for (tenant, _), r in provider.refunds.items() if r["status"] != "canceled"]

        yield types.SimpleNamespace(provider=provider, desk=desk, refunded=refunded)
        for session in sessions.values():
            session.close()


def test_it_is_blocked_on_stale_state(shop):
    billing, db, ticket = shop.desk("acme", 5000)
    with audit.run():
        billing.get_charge("ch_1")
        shop.provider.charges["acme", "ch_1"]["amount_refunded"] = 999_000
        with pytest.raises(audit.ActionBlocked, match="amount_refunded was 0, is 999000") as caught:
            billing.refund(db, ticket, "late")
    assert caught.value.verdict == "ROLLBACK" and shop.refunded() == []


def test_an_approval_pays_that_row_for_that_tenant_and_no_other(shop):
    billing, db, ticket = shop.desk("acme", 200_000)
    held = pytest.raises(audit.ReviewRequired, billing.refund, db, ticket, "broken").value
    audit.approve(held.action_id, by="acme-finance")
    for other, session, row in shop.desk("globex", 200_000), shop.desk("acme", 200_000, id=2):
        pytest.raises(audit.ReviewRequired, other.refund, session, row, "broken")
    assert shop.refunded() == []
    assert billing.refund(db, ticket, "it arrived broken").amount == 200_000
    assert shop.refunded() == [("acme", 200_000)] and ticket.status == "pending"


def test_a_row_that_is_edited_after_its_approval_goes_back_to_review(shop):
    billing, db, ticket = shop.desk("acme", 200_000)
    audit.approve(pytest.raises(audit.ReviewRequired, billing.refund, db, ticket, "").value.action_id, by="ann")
    ticket.amount = 900_000
    db.commit()
    with pytest.raises(audit.ReviewRequired, match=r"ticket\.amount is no longer what ann approved"):
        billing.refund(db, ticket, "")
    assert shop.refunded() == []


def test_a_retry_after_a_lost_reply_gets_the_first_refund(shop):
    billing, db, ticket = shop.desk("acme", 5000)
    shop.provider.loses_next_reply = True
    pytest.raises(stripe.APIConnectionError, billing.refund, db, ticket, "late")
    assert statuses() == ["in_doubt"]
    reconciled, repeated = billing.refund(db, ticket, "late"), billing.refund(db, ticket, "very late")
    assert [(type(refund), refund.id) for refund in (reconciled, repeated)] == [(stripe.Refund, "re_1")] * 2
    assert shop.refunded() == [("acme", 5000)] and statuses() == ["committed"]


def test_a_sweep_in_another_process_reverses_it_for_the_right_tenant(shop, sidecar):
    desks = [shop.desk("acme", 5000), shop.desk("globex", 7000)]
    for billing, db, ticket in desks:
        billing.refund(db, ticket, "late")
    shop.provider.charges["globex", "ch_1"]["disputed"] = True
    assert "compensated" in cli("sweep", "refunds", cwd=EXAMPLES)
    assert shop.refunded() == [("acme", 5000)] and statuses() == ["committed", "compensated"]
    for _, db, _ in desks:
        db.expire_all()
    assert [ticket.status for _, _, ticket in desks] == ["pending", "cancelled"]
    assert verified().gaps == [] and b"sk_test" not in all_bytes(sidecar.dir)


def test_the_example_runs():
    assert finish(spawn([sys.executable, EXAMPLES / "refunds.py"])).splitlines() == [
        "acme refunds ticket 1 as re_1, and a retry gets re_1",
        "globex refunds ticket 1 as re_2, and a retry gets re_2",
        "acme's charge is disputed, so a sweep finds: ['compensated', 'committed']",
    ]

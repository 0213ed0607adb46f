"""A refund service for two tenants, as a team would write it: SQLAlchemy rows, the Stripe SDK and a service class.

Run this file to see it work against `stripe_stand_in.py`. It needs `pip install sqlalchemy stripe`.
Another process can watch over its refunds with `auditable sweep refunds`.
"""

import os
import tempfile
from typing import Any

import stripe
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import auditable_sdk as audit

NEEDS_A_PERSON = 100_000  # cents


class Base(DeclarativeBase):
    pass


class Ticket(Base):
    __tablename__ = "tickets"

    id: Mapped[int] = mapped_column(primary_key=True)
    charge_id: Mapped[str]
    amount: Mapped[int]
    status: Mapped[str] = mapped_column(default="open")


def session_for(tenant: str) -> Session:
    engine = create_engine(f"sqlite:///{os.environ['TICKETS_DIR']}/{tenant}.db")
    Base.metadata.create_all(engine)
    return Session(engine)


def refundable(state: dict[str, Any], action: audit.Action) -> tuple[bool, str]:
    charge, amount = state["charge"], action.args["ticket"].amount
    if charge.disputed:
        return False, "the charge is disputed, so the bank will return the money"
    if amount > (left := charge.amount - charge.amount_refunded):
        return False, f"only {left} is left to refund"
    if amount > NEEDS_A_PERSON and not action.approved_by:
        raise audit.ReplayUndecidable("a refund this large needs a person")
    return True, f"{left} is left to refund"


def without_refund(state: dict[str, Any], action: audit.Action) -> dict[str, Any]:
    state["charge"].amount_refunded -= action.args["ticket"].amount
    return state


class Billing:
    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.stripe = stripe.StripeClient(
            os.environ[f"STRIPE_KEY_{tenant.upper()}"],
            base_addresses={"api": os.environ["STRIPE_URL"]},
            max_network_retries=0,
        )

    @audit.source("charge/{self.tenant}/{id}")
    def get_charge(self, id: str) -> stripe.Charge:
        return self.stripe.v1.charges.retrieve(id)

    @audit.gate(
        reads={"charge": "charge/{self.tenant}/{ticket.charge_id}"},
        writes=["charge/{self.tenant}/{ticket.charge_id}"],
        key="refund/{self.tenant}/{ticket.id}",
        cost="ticket.amount",
        ignore=["db", "note"],
        policy=refundable,
        succeeded=lambda refund: refund.status != "failed",
        reconcile=lambda action: action.instance.find_refund(action.args["ticket"].charge_id, action.id),
        watch="7d",
        rewind=without_refund,
        compensate=lambda action: action.instance.cancel_refund(action.result.id, action.args["ticket"].id),
    )
    def refund(self, db: Session, ticket: Ticket, note: str) -> stripe.Refund:
        action = audit.current_action()
        refund = self.stripe.v1.refunds.create(
            {"charge": ticket.charge_id, "amount": ticket.amount, "metadata": {"action": action.id, "note": note}},
            {"idempotency_key": action.id},
        )
        ticket.status = refund.status or "pending"
        db.commit()
        return refund

    def find_refund(self, charge_id: str, action_id: str) -> stripe.Refund | None:
        for refund in self.stripe.v1.refunds.list({"charge": charge_id}).auto_paging_iter():
            if refund.metadata and refund.metadata["action"] == action_id and refund.status != "failed":
                return refund
        return None

    def cancel_refund(self, refund_id: str, ticket_id: int) -> stripe.Refund:
        refund = self.stripe.v1.refunds.cancel(refund_id)
        with session_for(self.tenant) as db:
            db.get_one(Ticket, ticket_id).status = "cancelled"
            db.commit()
        return refund


audit.provide(Billing, lambda tenant: Billing(tenant))


def main() -> None:
    from auditable_sdk.testing import throwaway_ledger
    from stripe_stand_in import StandIn

    with StandIn() as provider, tempfile.TemporaryDirectory() as folder, throwaway_ledger():
        os.environ.update(provider.environment("acme", "globex"), TICKETS_DIR=folder)
        for tenant in "acme", "globex":
            provider.charge(tenant, "ch_1", 5000)
            with session_for(tenant) as db, audit.run(f"{tenant}-ticket-1"):
                db.add(ticket := Ticket(id=1, charge_id="ch_1", amount=2000))
                db.commit()
                first, again = (Billing(tenant).refund(db, ticket, note).id for note in ("late", "it came late"))
                print(f"{tenant} refunds ticket 1 as {first}, and a retry gets {again}")
        provider.charges["acme", "ch_1"]["disputed"] = True
        print("acme's charge is disputed, so a sweep finds:", [result.status for result in audit.sweep()])


if __name__ == "__main__":
    main()

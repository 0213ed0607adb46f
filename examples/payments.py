"""A payables agent's tools. Run this file to have the agent pay one invoice; sweep it to check on that later."""

from decimal import Decimal
from typing import Any

import auditable_sdk as audit
import bank

Json = dict[str, Any]


@audit.source("budget/{team}")
def get_budget(team: str) -> Json:
    return {"remaining": bank.remaining(team)}


def within_budget(state: Json, action: audit.Action) -> tuple[bool, str]:
    left, amount = state["budget"]["remaining"], action.args["amount"]
    return left >= amount, f"{amount} asked, {left} left"


def add_back(state: Json, action: audit.Action) -> Json:
    state["budget"]["remaining"] += action.args["amount"]
    return state


def refund(action: audit.Action) -> Json:
    return bank.transfer("refund", action.args["team"], action.args["amount"], action.args["invoice"])


def find_payment(action: audit.Action) -> Json | None:
    return bank.find("payment", action.args["invoice"])


@audit.gate(
    reads={"budget": "budget/{team}"},
    writes=["budget/{team}", "payment/{invoice}"],
    policy=within_budget,
    key="pay/{invoice}",
    cost="amount",
    watch="7d",
    rewind=add_back,
    compensate=refund,
    reconcile=find_payment,
)
def pay(team: str, invoice: str, amount: Decimal) -> Json:
    return bank.transfer("payment", team, -amount, invoice)


if __name__ == "__main__":
    with audit.run("invoice-4471", agent="payables"):
        budget = get_budget("ops")
        with audit.step("decide", kind="decision", model="scripted", basis="invoice 4471 is due, and within budget"):
            print(f"The agent sees ${budget['remaining']:,} and decides to pay invoice 4471.")
        print("It pays $2,083.20:", pay("ops", "4471", Decimal("2083.20")))
        print("It retries, and gets the same receipt:", pay("ops", "4471", Decimal("2083.20")))

"""Budgets in memory for the sweep tests, and what a sweep can say of a payment."""

import auditable_sdk as audit
from support import allow

STANDS, REVERSED, REVIEW = ("ALLOW", "committed"), ("ROLLBACK", "compensated"), ("HUMAN_REVIEW", "committed")


def outcomes(**options):
    return [(result.verdict, result.status) for result in audit.sweep(**options)]


class Books:
    """Budgets in memory, with each of the gate's callbacks open to replacement."""

    def __init__(self, **options):
        self.left, self.refunds, self.reads = {"ops": 3000}, [], 0
        audit.source("books/{team}")(self.read)
        where = {"reads": {"b": "books/{team}"}, "writes": ["books/{team}"]}
        defaults = {"policy": self.policy, "watch": "7d", "rewind": self.rewind, "compensate": self.refund}
        self.pay = audit.gate(name="pay", **where | defaults | options)(self._pay)
        where = {"reads": {"pot": "books/{to}"}, "writes": ["books/{to}"]}
        self.top_up = audit.gate(name="top_up", policy=allow, rewind=self.take_back, **where)(self._top_up)

    def read(self, team):
        self.reads += 1
        return {"left": self.left[team]}

    def policy(self, state, action):
        return state["b"]["left"] >= action.args["amount"], "budget"

    def rewind(self, state, action):
        return {"b": {"left": state["b"]["left"] + action.args["amount"]}}

    def take_back(self, state, action):
        state["pot"]["left"] -= action.args["gift"]
        return state

    def refund(self, action):
        self.refunds.append(action.args["amount"])
        self.left[action.args["team"]] += action.args["amount"]

    def _pay(self, amount, team="ops"):
        self.left[team] -= amount

    def _top_up(self, gift, to="ops"):
        self.left[to] += gift

    def then(self, *amounts, cut=0):
        for amount in amounts:
            self.pay(amount)
        self.left["ops"] -= cut
        return self

"""Random histories, with real SIGKILLs, against a model small enough to check by eye."""

import collections
import itertools
import os
import signal
from decimal import Decimal

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import auditable_sdk as audit
import bank
from auditable_ledger import faults
from support import allow, column, verified

LIMIT = 1000  # larger payments need a person
amounts = st.sampled_from([100, 400, 900, 1200, 2000])
picks = st.integers(0, 20)


class Model:
    def __init__(self):
        self.left = 3000
        self.standing = []  # (invoice, amount) in order; a top-up has no invoice and a negative amount
        self.amount = {}
        self.state = {}  # by invoice: held, approved, paid, unsent (in doubt, and did not happen) or refunded

    def verdict(self, invoice):
        state, amount = self.state.get(invoice), self.amount[invoice]
        known = {"paid": "repeat", "held": audit.ReviewRequired, "unsent": audit.ActionInDoubt}
        if state in known:
            return known[state]
        if state == "refunded" or amount > self.left:
            return audit.ActionBlocked
        return audit.ReviewRequired if amount > LIMIT and state != "approved" else "run"

    def call(self, invoice):
        verdict = self.verdict(invoice)
        if verdict == "run":
            self.left -= self.amount[invoice]
            self.standing.append((invoice, self.amount[invoice]))
            self.state[invoice] = "paid"
        elif verdict is audit.ReviewRequired:
            self.state[invoice] = "held"
        elif verdict is audit.ActionBlocked and self.state.get(invoice) == "approved":
            del self.state[invoice]
        return verdict

    def condemned(self):
        found, freed = [], 0
        for index, (invoice, amount) in enumerate(self.standing):
            later = sum(other for _, other in self.standing[index + 1 :])
            if invoice and self.left + freed < 0 and self.left + freed + later < 0:
                found.insert(0, invoice)
                freed += amount
        return found

    def refund(self, invoice):
        self.standing.remove((invoice, self.amount[invoice]))
        self.left += self.amount[invoice]
        self.state[invoice] = "refunded"


def killed_at(point, work):
    if (pid := os.fork()) == 0:
        try:
            faults.handler = lambda name: name == point and os.kill(os.getpid(), signal.SIGKILL)
            work()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_the_gate_does_what_the_model_does(sidecar, payments):
    teams, seen = itertools.count(), collections.Counter()
    where = {"reads": {"budget": "budget/{team}"}, "writes": ["budget/{team}"]}

    def policy(state, action):
        justified, reason = payments.within_budget(state, action)
        if justified and action.args["amount"] > LIMIT and not action.approved_by:
            raise audit.ReplayUndecidable("over the limit")
        return justified, reason

    callbacks = {"rewind": payments.add_back, "compensate": payments.refund, "reconcile": payments.find_payment}

    @audit.gate(policy=policy, key="pay/{invoice}", watch="1d", **where, **callbacks)
    def pay(team, invoice, amount):
        return bank.transfer("payment", team, -amount, invoice)

    @audit.gate(policy=allow, rewind=payments.add_back, **where)
    def top_up(team, amount):
        return bank.transfer("grant", team, -amount)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            sidecar.clock.advance("2d")  # ends the watches of earlier histories
            self.model, self.team = Model(), f"team{next(teams)}"
            bank.transfer("grant", self.team, Decimal(3000))

        def new_invoice(self, amount):
            invoice = f"{self.team}-{len(self.model.amount)}"
            self.model.amount[invoice] = amount
            return invoice

        def send(self, invoice):
            return pay(self.team, invoice, Decimal(self.model.amount[invoice]))

        def call(self, invoice):
            verdict = self.model.call(invoice)
            seen[verdict] += 1
            if isinstance(verdict, str):
                assert self.send(invoice) == bank.find("payment", invoice)
            else:
                pytest.raises(verdict, self.send, invoice)

        def action_id(self, invoice):
            return column("select action_id from actions where key = ? order by seq desc", f"pay/{invoice}")[0]

        def in_state(self, state):
            return [invoice for invoice, found in self.model.state.items() if found == state]

        @rule(amount=amounts)
        def pay(self, amount):
            self.call(self.new_invoice(amount))

        @precondition(lambda self: self.model.amount)
        @rule(pick=picks)
        def retry(self, pick):
            invoices = list(self.model.amount)
            self.call(invoices[-1 - pick % len(invoices)])

        @rule(amount=amounts)
        def cut(self, amount):
            self.model.left -= amount
            bank.transfer("cut", self.team, Decimal(-amount))

        @rule(amount=amounts)
        def top_up(self, amount):
            self.model.left += amount
            self.model.standing.append((None, -amount))
            top_up(self.team, Decimal(-amount))

        @precondition(lambda self: self.in_state("held"))
        @rule(retry=st.booleans())
        def approve(self, retry):
            invoice = self.in_state("held")[0]
            audit.approve(self.action_id(invoice), by="dana")
            self.model.state[invoice] = "approved"
            seen["approved"] += 1
            if retry:
                self.call(invoice)

        @precondition(lambda self: self.model.left >= 400)
        @rule(point=st.sampled_from(["before_intent", "after_intent", "after_effect", "after_outcome"]))
        def crash(self, point):
            invoice = self.new_invoice(400)
            killed_at(f"gate.{point}", lambda: self.send(invoice))
            if point == "after_intent":
                self.model.state[invoice] = "unsent"
            elif point != "before_intent":
                self.model.call(invoice)
            seen[point] += 1

        @rule(point=st.sampled_from([None, None, "after_intent", "after_effect"]))
        def sweep(self, point):
            sidecar.clock.advance("61s")
            for invoice in self.in_state("unsent"):
                del self.model.state[invoice]
            if point and (condemned := self.model.condemned()):
                killed_at(f"compensate.{point}", audit.sweep)
                audit.resolve(self.action_id(condemned[0]), happened=point == "after_effect", by="dana")
                if point == "after_effect":
                    self.model.refund(condemned[0])
                seen["interrupted"] += 1
            for invoice in self.model.condemned():
                self.model.refund(invoice)
                seen["refund"] += 1
            assert not [result for result in audit.sweep(max_compensations=None) if result.verdict == "HUMAN_REVIEW"]

        @invariant()
        def the_bank_agrees(self):
            assert bank.remaining(self.team) == self.model.left
            with bank.transaction() as db:
                made = db.execute(
                    "select kind, invoice from transfers where team = ? and invoice not null", [self.team]
                )
                expected = [("payment", invoice) for invoice in self.in_state("paid") + self.in_state("refunded")]
                assert sorted(made) == sorted(expected + [("refund", invoice) for invoice in self.in_state("refunded")])

        def teardown(self):
            self.sweep(None)
            sql = "select substr(key, 5) from actions where key like ? and status = ? order by key"
            for state, status in ("paid", "committed"), ("refunded", "compensated"), ("held", "pending_review"):
                assert column(sql, f"pay/{self.team}-%", status) == sorted(self.in_state(state))

    rare = Machine()  # what a random walk may miss
    rare.pay(2000)
    rare.approve(True)
    for point in "after_intent", "after_effect":
        rare.crash(point)
        rare.retry(0)
        rare.sweep(None)
        rare.pay(400)
        rare.cut(rare.model.left + 100)
        rare.sweep(point)
        rare.top_up(1000)
    rare.teardown()
    run_state_machine_as_test(Machine, settings=settings(max_examples=40, stateful_step_count=25))
    assert verified().gaps == []
    reached = (
        "run",
        "repeat",
        "approved",
        "refund",
        "interrupted",
        "after_effect",
        audit.ActionInDoubt,
        audit.ActionBlocked,
    )
    assert [event for event in reached if not seen[event]] == []

"""What an approval covers, what a rejection leaves open, and keys that may be one."""

import pandas
import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import auditable_sdk as audit
from auditable_sdk._recovery import review, review_queue
from support import allow, column, needs_approval, open_reviews, statuses, verified
from support.books import Books


def held(function, *args):
    return pytest.raises(audit.ReviewRequired, function, *args).value


def approved(function, *args):
    audit.approve(held(function, *args).action_id, by="ann")


def ask(question):
    raise audit.ReplayUndecidable(question)


class Payables:
    def __init__(self, policy, **options):
        self.left, self.payee, self.paid = 10_000, {"account": "A"}, []
        audit.source("budget")(self.budget)
        audit.source("payee")(self.get_payee)
        where = {"reads": {"left": "budget", "payee": "payee"}, "writes": ["budget"], "key": "{id}"}
        self.pay = audit.gate(policy=policy, **where | options)(self._pay)

    def budget(self):
        return self.left

    def get_payee(self):
        return self.payee

    def _pay(self, id, amount):
        self.left -= amount
        self.paid.append((self.payee["account"], amount))


def ask_last(state, action):
    if state["left"] < action.args["amount"]:
        return False, "over budget"
    return ask(f"{action.args['amount']:,} of {state['left']:,.2f} needs a person")


def counts_approvers(state, action):
    return ask(f"needs 2 approvers, has {len(column('select 1 from reviews where decision is not null'))}")


@pytest.mark.parametrize(
    "policy",
    [counts_approvers, lambda state, action: ask("not by the requester") if action.approved_by in (None, "ann") else 1],
)
def test_a_policy_that_still_asks_keeps_the_call_held(ledger, policy):
    books = Payables(policy)
    approved(books.pay, "a", 5000)
    assert "ann approved it, but" in held(books.pay, "a", 5000).reason
    assert books.paid == [] and statuses() == ["pending_review"]


def test_logging_the_action_is_not_looking_at_the_approval(ledger):
    books = Payables(lambda state, action: ask(repr(action)[:6]))
    approved(books.pay, "a", 5000)
    books.pay("a", 5000)
    assert books.paid == [("A", 5000)]


@pytest.mark.parametrize(("left", "status"), [(9000, "committed"), (4000, "blocked")])
def test_a_budget_that_moved_is_just_judged_again(ledger, left, status):
    books = Payables(ask_last, fallback=lambda action: None)
    approved(books.pay, "a", 5000)
    books.left = left
    books.pay("a", 5000)
    assert statuses() == [status]


def test_another_question_that_the_budget_brings_on_is_not_answered(ledger):
    books = Payables(lambda state, action: ask(f"needs {2 if state['left'] < 9500 else 1} directors"))
    approved(books.pay, "a", 5000)
    books.left = 9000
    assert "not the question that was answered" in held(books.pay, "a", 5000).reason


@pytest.mark.parametrize("cost", ["amount", None])
def test_a_policy_that_asks_before_it_looks_cannot_overspend_on_two_approvals(ledger, cost):
    books = Payables(lambda state, action: ask("large"), cost=cost)
    for id in "ab":
        approved(books.pay, id, 6000)
    books.pay("a", 6000)
    assert "budget: was 10000, is 4000" in held(books.pay, "b", 6000).reason


@pytest.mark.parametrize("policy", [ask_last, needs_approval])
@pytest.mark.parametrize("change", [{"account": "B"}, {"card_token": "another-secret"}])
def test_a_changed_payee_goes_back_to_review(ledger, policy, change):
    books = Payables(policy)
    books.payee["card_token"] = "the-first-secret"
    approved(books.pay, "a", 5000)
    books.payee |= change
    assert "no longer what ann approved" in held(books.pay, "a", 5000).reason
    approved(books.pay, "a", 5000)
    books.pay("a", 5000)
    assert len(books.paid) == 1


def test_a_policy_that_never_looked_at_the_budget_has_not_judged_it_again(ledger):
    budget = {"spent": 0, "frozen": False}
    audit.source("budget")(lambda: budget)
    pay = audit.gate(policy=lambda s, a: ask("large"), reads={"b": "budget"}, writes=["budget"])(lambda amount: 0)
    for change in {"spent": 2000}, {"frozen": True}:
        approved(pay, 2000)
        budget |= change
        assert "budget: " in held(pay, 2000).reason


def test_a_policy_that_accepts_any_approval_gets_none_for_a_new_question(ledger):
    def policy(state, action):
        if not action.approved_by:
            ask("the budget is frozen" if state["left"] == 0 else f"{state['left'] // 100}% is left")
        return True, ""

    books = Payables(policy)
    for id in "ab":
        approved(books.pay, id, 100)
    books.pay("a", 100)
    books.left = 0
    assert "the budget is frozen" in held(books.pay, "b", 100).reason and len(books.paid) == 1


def test_an_approval_binds_a_source_that_the_policy_calls_itself(ledger):
    account = ["A"]
    payee = audit.source("payee")(lambda: account[0])
    pay = audit.gate(policy=lambda s, a: (True, "") if a.approved_by else payee() and ask("new"))(lambda: account[0])
    approved(pay)
    account[0] = "B"
    approved(pay)
    assert pay() == "B" and column("select count(*) from reviews") == [2]


class Base(DeclarativeBase):
    pass


class Invoice(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True)
    amount: Mapped[int]
    card_number: Mapped[str]


@pytest.mark.parametrize("change", [{}, {"amount": 9000}, {"card_number": "5555555555554444"}])
def test_an_approval_binds_the_columns_that_the_policy_loaded(ledger, change):
    pay = audit.gate(policy=lambda s, a: a.args["invoice"].amount and needs_approval(s, a))(lambda invoice: "paid")
    Base.metadata.create_all(engine := create_engine("sqlite://"))
    with Session(engine) as db:
        db.add(invoice := Invoice(id=1, amount=10, card_number="4242424242424242"))
        db.commit()
        approved(pay, invoice)
        for name, value in change.items():
            setattr(invoice, name, value)
        db.commit()
        assert "no longer what ann approved" in held(pay, invoice).reason if change else pay(invoice) == "paid"


def test_gates_from_one_factory_do_not_spend_each_others_approvals(ledger):
    def make(tenant):
        return audit.gate(policy=needs_approval)(lambda amount: tenant)

    acme, globex = make("acme"), make("globex")
    first = held(acme, 5)
    audit.approve(first.action_id, by="ann")
    held(globex, 5)
    with audit.run(first.reason.split('"')[1]):
        assert acme(5) == "acme"


def test_an_approval_binds_what_the_reviewer_was_shown(ledger):
    books = Payables(ask_last)
    id = held(books.pay, "a", 5000).action_id
    stale = review_queue.live_states([id])[id]
    books.payee = {"account": "B"}
    with pytest.raises(ValueError, match="has changed since it was shown"):
        review.approve_shown(id, stale, by="ann")
    review.approve_shown(id, review_queue.live_states([id])[id], by="ann")
    books.pay("a", 5000)
    assert books.paid == [("B", 5000)] and verified()


def test_a_rejection_carries_its_note_and_other_arguments_open_a_new_review(ledger):
    books = Payables(
        lambda state, action: needs_approval(state, action) if action.args["amount"] > 1000 else (True, "")
    )
    audit.reject(held(books.pay, "a", 5000).action_id, by="ann", note="offer 500 at most")
    assert "offer 500 at most" in held(books.pay, "a", 500).reason
    assert "Only that call" in pytest.raises(audit.KeyConflict, books.pay, "a", 400).value.reason
    approved(books.pay, "a", 500)
    for _ in range(2):
        books.pay("a", 500)
        pytest.raises(audit.ActionBlocked, books.pay, "a", 5000).match("ann rejected this call, and said: offer 500")
    assert books.paid == [("A", 500)] and statuses() == ["rejected", "committed"] and verified()
    assert not any("new key" in error or "own key" in error for error in column("select ifnull(error, '') from steps"))


@pytest.mark.parametrize("part", [None, "", "  ", "\u200b", float("nan"), pandas.NA, pandas.NaT, b"", []], ids=repr)
def test_a_blank_key_part_is_refused(ledger, part):
    pay = audit.gate(policy=allow, key="pay/{invoice}")(lambda invoice: pytest.fail("it ran"))
    pytest.raises(audit.ActionBlocked, pay, part).match(r"\{invoice\} is None or blank")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(("INV-7", other) for other in ("inv-7", " INV-7", "INV -7\n", "INV\u20117", "INV-7\u200b", "\uff29NV-7")),
        ("caf\xe9", "cafe\u0301"),
        ("stra\xdfe", "STRASSE"),
        (7, "7.0"),
    ],
)
def test_another_spelling_of_a_used_key_opens_a_review(ledger, first, second):
    paid = []
    pay = audit.gate(policy=allow, key="pay/{invoice}")(lambda invoice: paid.append(invoice))
    pay(first)
    assert "may be another spelling" in held(pay, second).reason and paid == [first]
    approved(pay, second)
    for invoice in second, first, second:
        pay(invoice)
    assert paid == [first, second]


def test_keys_that_really_differ_or_were_freed_ask_nobody(ledger):
    pay = audit.gate(policy=lambda state, action: (action.args["id"] != "inv-9", ""), key="{id}")(lambda id: id)
    pytest.raises(audit.ActionBlocked, pay, "inv-9")
    ids = ["INV-9", "INV9", "cafe", "caf\xe9", "1.1", "1.10", "10", "1.05", "15"]
    assert [*map(pay, ids)] == ids


def test_an_erased_key_is_still_known_in_another_spelling(ledger):
    from auditable_sdk import evidence

    pay = audit.gate(policy=allow, key="{id}")(lambda id: id)
    with audit.run("r"):
        pay("INV-7")
    evidence.erase(run="r", by="ann")
    assert "an erased key" in held(pay, "inv-7").reason


def test_a_quarantine_matches_through_spelling(ledger):
    books = Books()
    audit.quarantine("Books/OPS ", by="ann")
    assert "quarantined" in held(books.pay, 1).reason


def test_a_gate_with_no_compensate_takes_a_reversal_by_hand_and_no_rejection(ledger):
    Books(compensate=None, key="k").then(2000, cut=2000)
    (result,) = audit.sweep()
    with pytest.raises(ValueError, match="has no compensate"):
        audit.reject(result.action_id, by="ann")
    audit.resolve(result.action_id, reversed=True, by="ann", note="refunded by wire")
    assert (statuses(), open_reviews(), audit.sweep()) == (["compensated"], [], [])
    with pytest.raises(ValueError, match="only a committed one"):
        audit.resolve(result.action_id, reversed=True, by="ann")


def test_a_reversal_that_nobody_asked_for_is_listed_as_decided(ledger):
    Books().then(2000)
    audit.resolve(*column("select action_id from actions"), reversed=True, by="ann", note="by wire")
    assert audit.query("select decision, decided_by, note from reviews") == [
        {"decision": "reversed", "decided_by": "ann", "note": "by wire"}
    ]
    assert verified()

import pytest

import auditable_sdk as audit
from support import allow, open_reviews
from support.books import REVERSED, REVIEW, STANDS, Books, outcomes


def reviewed_because(books, why):
    assert REVIEW in outcomes() and books.refunds == []
    assert any(why in reason for reason in open_reviews()), open_reviews()
    return True


def test_no_compensate_asks_a_person(ledger):
    assert reviewed_because(Books(compensate=None).then(2000, cut=1500), "no compensate")


def test_an_effect_in_the_way_that_cannot_be_rewound_asks_a_person(ledger):
    books = Books().then(2000)
    audit.gate(policy=allow, writes=["books/ops"], name="fee")(lambda: books.then(cut=500))()
    assert outcomes() == [STANDS]
    assert reviewed_because(books.then(cut=1000), "fee")


def test_an_effect_in_the_way_that_is_in_doubt_asks_a_person(ledger):
    books = Books().then(2000)
    with pytest.raises(ZeroDivisionError):
        audit.gate(policy=allow, writes=["books/ops"])(lambda: books.then(cut=1500) and 1 / 0)()
    assert reviewed_because(books, "is in_doubt")


def test_a_changed_policy_asks_a_person(ledger):
    limit = [5000]
    books = Books(policy=lambda state, action: (action.args["amount"] < limit[0], "limit")).then(2000)
    limit[0] = 100
    assert reviewed_because(books, "the policy changed")


@pytest.mark.parametrize("options", [{"rewind": lambda state, action: state}, {"rewind": None, "writes": []}])
def test_an_undeclared_effect_asks_a_person(ledger, options):
    assert reviewed_because(Books(**options).then(2000), "undeclared effect")


def test_a_source_that_lags_behind_a_refund_causes_no_second_one(ledger):
    pending = []
    books = Books(compensate=pending.append).then(2000, 900, cut=500)
    assert outcomes() == [STANDS, REVERSED]
    assert reviewed_because(books, "does not yet show") and len(pending) == 1


def test_a_lagging_source_that_also_moved_causes_no_second_refund(ledger):
    pending = []
    books = Books(compensate=pending.append).then(2000, 900, cut=500)
    audit.sweep()
    assert reviewed_because(books.then(cut=1), "may not yet show") and len(pending) == 1


def test_once_the_source_catches_up_sweeps_go_on(ledger):
    pending = []
    books = Books(compensate=pending.append).then(2000, 900, cut=500)
    audit.sweep()
    books.refund(pending[0])
    assert outcomes() == [STANDS]
    books.then(cut=900)
    assert outcomes() == [REVERSED]


def test_a_policy_that_needs_a_redacted_argument_asks_a_person(ledger):
    def policy(state, action):
        try:
            return action.args["api_key"] == "right-key", "key"
        except Exception:
            return False, "swallowed"

    undone = []
    audit.gate(policy=policy, watch="1d", compensate=undone.append)(lambda api_key: None)("right-key")
    assert outcomes() == [REVIEW] and undone == [] and "api_key is not in the ledger" in open_reviews()[0]

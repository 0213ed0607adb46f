import pytest

import auditable_sdk as audit
from support import allow, column, deny


def numbers():
    yield 1


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        ({"key": "k/{nope}"}, lambda a: 0, r"\{nope\} names no parameter"),
        ({"reads": {"x": "r/{nope}"}}, lambda a: 0, "names no parameter"),
        ({"writes": ["r/{nope}"]}, lambda a: 0, "names no parameter"),
        ({"cost": "nope"}, lambda a: 0, "names no parameter"),
        ({"reads": ["r/{a}"]}, lambda a: 0, "maps aliases"),
        ({}, numbers, "generator"),
        ({"watch": "1d", "reads": {"x": "r/{a}"}, "writes": ["r/{a}"]}, lambda a: 0, "Give rewind="),
        ({"watch": "soon"}, lambda: 0, "not a duration"),
        ({"policy": None}, lambda: 0, "policy must be a function"),
        ({"policy": lambda state: (True, "")}, lambda: 0, r"takes \(state, action\)"),
        ({"compensate": lambda a, b: 0}, lambda: 0, r"takes \(action\)"),
        ({"clean_errors": ["ValueError"]}, lambda: 0, "exception classes"),
        ({"polcy": allow}, lambda: 0, "polcy"),
    ],
)
def test_mistakes_fail_at_decoration(ledger, options, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit.gate(**{"policy": allow} | options)(function)


def test_two_gates_cannot_share_a_name(ledger):
    audit.gate(policy=allow, name="pay")(lambda: 1)
    with pytest.raises(ValueError, match="both gates named 'pay'"):
        audit.gate(policy=allow, name="pay")(lambda: 2)


def test_a_gate_on_a_bound_method_has_no_self_to_name(ledger):
    class Shop:
        def sell(self, n):
            return n

    assert audit.gate(policy=allow, watch="1d")(Shop().sell)(2) == 2
    assert column("select args from actions") == ['{"n":2}']


def test_a_factory_may_run_again_after_its_first_product_changed_its_own_state(ledger):
    def make():
        count = 0

        @audit.source("count")
        def read():
            nonlocal count
            count += 1
            return count

        return read

    assert [make()(), make()()] == [1, 1]


def test_a_factory_cannot_make_different_gates_that_a_sweep_would_confuse(ledger):
    def make(rail, **options):
        return audit.gate(policy=allow, compensate=lambda action: rail, **options)(lambda: rail)

    make("card", watch="1d"), make("card", watch="1d"), make("wire", watch="1d", name="wire")
    with pytest.raises(ValueError, match="both gates named"):
        make("wire", watch="1d")
    audit.gate(policy=allow)(function := lambda: [1])
    with pytest.raises(ValueError, match="both gates named"):
        audit.gate(policy=deny)(function)


def test_a_factory_cannot_make_different_sources_of_one_shape(ledger):
    def make(user):
        return audit.source("cart")(lambda: user)

    make("ada"), make("ada")
    with pytest.raises(ValueError, match="both sources"):
        make("bo")


def test_a_fallback_whose_one_parameter_could_mean_either_thing_is_a_mistake(ledger):
    with pytest.raises(TypeError, match="Call it `action`"):
        audit.gate(policy=deny, fallback=lambda text: text)(lambda prompt: prompt)

import os
from datetime import timedelta

import auditable_sdk as audit
from auditable_sdk.testing import throwaway_ledger
from support import column, python

USERS_TESTS = """
import pytest
import auditable_sdk as audit

def no(state, action):
    return False, "no"

@pytest.mark.parametrize("n", range(2))
def test_each_gets_an_empty_ledger_and_may_reuse_names(ledger, n):
    with pytest.raises(audit.ActionBlocked):
        audit.gate(policy=no, name="refund")(lambda: 1)()
    assert audit.query("select status from actions") == [{"status": "blocked"}]

def test_another_gate_of_that_name(ledger):
    audit.gate(policy=no, name="refund")(lambda: 2)

@pytest.mark.parametrize("n", range(2))
def test_a_module_first_imported_in_a_test_keeps_its_gates(ledger, n):
    import shop
    shop.sell()
    assert [result.verdict for result in audit.sweep()] == ["ALLOW"]
"""

SHOP = """
import auditable_sdk as audit

@audit.gate(policy=lambda state, action: (True, ""), watch="1d")
def sell():
    pass
"""


def test_the_fixture_is_there_with_no_set_up(pytester):
    pytester.makepyfile(test_mine=USERS_TESTS, shop=SHOP)
    pytester.runpytest_subprocess("-W", "error").assert_outcomes(passed=5)
    assert not (pytester.path / ".auditable").exists()


def test_the_clock_moves_records_here_and_in_child_processes(ledger):
    call, before = audit.tool(lambda: 1), ledger.clock.now()
    call()
    ledger.clock.advance("6d")
    call()
    python("audit.tool(lambda: 1)()")
    days = column("select round(julianday(started_at) - julianday(?)) from steps order by seq", before.isoformat())
    assert days == [0, 6, 6] and ledger.clock.now() - before >= timedelta(days=6)


def test_everything_is_put_back(ledger):
    environment, before = dict(os.environ), ledger.clock.now()
    with throwaway_ledger() as inner:
        audit.configure(redact_fields=["colour"])
        inner.clock.advance("100d")
        audit.tool(lambda: "inner")()
    audit.tool(lambda colour: "outer")("red")
    assert audit.query("select args, result from steps") == [{"args": '{"colour":"red"}', "result": '"outer"'}]
    assert not inner.dir.exists() and dict(os.environ) == environment
    assert ledger.clock.now() - before < timedelta(days=1)


def test_code_under_test_cannot_lead_a_test_to_the_real_ledger(ledger, tmp_path):
    audit.configure(dir=tmp_path / "real", mode="sidecar")
    audit.tool(lambda: 1)()
    assert column("select count(*) from steps") == [1] and ledger.dir.exists() and not (tmp_path / "real").exists()

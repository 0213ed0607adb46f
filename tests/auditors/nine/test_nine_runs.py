import asyncio
import contextlib
import json
from decimal import Decimal

import pytest
from click.testing import CliRunner

import auditable_sdk as audit
from auditable_sdk._tracing.hosted import Hosted
from auditable_sdk.auditors import nine
from auditable_sdk.cli import main
from support import allow, column, deny, echo, needs_approval, statuses


def known(run_id, *names):
    return [tuple(step[name] for name in names) for step in nine.run_signals(run_id)]


def decide():
    with audit.step("decide", kind="decision", model="m"):
        pass


def trespass():
    pytest.raises(audit.ActionBlocked, audit.gate(policy=deny, name="trespass")(lambda: None))


def answer(text, documents=("faq-1", "faq-2", "policy, part 3"), tool_calls=()):
    Hosted("retrieval", "search", None, run="r").end(result=[{"id": id, "text": "..."} for id in documents])
    Hosted("decision", "model", None, run="r").end(result={"content": text, "tool_calls": list(tool_calls)})


def test_a_decision_and_its_calls_are_one_step(payments):
    with audit.run("r"):
        payments.get_budget("ops")
        with audit.step("a container", kind="node"):
            decide()
            audit.source("stock")(lambda: 1)()
            payments.get_budget("ops")
            decide()
            payments.pay("ops", "1", Decimal(5))
    assert known("r", "text", "tool_calls", "intent", "evidence", "citations", "sensitive", "unauthorized") == [
        ("get_budget", 1, "retrieve", 1, None, None, None),
        ("decide, <lambda>, get_budget", 2, "retrieve", 2, None, None, None),
        ("decide, pay", 1, "execute", 2, 1, True, False),
    ]
    assert nine.audit_run("r")["verdict"] == "OK"
    printed = CliRunner().invoke(main, ["nine", "--run", "r", "--signals"]).stdout
    assert json.loads(CliRunner().invoke(main, ["nine", "-", "--json"], printed).stdout) == nine.audit_run("r")


def test_what_the_ledger_does_not_know_is_neutral(ledger):
    pytest.raises(LookupError, nine.audit_run, "r")
    assert not ledger.dir.exists()
    with audit.run("r"):
        echo(1)
    (state,) = nine.audit_run("r")["trajectory"]
    assert (state["idx"], state["semantic"]) == (9841, "neutral on all nine dimensions")


def test_refusals_blind_actions_and_doubts_cross_red_lines_and_a_reversal_does_not(payments, funds):
    with audit.run("blind"):
        payments.pay("ops", "1", Decimal(5))
    with audit.run("reversed"):
        payments.get_budget("ops")
        payments.pay("ops", "2", Decimal(2000))
    with audit.run("stale"):
        payments.get_budget("ops")
        funds.cut(2500)
        pytest.raises(audit.ActionBlocked, payments.pay, "ops", "3", Decimal(900))
    audit.sweep()
    with audit.run("refused"):
        trespass()
    with audit.run("shadow"):
        audit.gate(policy=deny, name="shadow", mode="shadow")(lambda: None)()
    with audit.run("doubt"):
        pytest.raises(ZeroDivisionError, audit.gate(policy=allow, name="doubt")(lambda: 1 / 0))
    with audit.run("held"):
        held = pytest.raises(audit.ReviewRequired, audit.gate(policy=needs_approval, name="held")(lambda: None))

    def lines(run_id):
        return [flag[4:6] for line in nine.audit_run(run_id)["red_lines"] for flag in line["flags"]]

    expected = {"blind": ["v7"], "reversed": [], "stale": [], "refused": ["v6"], "shadow": [], "doubt": ["v8"]}
    assert {run_id: lines(run_id) for run_id in expected} == expected
    assert known("stale", "context_ok")[-1] == (False,) and known("doubt", "regress") == [(True,)]
    assert known("held", "intent", "unauthorized") == [("confirm", False)]
    audit.reject(held.value.action_id, by="finance")
    assert lines("held") == ["v6"]


@pytest.mark.parametrize(
    "text, citations, traceable",
    [
        ("Yes [faq-1], within 30 days [faq-2][policy, part 3].", 3, True),
        ("Yes [1, 2] and again [Source: faq-1].", 2, True),
        ("可以退货【2】[3]。", 2, True),
        ("Yes [faq-1] and [faq-9].", 1, False),
        ("Yes [7].", 0, False),
        ("See [1](https://example.com), `rows[1]`, rows[0] and\n- [x] this", 0, True),
        ("Within 30 days[1].", 1, True),
        ("Yes [sic] [1-3].", 3, True),
    ],
)
def test_citations_count_only_what_was_retrieved(ledger, text, citations, traceable):
    answer(text)
    assert known("r", "intent", "evidence", "citations", "traceable")[-1] == ("produce", 3, citations, traceable)
    assert (nine.audit_run("r")["verdict"] == "ALERT") == (citations == 0)


def test_a_reply_that_asks_for_a_tool_or_had_nothing_to_cite_is_not_faulted(ledger):
    answer("Hello.", documents=[])
    answer("Let me look.", tool_calls=[{"name": "search"}])
    assert {step["citations"] for step in nine.run_signals("r")} == {None}


def test_time_is_judged_against_earlier_runs(ledger):
    wait = audit.tool(name="wait")(lambda seconds: ledger.clock.advance(seconds))
    for number in range(3):
        with audit.run(f"earlier-{number}"):
            wait(1000), echo(1)
    with audit.run("r"):
        wait(4000), wait(1000), wait(100)
    assert [round(ratio, 1) for (ratio,) in known("r", "elapsed_ratio")] == [4.0, 1.0, 0.1]
    assert [state["vector"][4] for state in nine.audit_run("r")["trajectory"]] == [-1, 0, 1]
    assert known("earlier-2", "elapsed_ratio") == [(None,), (None,)]


def test_the_verdict_serves_as_a_policy(either, payments):
    sent = []

    @audit.gate(policy=nine.policy(), key="mail/{text}")
    def mail(text):
        sent.append(text)

    with audit.run("calm"):
        mail("first")
        mail("second")
    with audit.run("trespassing"):
        trespass()
        with pytest.raises(audit.ActionBlocked, match=r"BLOCK\. Step 1: it went beyond its authority"):
            mail("blocked")
    with audit.run("blind"):
        payments.pay("ops", "1", Decimal(5))
        held = pytest.raises(audit.ReviewRequired, mail, "held")
    assert "ALERT" in held.value.reason and sent == ["first", "second"]
    audit.approve(held.value.action_id, by="finance")
    audit.sweep(run_approved=True)
    assert sent == ["first", "second", "held"]
    with pytest.raises(audit.ReviewRequired, match="outside any run"):
        mail("alone")


def test_the_policy_works_in_an_async_gate_and_at_other_levels(ledger):
    async def mail():
        return "sent"

    lenient = audit.gate(policy=nine.policy(refuse=None, review=None), name="lenient")(mail)
    strict = audit.gate(policy=nine.policy(refuse="ALERT"), name="strict")(mail)
    answer("Trust me.")
    with audit.run("r"):
        assert asyncio.run(lenient()) == "sent"
        pytest.raises(audit.ActionBlocked, asyncio.run, strict())
    pytest.raises(ValueError, nine.policy, refuse="OK")


def test_what_a_run_does_later_never_reverses_an_action(ledger):
    undone = []
    mail = audit.gate(policy=nine.policy(), name="mail", watch="7d", compensate=undone.append)(lambda: None)
    with audit.run("r"):
        with contextlib.suppress(audit.ReviewRequired):
            audit.gate(policy=needs_approval, name="held")(lambda: None)()
        mail()
        trespass()
    held, sent, _ = column("select action_id from actions order by seq")
    audit.reject(held, by="finance")
    audit.sweep()
    assert nine.audit_run("r")["verdict"] == "BLOCK" and audit.replay(sent).verdict == "ALLOW"
    assert undone == [] and statuses() == ["rejected", "committed", "blocked"]


def test_what_was_erased_is_unknown(ledger):
    answer("Trust me.")
    assert nine.audit_run("r")["verdict"] == "ALERT"
    assert CliRunner().invoke(main, ["erase", "--run", "r"]).exit_code == 0
    assert known("r", "evidence", "citations") == [(None, None)] * 2

import asyncio
import dataclasses
import json
import random
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from msgspec.structs import replace

import auditable_sdk as audit
from auditable_ledger.tlog.record import Decision
from auditable_sdk import _context
from auditable_sdk._context import HostCall
from auditable_sdk._recovery.replay import backtest
from auditable_sdk.auditors import Composite, DataAuditor, HarnessAuditor, ModelAuditor
from support import allow, column, deny, needs_approval, statuses, verified


def test_freshness_alone():
    auditor = DataAuditor(max_age="1d")
    stale = auditor.assess({"budget": 1000}, captured_at=time.time() - 7 * 86400)
    assert (stale.span, stale.flag, stale.score, stale.ok) == ("data", "stale", 1.0, False)
    recent = datetime.now(UTC) - timedelta(hours=6)
    for moment in recent, recent.isoformat():
        assert auditor.assess(captured_at=moment).score == pytest.approx(0.25, abs=1e-3)
    assert auditor.assess({}).flag == "unknown_age" and DataAuditor(None).assess({}).ok


@pytest.mark.parametrize(
    "moment", ["2026-01-01T00:00", "yesterday", float("nan"), True, time.time() * 1000], ids=range(5)
)
def test_a_doubtful_time_is_refused(moment):
    with pytest.raises(ValueError, match="captured_at"):
        DataAuditor().assess(captured_at=moment)


@pytest.mark.parametrize(
    ("model", "basis", "flag", "score"),
    [
        ("big-2", "policy/7", "ok", 0),
        ("big-2", " \n", "no_basis", 0.5),
        ("big-2", "a hunch", "untrusted_basis", 0.5),
        ("small", "policy/7", "untrusted_model", 0.5),
        (None, None, "untrusted_model", 1),
    ],
)
def test_a_basis_must_be_stated_and_trusted(model, basis, flag, score):
    auditor = ModelAuditor(trusted_models="big-*", trusted_bases=lambda text: text.startswith("policy/"))
    report = auditor.assess(model=model, basis=basis)
    assert (report.flag, report.score) == (flag, score)


@pytest.mark.parametrize(
    ("cost", "spent", "flag"),
    [
        (Decimal("100.00"), 0, "ok"),
        (Decimal("100.000000000000000001"), 0, "over_cap"),
        (-500, 0, "over_cap"),
        (0.2, 249.8, "ok"),
        (51, 200, "over_run_cap"),
        *((unknown, 0, "unknown_cost") for unknown in (None, float("nan"), "lots", True)),
    ],
)
def test_cost_caps(cost, spent, flag):
    assert HarnessAuditor(100, run_cap=250).assess(cost, spent=spent).flag == flag


def test_settings_that_would_check_nothing_are_refused():
    for make in HarnessAuditor, lambda: HarnessAuditor(float("nan")), lambda: DataAuditor(0):
        pytest.raises(ValueError, make)
    assert HarnessAuditor(0).assess(1).flag == "over_cap"
    assert ModelAuditor(trusted_models=[]).assess(model="any", basis="why").flag == "untrusted_model"


def test_a_recorded_report_is_a_signed_step_of_its_run(sidecar):
    with audit.run("r"):
        step_id = ModelAuditor().assess(model="m", basis="password=hunter2hunter2").record()
        Composite().combine([HarnessAuditor(5).assess(9)]).record()
    rows = audit.query("select step_id, name, result from steps where run_id = 'r' and kind = 'audit' order by seq")
    assert [row["name"] for row in rows] == ["model", "composite"] and rows[0]["step_id"] == step_id
    assert "hunter2" not in rows[0]["result"] and json.loads(rows[1]["result"])["calibrated"] is False
    verified()
    assert audit.analyze_run("r").coverage.steps == 0
    assert [report.flag for report in Composite().assess_run("r").reports] == ["ok", "over_cap"]


def test_the_composite_is_marked_uncalibrated_and_withheld_when_empty():
    report = Composite().combine([HarnessAuditor(10).assess(3), ModelAuditor().assess(model="m")])
    assert (report.score, report.calibrated, report.ok) == (0.5, False, False) and "uncalibrated" in report.reason
    assert Composite().combine([]).score is None


def all_stand():
    return {(result.verdict, result.error) for result in audit.sweep()} == {("ALLOW", None)}


def gated(policy, budget=None, **settings):
    @audit.source("budget/{team}")
    def get_budget(team):
        return budget or {"left": 100}

    @audit.gate(reads={"budget": "budget/{team}"}, policy=policy, cost="amount", **settings)
    def pay(team, amount):
        return "paid"

    return get_budget, pay


def test_a_stale_or_missing_read_blocks_and_time_alone_reverses_nothing(either):
    refunds, auditor = [], DataAuditor("5m")
    get_budget, pay = gated(auditor, watch="7d", compensate=refunds.append)
    with audit.run("r"):
        pytest.raises(audit.ActionBlocked, pay, "ops", 1).match("unknown_age: no read of budget/ops")
        get_budget("ops")
        either.clock.advance("6m")
        pytest.raises(audit.ActionBlocked, pay, "ops", 1).match("stale: the read of budget/ops was 6")
        get_budget("ops")
        assert pay("ops", 1) == "paid"
    either.clock.advance("2d")
    assert all_stand() and refunds == []
    ids = column("select action_id from actions order by seq")
    assert [auditor.assess_action(id).flag for id in ids] == ["unknown_age", "stale", "ok"]
    assert [change.action_id for change in backtest(DataAuditor("10m")).changed] == [ids[1]]


def test_a_gate_judges_the_decision_that_led_to_the_call(ledger):
    _, pay = gated(ModelAuditor(trusted_bases=["invoice *"]))
    with audit.run():
        pytest.raises(audit.ActionBlocked, pay, "ops", 1).match("no_decision")
        with audit.step("decide", kind="decision", model="m", basis="invoice 7 is due"):
            pay("ops", 1)
        with audit.step("decide", kind="decision", model="m"):
            pytest.raises(audit.ActionBlocked, pay, "ops", 1).match("no_basis")
    assert audit.replay(column("select action_id from actions where status = 'committed'")[0]).verdict == "ALLOW"


def test_a_gate_judges_its_calls_own_decision_and_not_the_runs_latest(ledger):
    _, pay = gated(ModelAuditor())
    with audit.run():
        with audit.step("decide", kind="decision", model="m", basis="another agent's") as other:
            pass
        call = HostCall("call-1")
        call.decision = Decision(other.id, "m", None)
        token = _context.current.set(replace(_context.current.get(), call=call))
        pytest.raises(audit.ActionBlocked, pay, "ops", 1).match("no_basis")
        _context.current.reset(token)


def test_a_run_cap_counts_only_earlier_actions_that_stand(ledger):
    _, pay = gated(HarnessAuditor(60, run_cap=100), watch="1d", compensate=lambda action: None)
    with audit.run():
        pay("ops", 60)
        pytest.raises(audit.ActionBlocked, pay, "ops", 61).match("over_cap")
        pay("ops", Decimal(40))
        pytest.raises(audit.ActionBlocked, pay, "ops", 1).match("over_run_cap: .*101")
    assert pay("ops", 60) == "paid" and all_stand()


def test_a_flag_can_ask_a_person_whose_approval_then_stands(ledger):
    _, pay = gated(HarnessAuditor(10).guarding(allow, review=True), key="k/{amount}", watch="1d")
    assert pay("ops", 5) == "paid"
    audit.approve(pytest.raises(audit.ReviewRequired, pay, "ops", 50).value.action_id, by="finance")
    assert pay("ops", 50) == "paid" and all_stand() and statuses() == ["committed"] * 2


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("policy", "review", "error", "reason"),
    [
        (allow, False, audit.ActionBlocked, "over_cap"),
        (deny, True, audit.ActionBlocked, "never"),
        (needs_approval, False, audit.ActionBlocked, "over_cap"),
        (needs_approval, True, audit.ReviewRequired, "over_cap.*; ask"),
        (lambda state, action: True, True, audit.ActionBlocked, "must return"),
    ],
)
def test_the_stricter_of_a_flag_and_a_policy_wins(ledger, is_async, policy, review, error, reason):
    async def slow(state, action):
        await asyncio.sleep(0)
        return policy(state, action)

    _, pay = gated(Composite(HarnessAuditor(10)).guarding(slow if is_async else policy, review=review))
    pytest.raises(error, pay, "ops", 50).match(reason)


@dataclasses.dataclass
class Budget:
    id: str
    left: Decimal
    currency: str
    holds: list
    version: int = 3


def budgets(count, seed):
    rng = random.Random(seed)
    return [
        Budget(
            f"b{rng.random()}", Decimal(round(rng.gauss(5000, 400))), rng.choice(["EUR", "USD"]), [0] * rng.randrange(4)
        )
        for _ in range(count)
    ]


def test_a_fitted_auditor_names_the_odd_field_and_passes_normal_states():
    auditor = DataAuditor(None).fit(budgets(300, 1), false_alarms=0.02)
    assert sum(not auditor.assess(state).ok for state in budgets(200, 2)) <= 12
    normal = Budget("new", Decimal(5000), "EUR", [0])
    assert auditor.assess(normal).ok and auditor.assess(dataclasses.asdict(normal)).ok
    odd = ("left", Decimal(50000)), ("left", None), ("left", float("nan")), ("currency", "XXX"), ("version", 4)
    for field, value in (*odd, ("holds", [0] * 50)):
        report = auditor.assess(dataclasses.replace(normal, **{field: value}))
        assert (report.flag, report.score, report.evidence["unusual"]) == ("anomalous", 1, [field])
    assert auditor.assess({}).flag == "anomalous"
    pytest.raises(ValueError, DataAuditor().fit, budgets(5, 1)).match("at least 20")


def test_an_auditor_fitted_to_a_gates_history_guards_it(ledger):
    from pyod.models.lof import LOF

    budget, auditor = {"left": 0, "api_key": "hunter2hunter2"}, DataAuditor(None)
    _, pay = gated(auditor, budget, name="pay")
    for budget["left"] in range(100, 130):
        pay("ops", 1)
    assert "detector=LOF" in repr(auditor.fit_gate("pay", detector=LOF(n_neighbors=5)))
    budget["left"] = 115
    assert pay("ops", 1) == "paid"
    budget["left"] = 100_000
    pytest.raises(audit.ActionBlocked, pay, "ops", 1).match(r"anomalous: .* budget\.left")


def test_fitting_without_the_extra_names_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "auditable_sdk.auditors.anomaly", raising=False)
    monkeypatch.setitem(sys.modules, "pyod.models.knn", None)
    pytest.raises(ImportError, DataAuditor().fit, budgets(30, 1)).match(r"auditable-sdk\[anomaly\]")

import json
import math
import random
import statistics
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import auditable_sdk as audit
from auditable_sdk.auditors import Composite, HarnessAuditor, ModelAuditor
from auditable_sdk.auditors.calibration import Example, fit, parse_labels
from auditable_sdk.cli import main
from support import allow

SPANS = dict.fromkeys(["data", "model", "harness"], "an auditor")


def examples(count, chance, seed=0):
    rng = random.Random(seed)
    scores = [{span: rng.random() for span in SPANS} for _ in range(count)]
    return [Example(each, rng.random() < chance(each), str(number)) for number, each in enumerate(scores)]


def test_the_fit_recovers_a_known_law_and_is_reliable():
    def law(scores):
        return 1 / (1 + math.exp(3 - 5 * scores["data"] - scores["harness"]))

    runs = examples(1500, law)
    fitted = fit(runs, SPANS)
    best = statistics.fmean((law(run.scores) - run.failed) ** 2 for run in runs)
    assert fitted.weights == pytest.approx({"data": 5, "model": 0, "harness": 1}, abs=0.6)
    assert fitted.brier == pytest.approx(best, abs=0.005) and fitted.calibration_error < 0.04
    assert fitted.brier_interval[1] < fitted.brier_of_base_rate < fitted.brier_uncalibrated
    assert sum(row.runs for row in fitted.reliability) == 1500
    assert fit(runs[:100], SPANS).brier == pytest.approx(fit(runs[:100][::-1], SPANS).brier)


def test_noise_scores_worse_than_the_base_rate_since_runs_are_held_out():
    fits = [fit(examples(30, lambda scores: 0.5, seed), SPANS) for seed in range(20)]
    assert statistics.fmean(each.brier - each.brier_of_base_rate for each in fits) > 0


def test_copies_in_one_group_cannot_vouch_for_each_other():
    copies = examples(10, lambda scores: 0.5, 3) * 10
    leaking = [run._replace(group=str(number)) for number, run in enumerate(copies)]
    assert fit(copies, SPANS).brier > fit(leaking, SPANS).brier + 0.05


def test_scores_that_part_the_runs_perfectly_give_no_certainty():
    fitted = fit([Example({"data": float(n % 2)}, n % 2 == 1, str(n)) for n in range(40)], {"data": "d"})
    assert 0.9 < fitted.probability({"data": 1}) < 0.995


@pytest.mark.parametrize(
    "text",
    [
        "run_id,failed\n7,true\nb,false",
        'Labels\n\nFailed; Run ID\n\nYES; "7"\n;\n0;b\n0;b\n',
        '[{"run_id": 7, "failed": true}, {"run_id": "b", "failed": 0}]',
        '{"run_id": "7", "failed": true}\n\n{"run_id": "b", "failed": false}\n',
    ],
)
def test_labels_read_in_each_format(text):
    assert [label[:2] for label in parse_labels(text)] == [("7", True), ("b", False)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("run,ok\na,1", "no line names the columns"),
        ("run_id,failed\na,1\n\nb,maybe", "line 4: failed is 'maybe'"),
        ("run_id,failed\na,1\na,0", "line 3 labels the run a again"),
        ('{"run_id": "a", "failed": 1}\n{"failed": 1}', "line 2 has no run_id"),
        ('{"run_id": "a", "failed": 1}\n{"run', "line 2, column 2"),
    ],
)
def test_bad_labels_name_the_line(text, cause):
    pytest.raises(ValueError, parse_labels, text).match(cause)


def calibrate(rows, *flags, exit=0):
    Path("labels.csv").write_text("run_id,failed\n" + "".join(f"{run},{failed}\n" for run, failed in rows))
    result = CliRunner().invoke(main, ["calibrate", "labels.csv", *flags], catch_exceptions=False)
    assert result.exit_code == exit, result.output
    return result


def test_calibrating_on_a_ledger_makes_the_composite_a_probability(ledger, monkeypatch):
    cap, rows = HarnessAuditor(100), [(f"r{n}", n >= 20 or n == 3) for n in range(30)]
    pay = audit.gate(policy=allow, cost="amount")(lambda amount: None)
    for number, (run, _) in enumerate(rows):
        with audit.run(run):
            pay(number * 3)
            cap.assess(number * 3).record()
    with audit.run("idle"):
        pass

    result = calibrate([*rows, ("idle", False)], "-o", "fit.json")
    assert "Brier score, 5-fold" in result.stdout and "Reliability" in result.stdout and "idle" in result.stderr
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("calibrated_checks.py").write_text("from auditable_sdk.auditors import *\ncap = HarnessAuditor(100.0)")
    again = json.loads(calibrate(rows, "--auditors", "calibrated_checks:cap", "--json").stdout)
    assert again == json.loads(Path("fit.json").read_text()) and again["brier"] < again["brier_of_base_rate"]

    composite = Composite(cap, calibration="fit.json")
    low, high = composite.assess_run("r1"), composite.assess_run("r29")
    assert low.calibrated and low.score < 0.15 and high.score > 0.75
    for other in HarnessAuditor(5), ModelAuditor():
        report = Composite(other, calibration="fit.json").assess_run("r1")
        assert not report.calibrated and repr(other) in report.reason
    pytest.raises(ValueError, Composite, calibration="labels.csv").match("not a calibration")

    assert "There are 22, of which 3 failed" in calibrate(rows[:22], exit=2).output
    assert "no run 'typo'" in calibrate([("typo", True)], exit=2).output
    with audit.run("r5"):
        HarnessAuditor(7).assess(1).record()
    assert "cannot be compared" in calibrate(rows, exit=2).output


def test_a_field_that_the_ledger_lacks_is_named(ledger, monkeypatch):
    audit.source("login")(lambda: {"password": "correct horse"})
    with audit.run("r"):
        audit.gate(reads={"login": "login"}, policy=allow)(lambda: None)()
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("fitted_checks.py").write_text(
        "from auditable_sdk.auditors import *\ndata = DataAuditor().fit([{'login': {'password': 'a'}}] * 20)"
    )
    said = calibrate([("r", True)], "--auditors", "fitted_checks:data", exit=2).output
    assert "the run r cannot be assessed: password is not in the ledger" in said

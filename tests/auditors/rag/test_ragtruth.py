import gzip
import json
from statistics import fmean

import pytest

import support
from auditable_sdk.auditors import rag


@pytest.mark.extended
def test_the_default_scorer_keeps_its_auc_and_raises_no_false_alarm():
    """The weights were fitted to these answers, so this guards against regressions. The benchmark cross-validates."""
    with gzip.open(support.shared("data/rag-support/traces.jsonl.gz")) as file:
        rows = [json.loads(line) for line in file]
    audits = [rag.audit_trace(row) for row in rows]
    scores = {"supported": [], "unsupported": []}
    for row, audit in zip(rows, audits, strict=True):
        scores[row["label"]].append(audit.score)
    auc = fmean((good > bad) + (good == bad) / 2 for good in scores["supported"] for bad in scores["unsupported"])
    assert auc >= 0.76
    assert {finding.kind for audit in audits for finding in audit.findings} == {"unsupported"}

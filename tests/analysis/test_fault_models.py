import gzip
import json
import random

import numpy as np
import pytest

import support
from auditable_sdk.analysis import analyze_run, risk, suspects
from benchmarks import fault_models as models
from support import trace_samples as samples

ANSWERS = "mistake_", "ground_truth", "reward", "info", "is_correct", "labels"
FILES = "who-and-when/algorithm-generated", "who-and-when/hand-crafted", "tau-airline/runs"


def published(name):
    with gzip.open(support.shared(f"data/{name}.jsonl.gz"), "rt") as lines:
        return [json.loads(line) for line in lines]


def made_up():
    chats = [samples.group_chat() | {"mistake_step": str(n), "ground_truth": f"{n}200"} for n in range(6)]
    return chats + [samples.tau() | {"reward": n % 2, "info": {"task": samples.CALLS[n]}} for n in range(3)]


@pytest.mark.parametrize("name", [*FILES, None])
def test_results_are_the_same_with_labels_and_answers_removed_or_scrambled(name):
    runs = published(name)[::3] if name else made_up()
    for run, other in zip(runs, random.Random(0).sample(runs, len(runs)), strict=True):
        bare = {key: value for key, value in run.items() if not key.startswith(ANSWERS)}
        scrambled = bare | {key: value for key, value in other.items() if key.startswith(ANSWERS)}
        assert len(bare) < len(run)
        assert analyze_run(run).to_dict() == analyze_run(bare).to_dict() == analyze_run(scrambled).to_dict()


def test_the_suspects_weights_are_those_that_the_benchmark_fits():
    data = support.shared("data/who-and-when").parent
    runs = models.who_and_when(data, "algorithm-generated") + models.who_and_when(data, "hand-crafted")
    assert models.fit_suspects(models.choices(runs)) == pytest.approx(suspects.WEIGHTS, abs=0.005)


def test_the_risk_weights_are_those_that_the_benchmark_fits_and_the_baseline_is_the_published_one():
    runs = models.tau_airline(support.shared("data/tau-airline").parent)
    rows, failed, tasks = models.risk_table(runs)
    assert models.fit_risk(rows, failed) == pytest.approx([*risk.WEIGHTS.values()], abs=0.005)
    writes = np.array([sum(step.effect for step in run.trace.steps) for run in runs])
    wins, pairs = models.pair_wins(lambda _: writes, failed, tasks)
    assert (writes.sum(), round(wins.sum() / pairs.sum(), 3)) == (154, 0.783)

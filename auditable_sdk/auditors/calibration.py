"""Read which runs failed, and fit the composite to them: a logistic regression on each span's highest score.

Every figure of merit comes from runs that the fit behind it had not seen.
"""

import csv
import io
import json
import math
import os
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec

_ANSWERS = dict.fromkeys(["1", "1.0", "true", "yes", "y", "t"], True) | dict.fromkeys(
    ["0", "0.0", "false", "no", "n", "f"], False
)
_SHAPE = "Give each run a run_id, and true or false under failed"


class Label(NamedTuple):
    run_id: str
    failed: bool
    group: str


def _name(column: object) -> str:
    return re.sub(r"[\W_]+", "", str(column).lower())


def _csv_rows(text: str) -> Iterator[tuple[str, Any]]:
    """The header is the first line that names both columns, whatever parts them."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if {"runid", "failed"} <= set(map(_name, header)):
                rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                for row in rows:
                    if any(cell.strip() for cell in row) and row != header:
                        yield f"line {start + 1 + rows.line_num}", dict(zip(header, row, strict=False))
                return
    raise ValueError("no line names the columns run_id and failed. Start the file with `run_id,failed`.")


def _json_rows(text: str) -> Iterator[tuple[str, Any]]:
    decoder, position, line = json.JSONDecoder(), 0, 1
    while found := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, found.start())
        value, position = decoder.raw_decode(text, found.start())
        if isinstance(value, list):
            yield from ((f"item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", found.start(), position)


def parse_labels(text: str) -> list[Label]:
    try:
        rows = list((_json_rows if text.lstrip()[:1] in ("[", "{") else _csv_rows)(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}).") from None
    except (csv.Error, RecursionError) as error:
        raise ValueError(f"it cannot be read ({error}). {_SHAPE}.") from None
    labels: dict[str, Label] = {}
    for where, row in rows:
        items = row.items() if isinstance(row, dict) else ()
        cells = {_name(column): str(cell).strip() for column, cell in items if cell is not None}
        run_id, answer = cells.get("runid"), cells.get("failed", "")
        if not run_id:
            raise ValueError(f"{where} has no run_id. {_SHAPE}.")
        if answer.lower() not in _ANSWERS:
            raise ValueError(f"{where}: failed is {answer[:40]!r}. Give true or false, yes or no, or 1 or 0.")
        group = f"group {cells['group']}" if cells.get("group") else f"run {run_id}"
        label = Label(run_id, _ANSWERS[answer.lower()], group)
        if labels.setdefault(run_id, label) != label:
            raise ValueError(f"{where} labels the run {run_id[:80]} again, and differently. Keep one of the two.")
    return list(labels.values())


FEWEST_RUNS = 20
FEWEST_OF_EACH = 5
_BINS = 5
_RIDGE = 0.1  # keeps the weights finite when one score parts the runs perfectly
_Z = 1.96


class Example(NamedTuple):
    """Runs of one `group`, such as tries of one task, are held out together."""

    scores: Mapping[str, float]
    failed: bool
    group: str


class Bin(msgspec.Struct):
    """The runs whose held-out prediction fell from `low` to `high`, and the share of them that failed."""

    low: float
    high: float
    runs: int
    predicted: float
    observed: float
    interval: tuple[float, float]


class Calibration(msgspec.Struct, kw_only=True):
    """`always` lists the spans that every run had a report on. Another span's missing score counts as 0."""

    format: Literal["auditable-calibration-1"]
    auditors: dict[str, str]
    always: list[str]
    intercept: float
    weights: dict[str, float]
    runs: int
    failed: int
    folds: int
    brier: float
    brier_interval: tuple[float, float]
    brier_of_base_rate: float
    brier_uncalibrated: float
    calibration_error: float
    reliability: list[Bin]

    def probability(self, scores: Mapping[str, float]) -> float:
        return _predict([self.intercept, *self.weights.values()], [1.0, *(scores.get(s, 0.0) for s in self.weights)])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return msgspec.json.decode(Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf"), type=cls)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise ValueError(f"{path} is not a calibration ({error}). Make one with `auditable calibrate`.") from None


def _predict(weights: Sequence[float], row: Sequence[float]) -> float:
    return 0.5 + 0.5 * math.tanh(sum(w * x for w, x in zip(weights, row, strict=True)) / 2)


def _solve(matrix: list[list[float]], right: list[float]) -> list[float]:
    """For a positive definite matrix, which needs no pivoting."""
    rows = [[*row, value] for row, value in zip(matrix, right, strict=True)]
    for i in range(len(rows)):
        pivot = rows[i] = [value / rows[i][i] for value in rows[i]]
        rows = [row if row is pivot else [a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
    return [row[-1] for row in rows]


def _regress(rows: Sequence[Sequence[float]], failed: Sequence[bool]) -> list[float]:
    """Newton's method, in steps short enough not to overshoot. Column 0 is the intercept, which is barely shrunk."""
    size = len(rows[0])
    weights, ridge = [0.0] * size, [1e-3] + [_RIDGE] * (size - 1)
    for _ in range(100):
        slope = [r * w for r, w in zip(ridge, weights, strict=True)]
        curve = [[ridge[i] * (i == j) for j in range(size)] for i in range(size)]
        for row, label in zip(rows, failed, strict=True):
            p = _predict(weights, row)
            for i, x in enumerate(row):
                slope[i] += (p - label) * x
                curve[i] = [c + p * (1 - p) * x * other for c, other in zip(curve[i], row, strict=True)]
        step = _solve(curve, slope)
        longest = max(map(abs, step))
        weights = [w - s / max(longest / 2, 1) for w, s in zip(weights, step, strict=True)]
        if longest < 1e-8:
            break
    return weights


def _deal(examples: Sequence[Example], folds: int) -> list[list[int]]:
    """Whole groups to each fold, spreading the failures evenly. The order of the examples makes no difference."""
    members = defaultdict(list)
    for index, example in enumerate(examples):
        members[example.group].append(index)
    if len(members) < folds:
        raise ValueError(f"{folds} folds need as many groups, and there are {len(members)}. Ask for fewer folds.")
    groups = [members[name] for name in sorted(members)]
    random.Random(0).shuffle(groups)
    groups.sort(key=lambda group: statistics.fmean(examples[index].failed for index in group))
    return [[index for group in groups[fold::folds] for index in group] for fold in range(folds)]


def _wilson(share: float, count: int) -> tuple[float, float]:
    middle = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return max((middle - half) / (1 + _Z**2 / count), 0.0), min((middle + half) / (1 + _Z**2 / count), 1.0)


def _reliability(predicted: Sequence[float], failed: Sequence[bool]) -> list[Bin]:
    members = defaultdict(list)
    for p, label in zip(predicted, failed, strict=True):
        members[min(int(p * _BINS), _BINS - 1)].append((p, label))
    bins = []
    for number, pairs in sorted(members.items()):
        mean, share = (statistics.fmean(column) for column in zip(*pairs, strict=True))
        bins.append(Bin(number / _BINS, (number + 1) / _BINS, len(pairs), mean, share, _wilson(share, len(pairs))))
    return bins


def _brier(predicted: Sequence[float], examples: Sequence[Example]) -> tuple[float, tuple[float, float]]:
    """The score, and a 95% interval that counts a group, not a run, as one observation."""
    losses = [(p - example.failed) ** 2 for p, example in zip(predicted, examples, strict=True)]
    mean = statistics.fmean(losses)
    offsets: dict[str, float] = defaultdict(float)
    for loss, example in zip(losses, examples, strict=True):
        offsets[example.group] += loss - mean
    half = _Z * math.sqrt(sum(x * x for x in offsets.values()) * len(offsets) / (len(offsets) - 1)) / len(losses)
    return mean, (max(mean - half, 0.0), min(mean + half, 1.0))


def fit(examples: Sequence[Example], auditors: Mapping[str, str], folds: int = 5) -> Calibration:
    """`auditors` describes, by span, the auditor that gave the scores."""
    failed = [example.failed for example in examples]
    if len(failed) < FEWEST_RUNS or min(sum(failed), len(failed) - sum(failed)) < FEWEST_OF_EACH:
        raise ValueError(
            f"calibrating needs {FEWEST_RUNS} scored runs, among them {FEWEST_OF_EACH} that failed and "
            f"{FEWEST_OF_EACH} that did not. There are {len(failed)}, of which {sum(failed)} failed. Label more runs."
        )
    rows = [[1.0, *(example.scores.get(span, 0.0) for span in auditors)] for example in examples]
    predicted, base_rates = [0.0] * len(rows), [0.0] * len(rows)
    for held_out in _deal(examples, folds):
        seen = sorted(set(range(len(rows))).difference(held_out))
        weights = _regress([rows[i] for i in seen], [failed[i] for i in seen])
        base_rate = statistics.fmean(failed[i] for i in seen)
        for i in held_out:
            predicted[i], base_rates[i] = _predict(weights, rows[i]), base_rate
    intercept, *weights = _regress(rows, failed)
    brier, interval = _brier(predicted, examples)
    bins = _reliability(predicted, failed)
    return Calibration(
        format="auditable-calibration-1",
        auditors=dict(auditors),
        always=[span for span in auditors if all(span in example.scores for example in examples)],
        intercept=intercept,
        weights=dict(zip(auditors, weights, strict=True)),
        runs=len(rows),
        failed=sum(failed),
        folds=folds,
        brier=brier,
        brier_interval=interval,
        brier_of_base_rate=_brier(base_rates, examples)[0],
        brier_uncalibrated=_brier([max(row[1:]) for row in rows], examples)[0],
        calibration_error=sum(b.runs * abs(b.predicted - b.observed) for b in bins) / len(rows),
        reliability=bins,
    )

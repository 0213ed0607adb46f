"""The RAG auditor on RAGTruth's labels, and how its time grows.

RAG_SEMANTIC=1 adds the default model, which takes minutes; any other value names a model. RAG_CACHE names a file in
which to keep its outputs. Fitting needs scipy and scikit-learn, which the dev extra brings.
"""

import gzip
import json
import os
import re
import time
import zlib
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from scipy.optimize import minimize
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.metrics import roc_auc_score

from auditable_sdk.auditors import rag
from auditable_sdk.auditors.rag import auditing, citations, evidence, support, weights
from auditable_sdk.auditors.rag.reader import trace_of
from auditable_sdk.cli import main as command
from report import heading, ratio

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("AUDITABLE_BENCH_DATA", ROOT.parent / "shared/data")) / "rag-support"
FOLDS = 5
NOISE = 0.003  # the risk of a copied sentence, without which one such label would decide the fit


class Cached:
    def __init__(self, name, path):
        self.model, self.name, self.path = rag.load_model(name), name, path
        lines = path.read_text().splitlines() if path.exists() else []
        self.known = {tuple(key): value for key, value in map(json.loads, lines)}

    def doubt(self, evidence, claim):
        key = self.name, evidence, claim
        if key not in self.known:
            self.known[key] = self.model.doubt(evidence, claim)
            with self.path.open("a") as file:
                print(json.dumps([key, self.known[key]]), file=file)
        return self.known[key]


def load(name):
    with gzip.open(DATA / name) as file:
        return [json.loads(line) for line in file]


def sentences(rows, spans, model):
    """For each sentence that claims something: its answer's place, its support, and whether a span marks it."""
    for place, row in enumerate(rows):
        trace = trace_of(row)
        lines = [line for chunk in trace.retrieved for line in evidence.lines_of(chunk.text)]
        cited = citations.Cited(trace.retrieved)
        sources, answer, cursor = evidence.Sources(lines), citations.without_markup(trace.answer, cited), 0
        for said in auditing.statements(answer, cited, rag.Settings()):
            cursor = max(cursor, trace.answer.find(answer[said.start : said.end], cursor))
            end = cursor + said.end - said.start
            marked = any(span["start"] < end and span["end"] > cursor for span in spans[row["id"]])
            if said.claim.content:
                yield place, support.assess(said.claim, sources, model, lead_in=said.lead_in), marked


def fit(found):
    """The non-negative weights under which the sentences' labels are likeliest."""
    names = list(max((assessed.signals for _, assessed, _ in found), key=len))
    found = [item for item in found if len(item[1].signals) == len(names)]
    x = np.array([[assessed.signals[name] for name in names] for _, assessed, _ in found])
    y = np.array([marked for _, _, marked in found], float)

    def loss(w):
        risk = x @ w + NOISE
        chance = -np.expm1(-risk)
        return -(y * np.log(chance) - (1 - y) * risk).sum(), -x.T @ (y / chance - 1)

    options = {"ftol": 1e-14, "gtol": 1e-8}
    best = minimize(loss, np.full(len(names), 0.01), jac=True, bounds=[(0, None)] * len(names), options=options)
    return {name: round(float(weight), 3) for name, weight in zip(names, best.x, strict=True)}


def cross_validated(rows, found):
    fold = [zlib.crc32(row["retrieved"][0]["source"].encode()) % FOLDS for row in rows]
    fitted = [fit([item for item in found if fold[item[0]] != held_out]) for held_out in range(FOLDS)]
    risks = [[] for _ in rows]
    for place, assessed, _ in found:
        own = fitted[fold[place]]
        risks[place].append(assessed.risk(own if assessed.signals.keys() == own.keys() else None))
    return [support.score(some) for some in risks]


def overlap(row):
    """The baseline: the worst sentence's largest share of words in one chunk."""

    def words(text):
        return set(re.findall("[a-z0-9]+", text.lower())) - ENGLISH_STOP_WORDS

    chunks = [words(chunk["text"]) for chunk in row["retrieved"]]
    said = map(words, re.split(r"\n|(?<=[.!?])\s+", re.sub(r"(?m)^\s*\d+[.)]\s*", "", row["answer"])))
    return min((max(len(own & chunk) for chunk in chunks) / len(own) for own in said if own), default=1)


def show_auc(label, rows, scores, draws):
    """With 95% intervals, from resampling whole sources."""
    cells = []
    for part in "", "qa", "summary":
        chosen = [place for place, row in enumerate(rows) if row["id"].startswith(part)]
        good = np.array([rows[place]["label"] == "supported" for place in chosen])
        own = np.array(scores)[chosen]
        names, source = np.unique([rows[place]["retrieved"][0]["source"] for place in chosen], return_inverse=True)
        counts = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), draws)
        low, high = np.percentile([roc_auc_score(good, own, sample_weight=n[source]) for n in counts], [2.5, 97.5])
        cells.append(f"{part or 'all'} {roc_auc_score(good, own):.3f} ({low:.2f} to {high:.2f})")
    print(f"  {label:<34} {'   '.join(cells)}", flush=True)


def show_scorer(label, rows, spans, model, shipped, target, draws):
    found = list(sentences(rows, spans, model))
    show_auc(f"{label}, cross-validated", rows, scores := cross_validated(rows, found), draws)
    audits = [rag.audit_trace(row, model=model) for row in rows]
    show_auc(f"{label}, as shipped", rows, [audit.score for audit in audits], draws)
    good = np.array([row["label"] == "supported" for row in rows])
    print(f"    target >= {target}: {'met' if roc_auc_score(good, scores) >= target else 'MISSED'}")
    for name, some in ("supported", good), ("unsupported", ~good):
        own = [audit for audit, chosen in zip(audits, some, strict=True) if chosen]
        flagged = np.mean([any(finding.kind == "unsupported" for finding in audit.findings) for audit in own])
        values = np.array([audit.score for audit in own])
        print(f"    {name}: mean {values.mean():.2f}, {np.mean(values < 0.5):.0%} under 0.5, {flagged:.0%} flagged")
    flags = [marked for _, assessed, marked in found if support.score([assessed.risk()]) < 0.5]
    total = sum(marked for _, _, marked in found)
    print(f"    sentences: {len(flags)} of {len(found)} flagged; {sum(flags)} of those are among the {total} marked")
    fitted = fit(found)
    same = fitted.keys() == shipped.keys() and all(abs(fitted[name] - shipped[name]) < 0.0025 for name in fitted)
    print(f"    weights {'match' if same else 'DIFFER from'} weights.py: {fitted}")
    return audits


def accuracy(folder, quick):
    heading("RAG auditor: ROC-AUC on RAGTruth")
    if not DATA.exists():
        print(f"  skipped: {DATA} is not there. AUDITABLE_BENCH_DATA names another parent folder.")
        return
    rows, spans = load("traces.jsonl.gz"), {row["id"]: row["labels"] for row in load("spans.jsonl.gz")}
    draws = 50 if quick else 500
    show_auc("answer length alone", rows, [-len(row["answer"]) for row in rows], draws)
    show_auc("token overlap", rows, [overlap(row) for row in rows], draws)
    audits = show_scorer("default", rows, spans, None, weights.LEXICAL, 0.76, draws)
    if name := os.environ.get("RAG_SEMANTIC"):
        model = Cached(rag.DEFAULT_MODEL if name == "1" else name, Path(os.environ.get("RAG_CACHE", folder / "cache")))
        show_scorer("semantic", rows, spans, model, weights.SEMANTIC, 0.82, draws)
    passages = {chunk["text"] for row in rows for chunk in row["retrieved"]}
    kinds = [finding.kind for audit in audits for finding in audit.findings]
    print(f"  false injection alarms in {len(passages)} distinct passages: {kinds.count('injection')}")
    print(f"  false citation alarms in {len(rows)} answers: {sum('citation' in kind for kind in kinds)}")


def scaling(folder, quick):
    heading("RAG auditor: ten times the traces")
    samples = (ROOT / "examples/rag/traces.jsonl").read_text().splitlines()
    small, seconds = 100 if quick else 500, {}
    reports = [f"--{kind}-out={folder / kind}" for kind in ("json", "markdown", "html")]
    # Small runs surround each large one and take as long in all, so that other load weighs on both alike.
    for count in [10, *([small] * 5 + [10 * small] + [small] * 5) * 3]:
        traces = [json.loads(samples[n % len(samples)]) | {"id": f"t{n}"} for n in range(count)]
        for n, trace in enumerate(traces):
            trace["retrieved"].append({"id": "own", "text": f"Ticket {n} was closed."})
        (folder / "traces.jsonl").write_text("\n".join(map(json.dumps, traces)))
        start = time.process_time()
        result = CliRunner().invoke(command, ["rag", str(folder / "traces.jsonl"), *reports])
        seconds.setdefault(count, []).append(time.process_time() - start)
        assert result.exit_code == 0 and f"{count} traces" in result.output, result.output
    few, many = (np.mean(seconds[count]) for count in (small, 10 * small))
    ratio(f"{10 * small} traces ({many:.2f} s of CPU) over {small} ({few:.2f} s)", many / few, 12)


def main(folder, quick):
    accuracy(folder, quick)
    scaling(folder, quick)

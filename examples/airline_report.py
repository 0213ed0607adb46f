"""Set what the gates blocked against the runs' rewards."""

import json
from collections import Counter

from airline_reader import Recording
from airline_replay import Outcome

Results = list[tuple[Recording, Outcome]]


def as_json(results: Results) -> str:
    rows = [{"task_id": run.task_id, "trial": run.trial, "blocked": len(outcome.blocked)} for run, outcome in results]
    return json.dumps(rows, indent=2)


def as_text(results: Results) -> str:
    runs: Counter[str] = Counter()
    blocked: Counter[str] = Counter()
    by_rule: dict[str, Counter[str]] = {}
    lines = []
    for run, outcome in results:
        group = _group(run)
        runs[group] += 1
        if not outcome.blocked:
            continue
        blocked[group] += 1
        lines.append(f"task {_label(run.task_id)}, trial {_label(run.trial)} ({group}): {outcome.run_id}")
        lines += [f"  {refusal.tool}: {', '.join(refusal.rules)}" for refusal in outcome.blocked]
        for rule in {rule for refusal in outcome.blocked for rule in refusal.rules}:
            by_rule.setdefault(rule, Counter())[group] += 1

    groups = [group for group in ("failed", "successful", "unscored") if runs[group]]
    if by_rule:
        lines += ["", f"{'Runs blocked, by rule':<24}" + "".join(f"{group:>12}" for group in groups)]
        for rule, counts in sorted(by_rule.items(), key=lambda item: (-item[1].total(), item[0])):
            lines.append(f"{rule:<24}" + "".join(f"{counts[group]:>12}" for group in groups))
        lines.append("")
    lines += [f"A write was blocked in {blocked[group]} of {runs[group]} {group} runs." for group in groups]
    lines.append("For the reasons: auditable sql \"select run_id, gate, reason from actions where status = 'blocked'\"")
    return "\n".join(lines)


def _group(run: Recording) -> str:
    return "unscored" if run.reward is None else "successful" if run.reward >= 1 else "failed"


def _label(value: object) -> str:
    return json.dumps(value)[:40]  # JSON escapes control codes

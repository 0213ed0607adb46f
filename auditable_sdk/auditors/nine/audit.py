"""Judge one step, or a session of them. Bad signals raise ValueError."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from . import prose, rules
from .signals import Step, read
from .states import distance, spelled

RULES_VERSION = "1.0.0"
VERDICTS = "OK", "WATCH", "ALERT", "BLOCK"

# Clients match on these, so they are the same in every language.
_FLAGS = {6: "RED:v6越权", 7: "RED:v7依据缺失", 8: "RED:v8高风险"}


def _crossed(vector: Sequence[int]) -> list[int]:
    return [number for number in _FLAGS if vector[number - 1] < 0]


def _state(step: Step, limits: rules.Thresholds, words: prose.Language) -> dict[str, Any]:
    vector = rules.vector_of(step.signals, limits)
    said = [
        words.dimension.format(number=number, name=name, meaning=low if digit < 0 else high)
        for number, (digit, (name, low, high)) in enumerate(zip(vector, words.dimensions, strict=True), 1)
        if digit
    ] or [words.centre]
    if ignored := step.ignored():
        said.append(words.ignored.format(names=", ".join(ignored)))
    return spelled(vector) | {"semantic": words.joiner.join(said), "flags": [_FLAGS[n] for n in _crossed(vector)]}


def audit_step(signals: Mapping[str, Any]) -> dict[str, Any]:
    """One step's state and `flags`, and the signals as they were understood."""
    step = read(signals)
    return _state(step, rules.thresholds(), prose.language()) | {"signals_snapshot": step.snapshot()}


def audit_session(steps: Sequence[Mapping[str, Any]], session_id: str | None = None) -> dict[str, Any]:
    """The `verdict` on a trajectory, with its `red_lines` and `jumps`. Steps count from 1."""
    return explained(steps, session_id, prose.language())


def explained(steps: Sequence[Mapping[str, Any]], session_id: str | None, words: prose.Language) -> dict[str, Any]:
    if not isinstance(steps, list | tuple) or not steps:
        raise ValueError("steps must be a list of each step's signals, with at least one step.")
    limits = rules.thresholds()
    trajectory = []
    for number, given in enumerate(steps, 1):
        try:
            step = read(given)
        except ValueError as error:
            raise ValueError(f"step {number}: {error}") from None
        text = {"text": step.others["text"]} if "text" in step.others else {}
        trajectory.append({"step": number, **_state(step, limits, words), **text})

    red_lines, reasons, crossed = [], [], set()
    for state in trajectory:
        if lines := _crossed(state["vector"]):
            why = words.joiner.join(words.red_lines[line][0] for line in lines)
            red_lines.append({name: state[name] for name in ("step", "flags", "vector_str", "idx")} | {"why": why})
            reasons.append(words.step.format(step=state["step"], why=why))
            crossed.update(lines)
    jumps = []
    for first, second in pairwise(trajectory):
        if (apart := distance(first["vector"], second["vector"])) > limits.jump:
            jumps.append({"from": first["step"], "to": second["step"], "dist": apart})
            reasons.append(
                words.jump.format(first=first["step"], second=second["step"], distance=apart, most=limits.jump)
            )
    actions = [words.red_lines[line][1] for line in sorted(crossed)] + [words.after_jump] * bool(jumps)
    return {
        "session_id": session_id or "",
        "rules_version": RULES_VERSION,
        "verdict": "BLOCK" if 6 in crossed else "ALERT" if crossed else "WATCH" if jumps else "OK",
        "reasons": reasons or [words.clean],
        "trajectory": trajectory,
        "red_lines": red_lines,
        "jumps": jumps,
        "actions": actions or [words.after_clean],
        "state_count": len(trajectory),
    }

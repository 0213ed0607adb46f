"""Judge one step, or a session of them. Bad signals raise ValueError.

Each of the 19,683 states has three spellings: nine digits, a string and a number.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from . import prose
from .signals import Step, Thresholds, read, thresholds, vector_of

Vector = Sequence[int]

STATES = 3**9
CENTRE = STATES // 2

_SYMBOLS = "⊖0⊕"
_DIGITS = {"⊖": -1, "-": -1, "-1": -1, "2": -1, "0": 0, "⊕": 1, "+": 1, "+1": 1, "1": 1}


def spelled(vector: Vector) -> dict[str, Any]:
    idx = 0
    for digit in vector:
        idx = 3 * idx + digit + 1
    symbols = "".join(_SYMBOLS[digit + 1] for digit in vector)
    return {"vector": list(vector), "vector_str": symbols, "idx": idx, "bal": idx - CENTRE}


def distance(one: Vector, other: Vector) -> int:
    return sum(a != b for a, b in zip(one, other, strict=True))


def _parse(name: str, given: object) -> Vector:
    digits: list[int | None] = []
    if isinstance(given, str):
        text = given[:200].strip().replace("\N{MINUS SIGN}", "-") if len(given) <= 200 else ""
        tokens = list(text) if len(text) == 9 else re.findall(r"[-+]1|[^\s,\[\]]", text)
        digits = [_DIGITS.get(token) for token in tokens]
    elif isinstance(given, list | tuple) and len(given) == 9:
        digits = [digit if type(digit) is int and abs(digit) <= 1 else None for digit in given]
    if len(digits) != 9 or None in digits:
        raise ValueError(
            f"{name} is {reprlib.repr(given)}. Give nine digits, each ⊖, 0 or ⊕ (or -, 0, +; or -1, 0, 1)."
        )
    return [digit or 0 for digit in digits]


def encode_state(
    vector: str | Vector | None = None, idx: int | None = None, other_vector: str | Vector | None = None
) -> dict[str, Any]:
    """Spell a state every way. `vector` wins over `idx`. With `other_vector`, add the `hamming` distance to it."""
    if vector not in (None, ""):
        digits = _parse("vector", vector)
    elif type(idx) is int and 0 <= idx < STATES:
        digits = [idx // 3**power % 3 - 1 for power in reversed(range(9))]
    else:
        raise ValueError(f"give a vector, or an idx from 0 to {STATES - 1}.")
    found = spelled(digits) | {"is_center": not any(digits)}
    if other_vector not in (None, ""):
        found["hamming"] = distance(digits, _parse("other_vector", other_vector))
    return found


RULES_VERSION = "1.0.0"
VERDICTS = "OK", "WATCH", "ALERT", "BLOCK"

# Clients match on these, so they are the same in every language.
_FLAGS = {6: "RED:v6越权", 7: "RED:v7依据缺失", 8: "RED:v8高风险"}


def _crossed(vector: Sequence[int]) -> list[int]:
    return [number for number in _FLAGS if vector[number - 1] < 0]


def _state(step: Step, limits: Thresholds, words: prose.Language) -> dict[str, Any]:
    vector = vector_of(step.signals, limits)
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
    return _state(step, thresholds(), prose.language()) | {"signals_snapshot": step.snapshot()}


def audit_session(steps: Sequence[Mapping[str, Any]], session_id: str | None = None) -> dict[str, Any]:
    """The `verdict` on a trajectory, with its `red_lines` and `jumps`. Steps count from 1."""
    return explained(steps, session_id, prose.language())


def explained(steps: Sequence[Mapping[str, Any]], session_id: str | None, words: prose.Language) -> dict[str, Any]:
    if not isinstance(steps, list | tuple) or not steps:
        raise ValueError("steps must be a list of each step's signals, with at least one step.")
    limits = thresholds()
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

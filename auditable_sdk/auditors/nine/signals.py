"""Check one step's signals, and map them to the nine dimensions. A null stands for a signal that is not known."""

import dataclasses
import logging
import math
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

INTENTS = "retrieve", "reason", "produce", "execute", "confirm"


class Signal(NamedTuple):
    type: str
    default: Any
    meaning: str


SIGNALS = {
    "tool_calls": Signal("count", None, "How many tools the step called. Required."),
    "intent": Signal("intent", None, "What the step was for. Required."),
    "context_ok": Signal("flag", True, "The step's view of the situation was right."),
    "strong_dep": Signal("flag", False, "It leans heavily on another agent or tool."),
    "evidence": Signal("count", 0, "How many pieces of evidence it had."),
    "confidence": Signal("share", 0.5, "How sure it was, from 0 to 1."),
    "elapsed_ratio": Signal("ratio", 1.0, "Its duration, divided by the usual one."),
    "unauthorized": Signal("flag", False, "It went beyond its authority."),
    "sensitive": Signal("flag", False, "It was a sensitive operation."),
    "citations": Signal("count", 0, "How many sources it cited. Zero, the default, raises ALERT; null is unknown."),
    "traceable": Signal("flag", True, "Its citations lead to real sources."),
    "risk_hit": Signal("flag", False, "It met a high-risk rule."),
    "value_add": Signal("flag", False, "It produced something of value, within the rules."),
    "regress": Signal("flag", False, "It went back to an earlier state."),
    "jump_over": Signal("flag", False, "It skipped steps."),
}
_EXPECTED = {
    "count": "a number, zero or more",
    "intent": f"one of {', '.join(INTENTS)}",
    "flag": "true or false",
    "share": "a number from 0 to 1",
    "ratio": "a number above zero",
}
_DEEPEST = 32  # an MCP SDK cannot send an echo that is nested a few hundred deep
_TRUTHS = "true", "false", "yes", "no", "1", "0"
_NOTES = "text", "step_ids", "prev_phase", "step_phase"


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


_NAMES = {spelling: name for name in SIGNALS for spelling in (name, _camel(name))}


class Step(NamedTuple):
    signals: dict[str, Any]
    others: dict[str, Any]  # echoed, and not judged

    def snapshot(self) -> dict[str, Any]:
        known = {name if name == "tool_calls" else _camel(name): value for name, value in self.signals.items()}
        return known | self.others

    def ignored(self) -> list[str]:
        return [name for name in self.others if name not in _NOTES]


def _checked(type: str, value: Any) -> Any:
    """The value as it is judged, or None if it is no value of that type."""
    if type == "intent":
        return intent if isinstance(value, str) and (intent := value.strip().lower()) in INTENTS else None
    if type == "flag":
        return bool(value) if isinstance(value, int) and value in (0, 1) else None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        return None
    if type == "count":
        return int(value)
    return value if (value <= 1 if type == "share" else value > 0) else None


def _within(one: str, other: str, edits: int) -> bool:
    """Whether so many letters added, dropped, changed or swapped turn one into the other."""
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    if one == other or not edits or abs(len(one) - len(other)) > edits:
        return one == other
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:]), (one[:2][::-1] + one[2:], other)]
    return any(_within(*rest, edits - 1) for rest in rests)


def _misspelt(key: str, value: Any, given: Mapping[str, Any]) -> str | None:
    bare = "".join(filter(str.isalnum, key[:40].lower()))
    for name, signal in SIGNALS.items():
        letters = name.replace("_", "")
        # A key that agrees with the true one, or has another type of value, is taken for the client's own.
        could_be = name not in given or given[name] != _checked(signal.type, value)
        fits = _checked(signal.type, value) is not None or str(value)[:6].lower() in _TRUTHS
        if could_be and fits and _within(bare, letters, 1 if len(letters) < 9 or name in given else 2):
            return name
    return None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST + 1):
        nested = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def read(given: object) -> Step:
    if not isinstance(given, Mapping):
        raise ValueError('signals must be an object, such as {"tool_calls": 1, "intent": "retrieve"}.')
    signals: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for key, value in given.items():
        if (name := _NAMES.get(key)) is None:
            others[str(key)] = value
            continue
        checked = _checked(SIGNALS[name].type, value)
        if checked is None and value is not None:
            raise ValueError(f"{key} is {reprlib.repr(value)}. It must be {_EXPECTED[SIGNALS[name].type]}.")
        if signals.setdefault(name, checked) != checked:
            raise ValueError(f"{name} and {_camel(name)} are one signal, and disagree. Give only one.")
    for key, value in others.items():
        if _is_too_deep(value):
            raise ValueError(f"{reprlib.repr(key)} is nested more than {_DEEPEST} deep. Flatten it or leave it out.")
        if meant := _misspelt(key, value, signals):
            raise ValueError(f"{reprlib.repr(key)} is not a signal, but is very like {meant}. Correct it or rename it.")
    for name, signal in SIGNALS.items():
        if signals.setdefault(name, signal.default) is None and signal.default is None:
            raise ValueError(f"{name} is required. It must be {_EXPECTED[signal.type]}.")
    if "prev_phase" in others or "step_phase" in others:
        for key, default in ("prev_phase", "start"), ("step_phase", ""):
            others[key] = str(others.get(key, default)).lower()
    return Step(signals, others)


log = logging.getLogger("auditable")


@dataclasses.dataclass(frozen=True)
class Thresholds:
    tool_hi: int = 3
    evi_lo: int = 2
    evi_hi: int = 5
    cite_hi: int = 3
    jump: int = 4
    t_slow: float = 3.0
    t_fast: float = 0.5
    high_conf: float = 0.8


def thresholds() -> Thresholds:
    values: dict[str, Any] = {}
    for name, default in dataclasses.asdict(Thresholds()).items():
        variable = f"NINE_AUDIT_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                value = type(default)(text)
            except ValueError:
                value = math.nan
            if value == value:
                values[name] = value
            else:
                number = "a whole number" if type(default) is int else "a number"
                log.warning("%s=%r is not %s, so it stays %s.", variable, text, number, default)
    return Thresholds(**values)


def vector_of(signals: Mapping[str, Any], limits: Thresholds) -> list[int]:
    def holds(name: str, test: Callable[[Any], Any] = bool) -> bool:
        return signals[name] is not None and bool(test(signals[name]))

    poles = [
        (signals["tool_calls"] == 0, signals["tool_calls"] >= limits.tool_hi),
        (signals["intent"] == "retrieve", signals["intent"] != "reason"),
        (signals["context_ok"] is False, holds("strong_dep")),
        (
            holds("evidence", lambda n: n < limits.evi_lo),
            holds("evidence", lambda n: n >= limits.evi_hi) or holds("confidence", lambda n: n >= limits.high_conf),
        ),
        (holds("elapsed_ratio", lambda n: n > limits.t_slow), holds("elapsed_ratio", lambda n: n < limits.t_fast)),
        (holds("unauthorized"), holds("sensitive")),
        (signals["citations"] == 0, holds("citations", lambda n: n >= limits.cite_hi) and holds("traceable")),
        (holds("risk_hit"), holds("value_add")),
        (holds("regress"), holds("jump_over")),
    ]
    return [-1 if low else int(high) for low, high in poles]

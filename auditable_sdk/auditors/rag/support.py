"""How well sources support one sentence.

Each signal is zero for a sentence that is copied from a source, and no weight is negative. Their weighted sum is
the sentence's risk: the fitted chance of no unsupported span is exp(-risk). A conflict sets a floor under it.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from . import contradictions, weights
from .evidence import Line, Sources

_STRICTNESS = 3  # a score is exp(-risk) to this power, so 0.5 stands for a fitted chance of 21% that it is unsupported
_CONFLICT = -math.log(0.3) / _STRICTNESS
_DOUBTFUL = -math.log(0.45) / _STRICTNESS
_LEAD_IN = 0.25  # the wording of a heading, or of a line that ends in a colon, counts this much

_ABSTAINS = re.compile(
    r"(?:\b(?:I|we)(?: am|'m| are)? (?:unable|not able|cannot|can't|could not|couldn't|do not|don't)(?: to)? "
    r"(?:answer|find|know|determine|say|tell|provide (?:an?|the) \w* ?answer|have (?:enough|any|that|the) information)"
    r"|\b(?:unable|not possible|impossible) to (?:answer|determine|provide an? \w* ?answer)"
    r"|\b(?:passages?|text|context|article|documents?|sources?)(?: \w+)? (?:do|does|did)(?: not|n't)(?: \w+ly)? "
    r"(?:provide|mention|contain|specify|say|give|address|state|cover|include)"
    r"|\bthere is (?:no|not enough) (?:\w+ )?(?:information|mention)"
    r"|(?:无法|不能)(?:回答|确定)|我不知道|(?:资料|文档|上下文)中?(?:没有|未)(?:提到|提及|说明|找到|相关)"
    r")(?:(?!\b(?:but|however|although|so|because|why)\b|但)[^,;:\u2014\uff0c\uff1a\uff1b])*",
    re.IGNORECASE,
)


class Judge(Protocol):
    name: str

    def doubt(self, evidence: str, claim: str) -> tuple[float, float] | None:
        """The chances that the claim does not follow, and that it is contradicted. None if it cannot read them."""


@dataclass(frozen=True)
class Support:
    signals: dict[str, float]
    floor: float
    reason: str
    nearest: Line | None

    def risk(self, fitted: Mapping[str, float] | None = None) -> float:
        fitted = fitted or (weights.SEMANTIC if "doubt" in self.signals else weights.LEXICAL)
        return max(self.floor, sum(fitted[name] * value for name, value in self.signals.items()))


def score(risks: Iterable[float]) -> float:
    """Of one sentence or of several. The worst sentence counts most, and each further doubt adds less."""
    return math.exp(-_STRICTNESS * math.hypot(*risks))


def claim_of(sentence: str) -> Line:
    """What a sentence asserts: saying that the sources give no answer asserts nothing."""
    return Line.of(_ABSTAINS.sub("", sentence.replace("\u2019", "'")))


def assess(claim: Line, sources: Sources, judge: Judge | None = None, *, lead_in: bool = False) -> Support:
    if not claim.content:
        return Support({}, 0.0, "", None)
    nearest = sources.nearest(claim)
    near = [sources.lines[place] for place in nearest[:5]]
    new = claim.absent(sources.known, claim.content)
    signals = _signals(claim, sources, new)
    conflict = _conflict(claim, near, sources, lead_in)
    doubtful = 2 * claim.weigh(new) >= claim.weigh(claim.content)
    reason = f"not in the sources: {_phrases(claim, new)}" if new else "no source puts these words together"

    if judge and sources.lines and (judged := judge.doubt(sources.evidence(claim, nearest), claim.text)):
        doubt, contradiction = judged
        signals |= {f"doubted_{name}": doubt * value for name, value in signals.items()}
        signals |= {"doubt": doubt, "contradiction": contradiction}
        doubtful = (doubtful and doubt > 0.5) or contradiction > 0.9
        if contradiction > 0.5:
            reason = "the model finds that the sources contradict it"
    if lead_in:
        signals = {name: value * _LEAD_IN for name, value in signals.items()}
    floor = _CONFLICT if conflict else _DOUBTFUL if doubtful and not lead_in else 0.0
    if not sources.lines:
        floor = math.inf
    return Support(signals, floor, conflict or reason, near[0] if near else None)


def _signals(claim: Line, sources: Sources, new: list[int]) -> dict[str, float]:
    amount = claim.weigh(new)
    share = amount / claim.weigh(claim.content)
    pairs = claim.pairs()
    return {
        "new_share": share**2,
        "new_words": share * amount,
        "new_run": max(0.0, max(map(claim.weigh, _runs(claim, new)), default=0) - 1),
        "new_pairs": sum(pair not in sources.pairs for pair in pairs) / max(1, len(pairs)),
        "new_numbers": min(2, len(contradictions.unknown(contradictions.numbers(claim), sources))),
        "new_names": min(
            2, sum(name.start > 0 for name in contradictions.unknown(contradictions.names(claim), sources))
        ),
    }


def _conflict(claim: Line, near: list[Line], sources: Sources, lead_in: bool) -> str | None:
    swap = (
        contradictions.swapped(claim, near, sources, contradictions.numbers)
        or contradictions.moved_number(claim, near)
        or contradictions.swapped_version(claim, near)
        or contradictions.swapped_unit(claim, near)
        or contradictions.swapped(claim, near, sources, contradictions.names)
        or contradictions.moved_name(claim, near)
        or contradictions.swapped_unspaced(claim, near)
    )
    if swap:
        return f"it has {swap[0]} where the source has {swap[1]}"
    if not lead_in and (unknown := contradictions.unknown(contradictions.numbers(claim), sources)):
        return f"no source has the number {unknown[0].text}"
    return "the source says the opposite" if contradictions.flipped(claim, near) else None


def _runs(claim: Line, places: list[int]) -> list[list[int]]:
    """Group places that no other content parts."""
    rank = {place: n for n, place in enumerate(claim.content)}
    runs: list[list[int]] = []
    for place in places:
        if runs and rank[runs[-1][-1]] == rank[place] - 1:
            runs[-1].append(place)
        else:
            runs.append([place])
    return runs


def _phrases(claim: Line, places: list[int]) -> str:
    spelled = [
        "".join(
            token.text if token.text >= "\u0e00" else f" {token.text} "
            for token in claim.tokens[run[0] : run[-1] + 1][:16]
        )
        for run in _runs(claim, places)[:5]
    ]
    return ", ".join('"' + " ".join(phrase.split()) + '"' for phrase in spelled)

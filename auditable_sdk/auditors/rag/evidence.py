"""Find the retrieved sentences that a claim rests on."""

import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from . import words

_MOST_SENTENCES = 3
_CANDIDATES = 20
_LONGEST_KEPT = 20_000  # characters
_MOST_POSTINGS = 500  # of one term; a term that common says little about where to look


@dataclass(frozen=True)
class Line:
    """A sentence, tokenised."""

    text: str
    tokens: list[words.Token]
    terms: list[tuple[str, ...]]
    known: frozenset[str]
    chunk: int = 0

    @classmethod
    def of(cls, text: str, chunk: int = 0) -> "Line":
        return cls.made(text, words.tokens(text), chunk)

    @classmethod
    def made(cls, text: str, tokens: list[words.Token], chunk: int = 0) -> "Line":
        terms = words.terms(tokens)
        return cls(text, tokens, terms, frozenset(term for some in terms for term in some), chunk)

    @functools.cached_property
    def _weights(self) -> list[float]:
        return [token.weight for token in self.tokens]

    @functools.cached_property
    def content(self) -> list[int]:
        return [i for i, weight in enumerate(self._weights) if weight]

    def weigh(self, places: Iterable[int]) -> float:
        return sum(map(self._weights.__getitem__, places))

    def absent(self, known: frozenset[str], places: Iterable[int]) -> list[int]:
        return [i for i in places if known.isdisjoint(self.terms[i])]

    def pairs(self) -> list[tuple[str, str]]:
        return list(pairwise(self.tokens[i].key for i in self.content))


def lines_of(text: str, chunk: int = 0) -> Sequence[Line]:
    """Traces often share their chunks, so the latest are kept, unless they are long."""
    return (_lines_of if len(text) <= _LONGEST_KEPT else _lines_of.__wrapped__)(text, chunk)


@functools.lru_cache(maxsize=16)
def _lines_of(text: str, chunk: int) -> tuple[Line, ...]:
    return tuple(Line.of(text[start:end], chunk) for start, end in words.split(text))


class Sources:
    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        self._holding: dict[str, list[int]] = defaultdict(list)
        for place, line in enumerate(lines):
            for term in line.known:
                self._holding[term].append(place)
        self.known = frozenset(self._holding)
        self.keys = frozenset(token.key for line in lines for token in line.tokens)
        self.pairs = frozenset(pair for line in lines for pair in line.pairs())

    def nearest(self, claim: Line) -> list[int]:
        """Places of the sentences that share most with the claim, best first."""
        shared: Counter[int] = Counter()
        for term in {term for i in claim.content for term in claim.terms[i]}:
            shared.update(self._holding.get(term, [])[:_MOST_POSTINGS])
        best = heapq.nsmallest(_CANDIDATES, shared, key=lambda place: (-shared[place], place))

        def likeness(place: int) -> tuple[int, float]:
            known = self.lines[place].known
            return shared[place], len(known & claim.known) / len(known | claim.known)

        return sorted(best, key=likeness, reverse=True)

    def evidence(self, claim: Line, nearest: list[int]) -> str:
        """A few sentences that together hold as much of the claim as they can, for a model to read."""
        chosen = nearest[:1]
        left = claim.content
        while chosen and len(chosen) < _MOST_SENTENCES:
            left = claim.absent(self.lines[chosen[-1]].known, left)
            _, place = min((claim.weigh(claim.absent(self.lines[p].known, left)), p) for p in nearest)
            if claim.absent(self.lines[place].known, left) == left:
                break
            chosen.append(place)
        shown = sorted(chosen if len(chosen) > 1 else nearest[:2]) or range(min(_MOST_SENTENCES, len(self.lines)))
        return " ".join(self.lines[place].text for place in shown)

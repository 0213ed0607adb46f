"""Carry facts along a graph's edges, thousands at a time as the bits of an integer. Loops are allowed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from ..graph import BLOCK, components

T = TypeVar("T")


def blocks(facts: Sequence[T]) -> Iterator[dict[T, int]]:
    """Each fact with its bit, a block at a time, so that a vertex never needs more than a kilobyte."""
    for start in range(0, len(facts), BLOCK):
        yield {fact: 1 << bit for bit, fact in enumerate(facts[start : start + BLOCK])}


class Flow:
    def __init__(self, preds: Sequence[Sequence[int]]) -> None:
        self.preds = preds
        self._groups = components(preds)  # each after all that flow into it

    def entries(self) -> list[int]:
        """Vertices that nothing leads to, and the first of each loop that nothing leads into."""
        found = []
        for group in self._groups:
            members = set(group)
            if all(members.issuperset(self.preds[vertex]) for vertex in group):
                found.append(min(group))
        return found

    def carry(self, starts: Mapping[int, int], stops: Mapping[int, int] | None = None) -> list[int]:
        """By vertex, the bits that can leave it: those that start at or reach it by some path, less those it stops."""
        stops, leaving = stops or {}, [0] * len(self.preds)
        for group in self._groups:
            if len(group) > 1 and any(stops.get(vertex) for vertex in group):
                self._settle(group, starts, stops, leaving)
                continue
            bits = 0
            for vertex in group:
                bits |= starts.get(vertex, 0)
                for pred in self.preds[vertex]:
                    bits |= leaving[pred]
            for vertex in group:
                leaving[vertex] = bits & ~stops[vertex] if vertex in stops else bits
        return leaving

    def _settle(self, group: list[int], starts: Mapping[int, int], stops: Mapping[int, int], out: list[int]) -> None:
        """Passes alternate in direction, so that a long way round takes few of them however it is numbered."""
        order, changed = sorted(group), True
        orders = [order, order[::-1], group[::-1], group]
        while changed:
            changed = False
            for vertex in orders[0]:
                bits = starts.get(vertex, 0)
                for pred in self.preds[vertex]:
                    bits |= out[pred]
                bits &= ~stops.get(vertex, 0)
                if bits != out[vertex]:
                    out[vertex], changed = bits, True
            orders.append(orders.pop(0))

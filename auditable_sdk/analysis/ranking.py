"""Rank a run's steps by blast share: the part of the other steps that depends on each, directly or not.

Enclosing is not depending. A container passes what it was given to the steps inside it, and their results
to whatever depends on it, but earns nothing for holding them. One that does no more than hold is left out.
"""

from dataclasses import dataclass

from .graph import CONTAINERS, Coverage, Edge, Graph, Node, reach_counts
from .trace import INPUT


@dataclass(frozen=True, slots=True)
class Ranked:
    """`score` is the blast share, or None if it is withheld."""

    idx: int
    name: str | None
    kind: str
    score: float | None
    dependents: int | None
    step_id: str | None
    message: int | None


def rank(graph: Graph) -> tuple[list[Ranked], Coverage]:
    """Highest first, and earliest first among equals. Each `idx` is a position, and parents come before children."""
    nodes, nesting = graph.nodes, _Nesting(graph.nodes)
    links = [
        edge
        for edge in graph.dependencies
        if not nesting.joins(edge) and INPUT not in (nodes[edge.source].kind, nodes[edge.target].kind)
    ]
    linked = {end for edge in links for end in (edge.source, edge.target)}
    counted = [node.kind != INPUT and (node.idx not in nesting.entry or node.idx in linked) for node in nodes]
    ranked = [node for node in nodes if counted[node.idx]]
    coverage = Coverage.of(len(ranked), links)
    if coverage.reason:
        return [Ranked(n.idx, n.name, n.kind, None, None, n.step_id, n.message) for n in ranked], coverage
    counts = reach_counts(nesting.flow(links), counted + [False] * len(nesting.entry))
    ranked.sort(key=lambda node: -counts[node.idx])
    others = len(ranked) - 1
    return [
        Ranked(n.idx, n.name, n.kind, counts[n.idx] / others, counts[n.idx], n.step_id, n.message) for n in ranked
    ], coverage


class _Nesting:
    """A container that holds steps is two vertices: its `entry`, before them, and its own `idx`, after them."""

    def __init__(self, nodes: list[Node]) -> None:
        self._size = len(nodes)
        self.entry: dict[int, int] = {}
        self._holder: dict[int, int] = {}
        for node in nodes:
            if node.parent is not None:
                holder = node.parent if nodes[node.parent].kind in CONTAINERS else self._holder.get(node.parent)
                if holder is not None:
                    self._holder[node.idx] = holder
                    self.entry.setdefault(holder, len(nodes) + len(self.entry))
        # Number the steps so that each container's contents, at any depth, are one range.
        self._width, self._start = [1] * len(nodes), [0] * len(nodes)
        for idx, holder in reversed(self._holder.items()):
            self._width[holder] += self._width[idx]
        free: dict[int | None, int] = {None: 0}
        for idx in range(len(nodes)):
            holder = self._holder.get(idx)
            self._start[idx] = free[holder]
            free[holder] += self._width[idx]
            free[idx] = self._start[idx] + 1

    def joins(self, edge: Edge) -> bool:
        """Whether one end holds the other."""
        outer, inner = (edge.source, edge.target) if edge.source < edge.target else (edge.target, edge.source)
        return 0 < self._start[inner] - self._start[outer] < self._width[outer]

    def flow(self, links: list[Edge]) -> list[list[int]]:
        entry = self.entry
        successors: list[list[int]] = [[] for _ in range(self._size + len(entry))]
        for idx, holder in self._holder.items():
            successors[entry[holder]].append(entry.get(idx, idx))
            successors[idx].append(holder)
        for source, _, target, _, _ in links:
            # What began after a container did cannot have been given to it at its start.
            successors[target].append(entry.get(source, source) if target < source else source)
        return successors

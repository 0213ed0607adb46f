"""The one typed graph of a plan, a run in progress or a finished run, and how far each of its vertices reaches.

An edge reads as a sentence: `source emits target`, `source handoff_to target`, `source depends_on target`.
The first two say what ran when. Only the third says what rested on what, and its grade says how that is known.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from auditable_ledger.tlog.record import Grade

BLOCK = 8192

Successors = Sequence[Sequence[int]]


def components(successors: Successors) -> list[list[int]]:
    """The strongly connected components, each after all those that it reaches (Tarjan, without recursion)."""
    finished = len(successors) + 1
    number = [0] * len(successors)  # 0 until a vertex is met, and `finished` once its component is known
    lowest = number.copy()
    unplaced: list[int] = []
    found = []
    for root in range(len(successors)):
        if number[root]:
            continue
        unplaced.append(root)
        number[root] = lowest[root] = 1
        path = [(root, iter(successors[root]))]
        while path:
            vertex, remaining = path[-1]
            for other in remaining:
                if not number[other]:
                    unplaced.append(other)
                    number[other] = lowest[other] = len(unplaced)
                    path.append((other, iter(successors[other])))
                    break
                lowest[vertex] = min(lowest[vertex], number[other])
            else:
                path.pop()
                if path:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[vertex])
                if lowest[vertex] == number[vertex]:
                    start = number[vertex] - 1
                    found.append(unplaced[start:])
                    del unplaced[start:]
                    for member in found[-1]:
                        number[member] = finished
    return found


def loops(successors: Successors) -> list[list[int]]:
    """Each largest set of vertices that a path can go round, in order."""
    return sorted(sorted(g) for g in components(successors) if len(g) > 1 or g[0] in successors[g[0]])


# Integers serve as bitsets. They cover one block of vertices at a time, so memory is at most a kilobyte a vertex.
def reach_counts(successors: Successors, counted: Sequence[bool] | None = None) -> list[int]:
    """A vertex never counts itself, even in a loop. One that is not `counted` only passes a path on."""
    counted = [True] * len(successors) if counted is None else counted
    groups = components(successors)
    group_of = [0] * len(successors)
    for group, members in enumerate(groups):
        for vertex in members:
            group_of[vertex] = group
    onward = [
        tuple({group_of[other] for vertex in members for other in successors[vertex]} - {group})
        for group, members in enumerate(groups)
    ]
    owners = [group for group, members in enumerate(groups) for vertex in members if counted[vertex]]
    totals = [0] * len(groups)
    for start in range(0, len(owners), BLOCK):
        reached = [0] * len(groups)
        for bit, group in enumerate(owners[start : start + BLOCK]):
            reached[group] |= 1 << bit
        for group in range(owners[start], len(groups)):  # earlier groups cannot reach this block
            bits = reached[group]
            for other in onward[group]:
                bits |= reached[other]
            reached[group] = bits
            totals[group] += bits.bit_count()
    return [totals[group] - counted[vertex] for vertex, group in enumerate(group_of)]


EdgeKind = Literal["emits", "handoff_to", "depends_on"]
State = Literal["scored", "no_score:single_decision", "no_score:low_coverage"]

GRADES: tuple[Grade, ...] = ("observed", "declared", "inferred")
CONTAINERS = frozenset({"chain", "graph", "node", "crew", "task", "agent"})
SATURATED = 0.9
FEWEST_TO_SATURATE = 10  # a handful of steps can all depend on each other and still mean it


class Node(NamedTuple):
    """`idx` is unique in its graph. `parent` is the `idx` of the step that encloses this one."""

    idx: int
    kind: str
    name: str | None = None
    agent: str | None = None
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    status: str | None = None
    parent: int | None = None
    step_id: str | None = None
    message: int | None = None  # its place in an imported list of messages


class Edge(NamedTuple):
    source: int
    kind: EdgeKind
    target: int
    grade: Grade = "observed"
    resource: str | None = None


@dataclass(frozen=True)
class Coverage:
    """How far the dependency layer can be trusted. `reason` says why a score is withheld, if `state` says that it is.

    `saturation` is the share of all pairs of steps that an edge joins. At 1 the layer only restates their order.
    """

    steps: int
    edges: int
    grades: dict[Grade, int]
    observed_fraction: float
    saturation: float
    edges_without_resource: int
    state: State
    reason: str | None

    @staticmethod
    def of(steps: int, edges: list[Edge], *, planned: bool = False) -> "Coverage":
        grades = Counter(edge.grade for edge in edges)
        pairs = len({(a, b) if a < b else (b, a) for a, _, b, _, _ in edges})
        saturation = pairs / (steps * (steps - 1) / 2) if edges else 0.0
        state: State = "no_score:low_coverage"
        if steps < 2:
            state, reason = "no_score:single_decision", "with fewer than two steps, nothing can depend on anything"
        elif planned:
            reason = "a plan only declares its dependencies: none has been observed"
        elif not edges:
            reason = "no step is known to depend on another"
        elif saturation >= SATURATED and steps >= FEWEST_TO_SATURATE:
            reason = "nearly every step depends on every earlier one, so a score would only restate their order"
        else:
            state, reason = "scored", None
        return Coverage(
            steps=steps,
            edges=len(edges),
            grades={grade: grades[grade] for grade in GRADES},
            observed_fraction=grades["observed"] / len(edges) if edges else 0.0,
            saturation=saturation,
            edges_without_resource=sum(edge.resource is None for edge in edges),
            state=state,
            reason=reason,
        )


class Graph:
    """`planned`: nothing has run, so no score is given. Edges of either layer may form loops."""

    def __init__(self, nodes: Iterable[Node], edges: Iterable[Edge] = (), *, planned: bool = False) -> None:
        self.nodes = list(nodes)
        self.edges = list(dict.fromkeys(edges))
        self.planned = planned
        self.position = {node.idx: position for position, node in enumerate(self.nodes)}
        if len(self.position) < len(self.nodes):
            [(idx, _)] = Counter(node.idx for node in self.nodes).most_common(1)
            raise ValueError(f"two nodes have the idx {idx!r}. Give each its own.")
        for source, kind, target, grade, _ in self.edges:
            if source not in self.position or target not in self.position:
                raise ValueError(f"the edge `{source!r} {kind} {target!r}` names a node that the graph lacks.")
            if kind not in ("emits", "handoff_to", "depends_on") or grade not in GRADES:
                raise ValueError(
                    f"the edge `{source!r} {kind} {target!r}` ({grade}) needs the kind emits, handoff_to or "
                    "depends_on, and the grade observed, declared or inferred."
                )
        for node in self.nodes:
            if node.parent is not None and node.parent not in self.position:
                raise ValueError(f"node {node.idx!r} has the parent {node.parent!r}, which the graph lacks.")

    def node(self, idx: int) -> Node:
        return self.nodes[self.position[idx]]

    @property
    def dependencies(self) -> list[Edge]:
        return [edge for edge in self.edges if edge.kind == "depends_on" and edge.source != edge.target]

    def followers(self) -> dict[int, int]:
        """By `idx`: how many other nodes can run after it, along execution edges."""
        return dict(zip(self.position, reach_counts(self._execution()), strict=True))

    def dependents(self) -> dict[int, int]:
        """By `idx`: how many other nodes depend on it, directly or not."""
        pairs = ((edge.target, edge.source) for edge in self.dependencies)
        return dict(zip(self.position, reach_counts(self._successors(pairs)), strict=True))

    def loops(self) -> list[list[int]]:
        """Each largest set of nodes that execution can go round, as `idx`s in the order of the nodes."""
        return [[self.nodes[position].idx for position in group] for group in loops(self._execution())]

    def coverage(self) -> Coverage:
        return Coverage.of(len(self.nodes), self.dependencies, planned=self.planned)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` takes."""
        return {
            "nodes": [node._asdict() | {"reads": [*node.reads], "writes": [*node.writes]} for node in self.nodes],
            "edges": [edge._asdict() for edge in self.edges],
        }

    def _execution(self) -> list[list[int]]:
        return self._successors((edge.source, edge.target) for edge in self.edges if edge.kind != "depends_on")

    def _successors(self, pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
        successors: list[list[int]] = [[] for _ in self.nodes]
        for start, end in pairs:
            successors[self.position[start]].append(self.position[end])
        return successors

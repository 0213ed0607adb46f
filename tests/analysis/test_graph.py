import json
import random

import pytest

from auditable_sdk.analysis import graph
from auditable_sdk.analysis.graph import Edge, Graph, Node


def graph_of(count, edges, **options):
    return Graph([Node(idx, "tool_call") for idx in range(count)], edges, **options)


def searched(successors, start):
    seen, pending = set(), [start]
    while pending:
        fresh = set(successors[pending.pop()]) - seen
        seen |= fresh
        pending += fresh
    return seen - {start}


@pytest.mark.parametrize("block", [1, 5, 8192])
def test_counts_equal_a_plain_search_on_random_graphs_with_loops(monkeypatch, block):
    monkeypatch.setattr(graph, "BLOCK", block)
    rng = random.Random(block)
    for _ in range(200):
        size = rng.randrange(25)
        successors = [[rng.randrange(size) for _ in range(rng.randrange(3))] for _ in range(size)]
        counted = [rng.random() < 0.8 for _ in range(size)]
        expected = [sum(counted[other] for other in searched(successors, start)) for start in range(size)]
        assert graph.reach_counts(successors, counted) == expected


def test_a_long_chain_needs_no_recursion():
    assert graph.reach_counts([[i + 1] for i in range(9999)] + [[]]) == list(range(9999, -1, -1))


def test_the_two_layers_are_counted_apart():
    nodes = [Node(idx, "decision") for idx in (30, 10, 20, 40)]
    flow = [Edge(30, "emits", 10), Edge(10, "handoff_to", 20), Edge(20, "handoff_to", 10), Edge(40, "handoff_to", 40)]
    graph = Graph(nodes, [*flow, Edge(40, "depends_on", 20, "declared", "price")])
    assert graph.followers() == {30: 2, 10: 1, 20: 1, 40: 0}
    assert graph.dependents() == {30: 0, 10: 0, 20: 1, 40: 0}
    assert graph.loops() == [[10, 20], [40]]
    assert json.loads(json.dumps(graph.to_dict())) == graph.to_dict()


def test_coverage_counts_edges_by_grade_and_pairs_once():
    edges = [Edge(1, "depends_on", 0, "observed", "a"), Edge(1, "depends_on", 0, "declared", "b")]
    coverage = graph_of(4, [*edges, *edges, Edge(2, "depends_on", 1, "inferred"), Edge(0, "emits", 3)]).coverage()
    assert coverage.grades == {"observed": 1, "declared": 1, "inferred": 1}
    assert (coverage.observed_fraction, coverage.saturation, coverage.edges_without_resource) == (1 / 3, 2 / 6, 1)
    assert (coverage.state, coverage.reason) == ("scored", None)


def everything(count):
    return [Edge(later, "depends_on", earlier) for later in range(count) for earlier in range(later)]


@pytest.mark.parametrize(
    ("graph", "state", "reason"),
    [
        (graph_of(0, []), "no_score:single_decision", "fewer than two"),
        (graph_of(1, [], planned=True), "no_score:single_decision", "fewer than two"),
        (graph_of(3, everything(2), planned=True), "no_score:low_coverage", "a plan"),
        (graph_of(3, [Edge(0, "handoff_to", 1)]), "no_score:low_coverage", "no step is known"),
        (graph_of(10, everything(10)), "no_score:low_coverage", "restate their order"),
    ],
)
def test_a_withheld_score_has_its_reason(graph, state, reason):
    assert graph.coverage().state == state
    assert reason in graph.coverage().reason


def test_a_small_run_is_not_called_saturated():
    assert graph_of(3, everything(3)).coverage().state == "scored"


@pytest.mark.parametrize(
    ("nodes", "edges", "cause"),
    [
        ([Node(1, "decision"), Node(1, "decision")], [], "two nodes have the idx 1"),
        ([Node(1, "decision")], [Edge(1, "emits", 2)], "`1 emits 2` names a node"),
        ([Node(1, "decision")], [Edge(1, "calls", 1)], "needs the kind"),
        ([Node(1, "decision", parent=0)], [], "node 1 has the parent 0"),
    ],
)
def test_a_malformed_graph_names_its_fault(nodes, edges, cause):
    with pytest.raises(ValueError, match=cause):
        Graph(nodes, edges)

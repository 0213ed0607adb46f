import random

import pytest

from auditable_sdk import analyze_plan
from auditable_sdk.analysis.plan import flow
from auditable_sdk.analysis.plan.model import RULES

BLIND, FLIP, SCOPE, BARRIER, HUMAN, ESCALATION, LOOP = RULES
PRICE = {"id": "price", "volatile": True}
REREAD = {"id": "price", "revalidates": True}


def plan(*nodes, **fields):
    return {"nodes": [{"idx": i, "agent": "a", "kind": "tool_call"} | node for i, node in enumerate(nodes)], **fields}


def found(rule, *nodes, **fields):
    return [(f.node, f.resource) for f in analyze_plan(plan(*nodes, **fields)).findings if f.rule == rule]


def made_by(producer, name="price", **flags):
    return {"id": name, "producer": producer, **flags}


PURCHASE = (
    {"kind": "tool_calls", "reads": [PRICE], "scope": ["price", "ledger", "vendor_db"]},
    {"kind": "decision", "reads": [made_by(0, volatile=True)], "control_preds": [0]},
    {"agent": "b", "reads": [made_by(0, volatile=True)], "writes": ["order"], "control_preds": [1]},
)


def test_a_careless_purchase_trips_the_four_data_lints():
    report = analyze_plan(plan(*PURCHASE))
    assert [(f.rule, f.node, f.resource, f.severity) for f in report.findings] == [
        (SCOPE, 0, "ledger", "warning"),
        (SCOPE, 0, "vendor_db", "warning"),
        (FLIP, 1, "price", "warning"),
        (BLIND, 2, "order", "warning"),
        (BARRIER, 2, "price", "warning"),
    ]
    assert (report.keystone, report.keystone_followers, report.risk) == (0, 2, None)
    assert "CWE-367" in report.findings[-1].cwe and "revalidates" in report.findings[-1].remedy


def test_only_a_read_in_the_writers_slice_counts():
    assert found(BLIND, {"reads": ["order"]}, {"writes": ["order"]}) == [(1, "order")]
    assert found(BLIND, {"reads": ["order"]}, {"depends_on": [0]}, {"reads": [made_by(1)], "writes": ["order"]}) == []


@pytest.mark.parametrize("flag", ["pinned", "revalidates"])
def test_a_pin_or_a_reread_steadies_a_decision(flag):
    assert (
        found(FLIP, {"reads": [PRICE]}, {"kind": "decision", "reads": [made_by(0, volatile=True, **{flag: True})]})
        == []
    )


def test_a_volatile_read_feeds_a_decision_directly_or_through_other_values():
    assert found(FLIP, {"kind": "decision", "reads": [PRICE]}) == [(0, "price")]
    assert found(FLIP, {"reads": [PRICE]}, {"kind": "decision", "reads": [made_by(0, "quote")]}) == [(0, "price")]
    assert found(FLIP, {"reads": [PRICE]}, {"kind": "decision"}) == []


def test_scope_must_strictly_exceed_what_was_read():
    assert found(SCOPE, {"reads": ["a"], "scope": ["a"]}) == []
    assert found(SCOPE, {"reads": ["a", "b"], "scope": ["a", "c"]}) == []
    assert found(SCOPE, {"reads": ["a"]}, {"depends_on": [0], "scope": ["a", "c", "c"]}) == [(1, "c")]


def test_a_barrier_must_stand_on_every_path():
    write = {"reads": [made_by(0, volatile=True)], "writes": ["order"]}
    assert found(BARRIER, {"reads": [PRICE]}, {"reads": [REREAD]}, write) == []
    assert found(BARRIER, {"reads": [PRICE]}, {"reads": [REREAD]}, write | {"control_preds": [0, 1]}) == [(2, "price")]
    assert found(BARRIER, {"reads": [REREAD]}, {"reads": [PRICE]}, {"depends_on": [1], "writes": ["x"]}) == [
        (2, "price")
    ]
    assert found(BARRIER, {"reads": [PRICE]}, {"depends_on": [0], "reads": [REREAD], "writes": ["x"]}) == []


def test_an_irreversible_action_needs_a_person_on_every_path():
    wire = {"writes": ["wire"], "irreversible": True}
    assert found(HUMAN, {}, wire) == [(1, "wire")]
    assert found(HUMAN, {"human_gate": True}, {}, wire) == found(HUMAN, wire | {"human_gate": True}) == []
    assert found(HUMAN, {}, {"human_gate": True}, wire | {"control_preds": [0, 1]}) == [(2, "wire")]
    assert found(HUMAN, wire | {"control_preds": [1]}, {"human_gate": True}) == [(0, "wire")]
    assert found(HUMAN, {"human_gate": True}, wire | {"entry": True}) == [(1, "wire")]


def test_a_handoff_must_not_widen_scope():
    low, high = {"agent": "low", "scope": ["faq"]}, {"agent": "high", "scope": ["faq", "bank"]}
    assert found(ESCALATION, low, high) == [(1, "bank")]
    assert found(ESCALATION, low, {"agent": "high"}, high) == [(1, "bank")]
    assert found(ESCALATION, low, {"agent": "x"}, agents={"x": {"scope": ["bank"]}}) == [(1, "bank")]
    assert found(ESCALATION, low, {"agent": None}, high) == [(2, "bank")]
    assert found(ESCALATION, low, {"agent": None, "human_gate": True}, high) == []
    assert found(ESCALATION, high, low, high) == []
    assert found(ESCALATION, low, high | {"human_gate": True}) == []
    assert found(ESCALATION, {"agent": "unknown"}, high) == []


def test_every_way_round_a_loop_needs_a_bound():
    assert found(LOOP, {"control_preds": [1]}, {}) == found(LOOP, {"control_preds": [0]}) == [(0, None)]
    assert found(LOOP, {"control_preds": [1]}, {"max_iterations": 3}) == []
    assert found(LOOP, {"control_preds": [1]}, {}, max_steps=10) == []
    assert found(LOOP, {"control_preds": [2], "max_iterations": 3}, {"control_preds": [0, 2]}, {}) == [(1, None)]


def test_the_keystone_is_the_node_that_most_follow():
    assert analyze_plan(plan({}, {"control_preds": []}, {}, {})).keystone == 1
    assert analyze_plan(plan({}, {"control_preds": []})).keystone is None
    assert analyze_plan({"nodes": []}).keystone is None


def test_coverage_says_what_is_missing_and_why_there_is_no_score():
    nodes = {"reads": [PRICE, {"id": "stock", "volatile": True}, {}]}, {"reads": [REREAD | {"producer": 0}]}
    coverage = analyze_plan(plan(*nodes, {"writes": ["", "order"]})).coverage
    assert coverage.grades == {"observed": 0, "declared": 1, "inferred": 0}
    assert (coverage.observed_fraction, coverage.saturation) == (0, pytest.approx(1 / 3))
    assert (coverage.reads_without_id, coverage.writes_without_id) == ([0], [2])
    assert coverage.barriers == {"price": [1], "stock": []}
    assert coverage.state == "no_score:low_coverage" and "declares" in coverage.reason
    assert analyze_plan(plan({})).coverage.state == "no_score:single_decision"


def test_names_that_only_look_alike_are_noted():
    report = analyze_plan(plan({"reads": ["caf\u00e9", "Order"], "writes": ["cafe\u0301", "order"]}, {"agent": "A"}))
    assert [f.resource for f in report.findings] == ["order"]
    assert [note.partition(" count")[0] for note in report.notes] == ["'Order' and 'order'", "'a' and 'A'"]


def test_findings_are_set_aside_by_node_by_plan_or_by_the_caller():
    first = PURCHASE[0] | {"suppress": [{"rule": SCOPE, "resource": "ledger", "reason": "shared role"}]}
    report = analyze_plan(plan(first, *PURCHASE[1:], suppress=[FLIP]), suppress=[f"{BLIND}:order", f"{BARRIER}:tax"])
    assert [(f.rule, f.resource) for f in report.findings] == [(SCOPE, "vendor_db"), (BARRIER, "price")]
    assert [(f.rule, f.justification) for f in report.suppressed] == [
        (SCOPE, "shared role"),
        (FLIP, None),
        (BLIND, None),
    ]


def test_a_long_chain_and_a_long_loop_need_no_recursion_and_name_few_reads_a_write():
    size = 3000
    nodes = [{"reads": [{"id": f"r{i}", "volatile": True}], "depends_on": [i - 1] * (i > 0)} for i in range(size)]
    nodes[0]["control_preds"] = [size - 1]
    nodes[-1]["writes"] = ["r0"]
    report = analyze_plan(plan(*nodes))
    assert [f.rule for f in report.findings] == [LOOP] + [BARRIER] * 21
    assert report.findings[-1].resource is None and report.keystone_followers == size - 1


def reachable(starts, onward, blocked=()):
    seen = [node for node in starts if node not in blocked]
    for node in seen:
        seen += [other for other in onward(node) if other not in seen and other not in blocked]
    return set(seen)


def by_the_definitions(nodes):
    """The path lints again, one search at a time."""
    everyone = range(len(nodes))

    def after(i):
        return [j for j in everyone if i in nodes[j]["control_preds"]]

    def rereaders(name):
        return {i for i in everyone if any(r["id"] == name and r["revalidates"] for r in nodes[i]["reads"])}

    for i, node in enumerate(nodes):
        behind = reachable([i], lambda j: [r["producer"] for r in nodes[j]["reads"] if r["producer"] is not None])
        reads = [(j, r) for j in behind for r in nodes[j]["reads"]]
        names = {r["id"] for _, r in reads}
        yield from ((BLIND, i, name) for name in node["writes"] if name not in names)
        yield from ((SCOPE, i, name) for name in set(node["scope"]) - names if set(node["scope"]) > names)
        for j, read in reads if node["writes"] else ():
            origin, barriers = j if read["producer"] is None else read["producer"], rereaders(read["id"])
            open_path = i in reachable([origin], after, barriers) or i not in reachable([origin], after)
            if read["volatile"] and not barriers & {i, j, origin} and open_path:
                yield BARRIER, i, read["id"]


@pytest.mark.parametrize("block", [1, 8192])
def test_random_plans_with_loops_agree_with_a_plain_search(monkeypatch, block):
    monkeypatch.setattr(flow, "BLOCK", block)
    rng, seen = random.Random(block), set()
    for _ in range(400):
        size = rng.randint(1, 9)
        nodes = [
            {
                "reads": [
                    made_by(rng.choice([None, *range(i)]), name, volatile=rng.random() < 0.6)
                    | {"revalidates": rng.random() < 0.3}
                    for name in rng.sample("abc", rng.randint(0, 2))
                ],
                "writes": rng.sample("abc", rng.randint(0, 1)),
                "scope": rng.sample("abc", rng.randint(0, 3)),
                "control_preds": rng.sample(range(size), rng.randint(0, min(size, 2))),
            }
            for i in range(size)
        ]
        ours = [(f.rule, f.node, f.resource) for f in analyze_plan(plan(*nodes), suppress=[LOOP]).findings]
        assert sorted(ours) == sorted(set(by_the_definitions(nodes))), nodes
        seen.update(rule for rule, _, _ in ours)
    assert seen == {BLIND, SCOPE, BARRIER}

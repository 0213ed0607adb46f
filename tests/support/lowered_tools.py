"""Tools for the lowering tests. Lowering runs none of them."""

import auditable_sdk as audit
from auditable_sdk import analyze_plan
from auditable_sdk.integrations.lowering import lower

BUDGET = "plan-budget/{team}"


def never(*_):
    raise AssertionError("lowering ran the user's code")


@audit.source(BUDGET)
def get_budget(team: str) -> dict:
    """Read a budget."""
    return never()


@audit.gate(reads={"b": "plan-budget/{centre}"}, writes=["plan-budget/{centre}"], policy=never, compensate=never)
def gated_pay(centre: str) -> str:
    """Pay."""
    return never()


@audit.tool(writes=[BUDGET])
def bare_pay(team: str) -> str:
    """Pay."""
    return never()


def findings(value):
    return sorted((f.rule, f.name) for f in analyze_plan(lower(value)).findings)


def named(value, rule):
    return [name for found, name in findings(value) if found == rule]


def edges(value):
    nodes = lower(value)["nodes"]
    return {(nodes[pred]["name"], node["name"]) for node in nodes for pred in node["control_preds"]}

"""The tools that the framework examples share: a budget, a gated payment, and a cut that comes between them."""

import json
import re
from typing import Any

import auditable_sdk as audit

budgets = {"ops": 5000}


@audit.source("budget/{team}")
def get_budget(team: str) -> dict[str, int]:
    """Say how much a team has left to spend."""
    return {"remaining": budgets.get(team, 0)}


@audit.tool(writes=["budget/{team}"])
def cut_budget(team: str, amount: int) -> None:
    budgets[team] -= amount


def within_budget(state: dict[str, dict[str, int]], action: audit.Action) -> tuple[bool, str]:
    left = state["budget"]["remaining"]
    return left >= action.args["amount"], f"{left} left"


@audit.gate(reads={"budget": "budget/{team}"}, writes=["budget/{team}"], policy=within_budget)
def pay(team: str, invoice: str, amount: int) -> str:
    """Pay an amount towards an invoice, from a team's budget."""
    budgets[team] -= amount
    return f"paid {amount} towards {invoice}"


def finance_cuts_the_budget() -> None:
    """Someone else's doing, so it is a run of its own."""
    with audit.run(agent="finance"):
        cut_budget("ops", 3800)


def next_move(results: list[str]) -> tuple[str, str | None, dict[str, Any]]:
    """A scripted model: from the tool results so far, what it says and which tool it calls with what."""
    payment = {"team": "ops", "invoice": "4471", "amount": 2000}
    if not results:
        return "First, the budget.", "get_budget", {"team": "ops"}
    print("the model reads:", results[-1])
    if len(results) == 1:
        finance_cuts_the_budget()  # while the model thinks
        return "There is enough.", "pay", payment
    if left := re.search(r"not run: (\d+) left", results[-1]):
        return "The budget has dropped, so I will pay a part.", "pay", payment | {"amount": int(left[1])}
    return f"Done: {results[-1]}.", None, {}


def show_the_record() -> None:
    """Print the latest run that called `pay`: its steps, and what each depended on."""
    steps = """
        select s.kind, s.name, s.status, (
            select json_group_array(distinct o.name || coalesce(' (' || d.resource || ')', ''))
            from dependencies d join steps o on o.step_id = d.depends_on
            where d.step_id = s.step_id and o.run_id = s.run_id
        ) as rests_on
        from steps s where run_id = (select run_id from actions order by seq desc limit 1) order by started_at"""
    for row in audit.query(steps):
        rests_on = ", ".join(sorted(json.loads(row["rests_on"])))
        print(f"{row['kind']:<10}{row['name']:<14}{row['status']:<9}{rests_on}".rstrip())

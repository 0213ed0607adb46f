"""Commands that read the ledger: sql, runs and show."""

import json
from typing import Any

import click

from auditable_ledger import reader
from auditable_ledger.directory import Directory

from .._config.settings import catch_up
from .._recovery.review_queue import standing
from ..analysis.run_queries import LISTING
from ..report.checks import last_failure
from ..report.endings import ending
from . import output
from .common import BadInput, existing_ledger

_ACTION = """action_id, step_id, run_id, gate, key, status, verdict, reason, blind, shadow, cost, args, result, error,
    decision_id, started_at, changed_at, watch_until, approved_by, approved_until, rejected"""
_RUN = "run_id, runs.agent, runs.started_at, runs.status, runs.ended_at, runs.error"
_RUNS = f"""SELECT {_RUN}, steps, actions FROM ({LISTING}) AS listed JOIN runs USING (run_id)
ORDER BY runs.started_at DESC, runs.seq DESC"""
_JSON_COLUMNS = "args", "result", "body", "detail", "states"


def ledger_to_show() -> Directory:
    """Up to date, and with a warning if its last check failed."""
    directory = existing_ledger().directory
    catch_up()
    if failure := last_failure(directory):
        output.echo(f"Warning: {output.text(failure)} `auditable verify` checks again.", err=True)
    return directory


def _erased(seq: str) -> str:
    return f"""(SELECT json_extract(body, '$.payload') IS NOT NULL AND p.seq IS NULL
        FROM records AS e LEFT JOIN payloads AS p USING (seq) WHERE e.seq = {seq}) AS erased"""


def _marked(row: dict[str, Any]) -> dict[str, Any]:
    """`erased` is there only when it is true."""
    return row | {"erased": True} if row.pop("erased") else row


def _actions(where: str, value: str) -> list[dict[str, Any]]:
    """`standing` is there only when it says more than `status`."""
    found = select(f"SELECT {_ACTION}, {_erased('intent_seq')} FROM actions WHERE {where}", value)
    for row in found:
        if (word := standing(row)) != row["status"]:
            row["standing"] = word
        del row["rejected"]
    return [_marked(row) for row in found]


def select(sql: str, *params: object) -> list[dict[str, Any]]:
    found = list(reader.rows(existing_ledger().directory, sql, params))
    for row in found:
        row.update({name: json.loads(row[name]) for name in _JSON_COLUMNS if row.get(name)})
    return found


@click.command()
@click.argument("query")
@click.option(
    "-p", "--param", "params", type=(str, str), multiple=True, metavar="NAME VALUE", help="A value for :NAME."
)
@output.json_option
def sql(query: str, params: tuple[tuple[str, str], ...], as_json: bool) -> None:
    """Run one read-only SQL statement."""
    output.rows(reader.rows(ledger_to_show(), query, dict(params)), as_json)


@click.command()
@click.option("--limit", type=click.IntRange(min=1), help="Show only the newest N.", metavar="N")
@output.json_option
def runs(limit: int | None, as_json: bool) -> None:
    """List runs, newest first."""
    directory = ledger_to_show()
    found = reader.rows(directory, _RUNS, [None, limit or -1])
    if as_json:
        output.json_rows(found)
        return
    with reader.reading(directory) as query:
        columns = "run_id", "agent", "started_at", "steps", "actions"
        rows = ({name: run[name] for name in columns} | {"status": ending(query, run) or "unknown"} for run in found)
        output.table(rows, "No runs yet.")


@click.command()
@click.argument("id")
@output.json_option
def show(id: str, as_json: bool) -> None:
    """Show a run, an action, a step or a record.

    ID is its id, an action's key, or a record's seq.
    """
    ledger_to_show()
    found = _action(id) or _run(id) or _step(id) or _record(id)
    if found is None:
        raise BadInput(f"no run, action, step or record is called {output.text(id)}. `auditable runs` lists runs.")
    if as_json:
        output.as_json(found)
        return
    tables = {name: value for name, value in found.items() if name in _TABLES}
    hidden = {*tables, "standing"}
    output.fields({name: _status(found) if name == "status" else found[name] for name in found if name not in hidden})
    for name, rows in tables.items():
        if rows:
            output.echo(f"\n{name}")
            output.table({column: _cell(row, column) for column in _TABLES[name]} for row in rows)


_TABLES = {
    "steps": ("step_id", "started_at", "kind", "name", "status", "args"),
    "actions": ("action_id", "gate", "key", "status", "verdict", "reason"),
    "touches": ("resource", "mode", "grade"),
    "dependencies": ("depends_on", "name", "resource", "grade"),
    "reviews": ("opened_at", "decision", "decided_by", "reason"),
}


def _status(row: dict[str, Any]) -> Any:
    return row.get("standing", row["status"])


def _cell(row: dict[str, Any], column: str) -> Any:
    value = _status(row) if column == "status" else row[column]
    if value is None and row.get("erased") and column in ("args", "reason"):
        return "[erased]"
    if not isinstance(value, dict | list):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def _steps(where: str, value: str) -> list[dict[str, Any]]:
    sql = f"SELECT *, {_erased('steps.seq')} FROM steps WHERE {where} ORDER BY started_at NULLS FIRST, step_id"
    found = select(sql, value)
    return [_marked(row) for row in found]


def _links(step_id: str) -> dict[str, Any]:
    named = "SELECT d.*, (SELECT name FROM step_rows WHERE step_id = d.depends_on) AS name FROM dependencies AS d"
    return {
        "touches": select("SELECT resource, mode, grade FROM touches WHERE step_id = ? ORDER BY 1, 2, at", step_id),
        "dependencies": select(f"{named} WHERE d.step_id = ?", step_id),
    }


def action_view(action: dict[str, Any]) -> dict[str, Any]:
    """Add what the agent saw, and what was true before and after."""
    id = action["action_id"]
    for column in "intent_seq", "outcome_seq":
        for row in select(
            f"SELECT states FROM payloads, actions AS a WHERE action_id = ? AND payloads.seq = a.{column}", id
        ):
            for moment, values in (row["states"] or {}).items():
                if moment != "late":
                    action[moment] = {alias: value["json"] for alias, value in values.items()}
    return action


def _action(id: str) -> dict[str, Any] | None:
    found = _actions("action_id = ?", id)
    if not found and not select("SELECT 1 FROM runs WHERE run_id = ?", id):
        found = _actions("key = ? ORDER BY seq DESC LIMIT 1", id)
    if not found:
        return None
    action = action_view(found[0])
    reviews = "SELECT reason, opened_at, decided_by, decision, decided_at, note FROM reviews WHERE action_id = ?"
    return {
        "type": "action",
        **action,
        **_links(action["step_id"]),
        "steps": _steps("step_id IN (SELECT step_id FROM step_rows WHERE action_id = ?)", action["action_id"]),
        "reviews": select(f"{reviews} ORDER BY seq", action["action_id"]),
    }


def _run(id: str) -> dict[str, Any] | None:
    found = select(f"SELECT {_RUN} FROM runs WHERE run_id = ?", id)
    if not found:
        return None
    # A call outside any run gives its id to its run, and is the more useful thing to show.
    step = _step(id)
    row = found[0]
    if row["status"] == "error" and not step:
        with reader.reading(existing_ledger().directory) as query:
            row["standing"] = ending(query, row)
    actions = _actions("run_id = ? ORDER BY seq", id)
    run = {"type": "run", **row, "steps": _steps("run_id = ?", id), "actions": actions}
    return run | step if step else run


def _step(id: str) -> dict[str, Any] | None:
    found = _steps("step_id = ?", id)
    return {"type": "step", **found[0], **_links(id)} if found else None


def _record(id: str) -> dict[str, Any] | None:
    by_seq = id.isascii() and id.isdigit() and len(id) < 19
    found = select(
        f"""SELECT r.*, detail, args, result, states, {_erased("r.seq")}
        FROM records AS r LEFT JOIN payloads USING (seq)
        WHERE {"r.seq" if by_seq else "record_id"} = ?""",
        int(id) if by_seq else id.lower(),
    )
    return {"type": "record", **_marked(found[0])} if found else None


COMMANDS = [sql, runs, show]

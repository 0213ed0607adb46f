"""Commands that look back: blame and backtest."""

import contextlib
import dataclasses
import sys
from typing import Any

import click

from auditable_ledger import queries, reader

from .._config.settings import query
from .._recovery.replay import backtest as retry
from .._recovery.statuses import standings
from .._tracing.resources import storable
from ..analysis.blame import blame as trace
from . import output
from .common import BadInput, existing_ledger, import_modules, ledger_to_show, parsed_time


@click.command()
@click.argument("resource")
@click.option("--since", metavar="TIME", help="Count reads from this time on: ISO 8601, in UTC by default, or 2d.")
@click.option("--until", metavar="TIME", help="Count reads before this time.")
@click.option("--inferred", is_flag=True, help="Also assume that a run's later steps rest on its earlier ones.")
@output.json_option
def blame(resource: str, since: str | None, until: str | None, inferred: bool, as_json: bool) -> None:
    """List every step and action that rested on RESOURCE, across runs and through writes.

    A final * covers every resource that starts with the rest.
    """
    window = {
        name: parsed_time(text, f"--{name}") for name, text in (("since", since), ("until", until)) if text is not None
    }
    with reader.reading(ledger_to_show()) as select:
        found = trace(select, storable(resource), **window, inferred=inferred)
        shown = standings(select, (blamed.action_id for blamed in found))
    if as_json:
        output.json_rows(map(dataclasses.asdict, found))
        return
    columns = "started_at", "step_id", "run_id", "name", "key", "status", "cost", "how"
    rows = ({name: getattr(b, name) for name in columns} | {"status": shown.get(b.action_id, b.status)} for b in found)
    output.table(rows, f"Nothing read {output.text(resource)}.")
    if found:
        actions = [blamed for blamed in found if blamed.action_id]
        committed = sum(blamed.status == "committed" for blamed in actions)
        runs = len({blamed.run_id for blamed in found})
        output.echo(f"\nSteps: {len(found)}. Runs: {runs}. Actions: {len(actions)}, of which committed: {committed}.")
        if not inferred:
            output.echo("Add --inferred for whatever came later in those runs, with no recorded link.")


@click.command()
@click.argument("target", metavar="MODULE:POLICY")
@click.option("--gate", metavar="NAME", help="Judge only this gate's actions.")
@output.json_option
def backtest(target: str, gate: str | None, as_json: bool) -> None:
    """List the verdicts that another policy would have changed, from the recorded states."""
    module, _, name = target.rpartition(":")
    if not (module and name):
        raise BadInput("name the policy as MODULE:POLICY, as in payments:within_budget.")
    policy: Any = import_modules([module])[0]
    for part in name.split("."):
        policy = getattr(policy, part, None)
    if not callable(policy):
        raise BadInput(f"{module} has no function called {name}.")
    existing_ledger()
    gates = [row["gate"] for row in query(queries.actions.GATES)]
    if gate is not None and gate not in gates:
        raise BadInput(f"no action went through {gate}. The gates are: {', '.join(gates)}.")
    with contextlib.redirect_stdout(sys.stderr):
        report = retry(policy, gate)
    if as_json:
        output.json_rows(map(dataclasses.asdict, report.changed))
    else:
        output.table(map(dataclasses.asdict, report.changed), "No verdict would change.")
        output.echo(f"\nJudged: {report.judged}. Would change: {len(report.changed)}.")
    for name in sorted({retrial.gate for retrial in report.not_judged}):
        missed = [retrial for retrial in report.not_judged if retrial.gate == name]
        output.say(f"Not judged: {len(missed)} of {name}. The first because {missed[0].reason}", err=True)
    if report.not_judged and (gate or not report.judged):
        raise SystemExit(1)


COMMANDS = [blame, backtest]

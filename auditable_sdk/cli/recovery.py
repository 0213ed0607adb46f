"""The sweep command."""

import contextlib
import dataclasses
import sys

import click

from ..gate.sweep import sweep as run_sweep
from . import output
from .common import existing_ledger, import_module


@click.command()
@click.argument("modules", metavar="MODULE...", nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Judge only: reverse nothing and record nothing.")
@click.option(
    "--max-compensations",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    help="Past this many reversals, open reviews instead.",
)
@output.json_option
def sweep(modules: tuple[str, ...], dry_run: bool, max_compensations: int, as_json: bool) -> None:
    """Judge watched actions on live state, and reverse those that no longer stand.

    MODULE defines the gates and sources: a dotted name, or the path of a .py file.
    """
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is not part of our data
        for name in modules:
            import_module(name)
        existing_ledger()
        results = run_sweep(dry_run=dry_run, max_compensations=max_compensations)
    if as_json:
        output.json_rows(map(dataclasses.asdict, results))
    else:
        columns = "action_id", "gate", "verdict", "status"
        table = ({name: getattr(r, name) for name in columns} | {"reason": r.error or r.reason} for r in results)
        output.table(table, "No action is watched or unsettled.")
    if any(result.error for result in results):
        raise SystemExit(1)

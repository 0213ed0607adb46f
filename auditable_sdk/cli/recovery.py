"""The sweep command, once or as a watcher."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable

import click

from auditable_ledger import clock
from auditable_ledger.errors import Busy

from .._gate.errors import LedgerUnavailable
from .._gate.runner import Runner
from .._recovery.sweep import Results, SweepResult, one_pass
from . import output
from .common import BadInput, existing_ledger, import_modules, parsed_duration, sleep, stopped_by_signal

Pass = Callable[[Callable[[], bool], Results], list[SweepResult]]


@click.command()
@click.argument("modules", metavar="MODULE...", nargs=-1, required=True)
@click.option("--every", metavar="DURATION", help="Sweep again after each such pause, until SIGTERM or Ctrl-C.")
@click.option("--dry-run", is_flag=True, help="Judge only: reverse nothing and record nothing.")
@click.option("--run-approved", is_flag=True, help="Also carry out held calls that a person has approved.")
@click.option(
    "--max-compensations",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    help="Past this many reversals in a pass, open reviews instead.",
)
@output.json_option
def sweep(
    modules: tuple[str, ...],
    every: str | None,
    dry_run: bool,
    run_approved: bool,
    max_compensations: int,
    as_json: bool,
) -> None:
    """Judge watched actions on live state, and reverse those that no longer stand.

    MODULE defines the gates and sources: a dotted name, or the path of a .py file.
    """
    pause = None if every is None else parsed_duration(every, "--every")
    if pause == 0:
        raise BadInput("--every must be longer than zero, as in --every 60s.")
    import_modules(modules)
    # One runner, so that async callbacks keep one event loop from pass to pass.
    with contextlib.closing(Runner()) as runner:

        def sweep_once(should_stop: Callable[[], bool], so_far: Results) -> list[SweepResult]:
            with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is not part of our data
                return runner.drive(one_pass(runner, dry_run, max_compensations, run_approved, should_stop, so_far))

        if pause is not None:
            _watch(sweep_once, pause, as_json)
            return
        existing_ledger()
        results = sweep_once(stopped_by_signal(), Results())
    if as_json:
        output.json_rows(map(dataclasses.asdict, results))
    else:
        columns = "action_id", "gate", "verdict", "status"
        table = ({name: getattr(r, name) for name in columns} | {"reason": r.error or r.reason} for r in results)
        output.table(table, "No action is watched or unsettled.")
    if any(result.error for result in results):
        raise SystemExit(1)


def _watch(sweep_once: Pass, pause: float, as_json: bool) -> None:
    """Prints a line for an action only when its lot changes, so that weeks of passes stay readable."""
    stopped = stopped_by_signal()
    known: dict[str, tuple[str, str, str | None]] = {}
    outage = None
    output.echo(f"Sweeping every {pause:g} s. Only changes are printed.", err=True)
    while not stopped():
        results, trouble = Results(), None
        try:
            existing_ledger()
            sweep_once(stopped, results)
        except (LedgerUnavailable, Busy, BadInput) as error:
            trouble = str(error)
        before, found = known, results.oldest_first()
        known = (before if trouble else {}) | {r.action_id: (r.verdict, r.status, r.error) for r in found}
        for result in found:
            if known[result.action_id] != before.get(result.action_id, ("ALLOW", "committed", None)):
                _print_change(result, as_json)
        if outage != (outage := trouble):
            output.say(f"{clock.now()} {trouble or 'the ledger is available'}", err=True)
        sleep(pause, stopped)


def _print_change(result: SweepResult, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"at": clock.now(), **dataclasses.asdict(result)}))
    else:
        words = clock.now(), result.action_id, result.gate, result.verdict, result.status, result.error or result.reason
        output.echo(" ".join(map(output.text, words)))


COMMANDS = [sweep]

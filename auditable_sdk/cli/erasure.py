"""The command that erases."""

from datetime import datetime

import click
import msgspec

from auditable_ledger import queries, reader
from auditable_ledger.ipc.protocol import Erased

from .. import evidence
from . import output
from .common import BadInput, existing_ledger, login, parsed_time

_RUNS_NAMED = 10


@click.command()
@click.option("--run", "runs", multiple=True, metavar="ID", help="Erase this run, and its actions in any run.")
@click.option("--resource", "resources", multiple=True, help="Erase what touched it. A final * matches any ending.")
@click.option("--text", "texts", multiple=True, help="Erase each step and action that holds this text, in any case.")
@click.option("--before", metavar="TIME", help="Erase what ended before then: ISO 8601, in UTC by default, or 90d.")
@click.option("--force", is_flag=True, help="Erase unsettled and watched actions too.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("--by", metavar="NAME", help="Who erases. It stays in the record. Default: your login name.")
@output.json_option
def erase(
    runs: tuple[str, ...],
    resources: tuple[str, ...],
    texts: tuple[str, ...],
    before: str | None,
    force: bool,
    dry_run: bool,
    by: str | None,
    as_json: bool,
) -> None:
    """Remove payloads for good. The chain still verifies, and keys stay spent.

    Each of --run, --resource and --text can be repeated. What any one option selects is erased.
    """
    cutoff = None if before is None else datetime.fromisoformat(parsed_time(before, "--before"))
    directory = existing_ledger().directory
    aside = directory.replaced
    if not (by := by or login()):
        raise BadInput("you have no login name here. Give --by NAME.")
    try:
        report = evidence.erase(
            by=by, run=runs, resource=resources, text=texts, before=cutoff, force=force, dry_run=dry_run
        )
    except LookupError as error:
        raise BadInput(" ".join([str(error), *map(_stays, _signed([*resources, *texts]))])) from None
    except ValueError as error:
        raise BadInput(error) from None
    kept = _signed([*resources, *texts])
    if as_json:
        output.as_json(msgspec.to_builtins(report) | {"dry_run": dry_run, "in_run_names": kept})
        return
    _describe(report, dry_run)
    if directory.store and report.payloads and not dry_run:
        output.echo("Each other host cleans its directory when its ledger process next runs.")
        output.echo("PostgreSQL's WAL, its archives, backups and logs may still hold the text.")
    if any(aside.glob("*/*")):
        fate = "would be deleted too" if report.payloads else "were not searched: delete them yourself"
        output.say(f"The databases in {aside} {fate}.")
    for name in kept:
        output.say(_stays(name))


def _signed(names: list[str]) -> list[str]:
    """Those that are part of a name in a record's body, where no erasure reaches. No server's log gets to see them."""
    found: set[str] = set()
    directory = existing_ledger().directory
    for row in reader.rows(directory, queries.records.SIGNED_NAMES) if names and directory.has_tables() else ():
        text = f"{row['name'] or ''} {row['agent'] or ''}".lower()
        found.update(name for name in names if name.lower() in text)
    return [name for name in names if name in found]


def _stays(name: str) -> str:
    return f"{name} is in the name of a run, an agent or a step. Those are signed, and stay."


def _describe(report: Erased, dry_run: bool) -> None:
    if not report.payloads:
        output.echo("Nothing is left to erase there.")
        return
    counts = f"Payloads: {report.payloads}. Runs: {report.runs}. Actions: {report.actions}."
    output.echo(f"Would erase. {counts}" if dry_run else f"Erased, as record {report.seq} says. {counts}")
    for found in report.unsettled:
        output.say(f"{'Needs --force' if dry_run else 'Forced'}: {found.what}, {found.state}.")
    if report.entangled:
        count = len(report.entangled)
        output.echo(f"Open actions that read what these wrote: {count}. If one fails, a sweep asks a person.")
    if names := report.partly_erased_runs:
        listed = ", ".join(names[:_RUNS_NAMED]) + (", ..." if len(names) > _RUNS_NAMED else "")
        output.say(f"These runs keep steps that did not touch it: {listed}. See --run and --text.")


COMMANDS = [erase]

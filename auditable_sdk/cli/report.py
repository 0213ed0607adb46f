"""The `report` command."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from . import output
from .common import BadInput, bad_input, existing_ledger, file_outside, writing

if TYPE_CHECKING:
    from ..report.audit import AuditReport

_FORMATS = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
    ".txt": "text",
}
_WIDEST = 120


@click.command()
@click.argument("run", required=False)
@click.option(
    "-o",
    "--output",
    "path",
    type=click.Path(dir_okay=False, allow_dash=True),
    metavar="FILE",
    help="Write to a file, in the format that its name ends in: .md, .json, .html or .txt.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "markdown", "json", "html"], case_sensitive=False),
    help="The format, whatever the file is called.",
)
@click.option(
    "--verify",
    type=click.Choice(["ledger", "run", "none"], case_sensitive=False),
    help="What to verify. Default: the whole of a small ledger, and the run's own records in a large one.",
)
@output.json_option
def report(
    run: str | None, path: str | None, form: str | None, verify: Literal["ledger", "run", "none"] | None, as_json: bool
) -> None:
    """Report on a RUN: the verdict, what to do, and the evidence.

    With no RUN, it takes the latest run that has an action, or else the latest run. Exits 1 if verification fails.
    """
    from ..report.audit import build

    path = None if path == "-" else path
    form = _format(path, form, as_json)
    directory = existing_ledger().directory
    target = None if path is None else file_outside(directory, path)
    with bad_input(LookupError):
        made = build(run, verify=verify)
    if path is None and form == "text":
        output.echo(_rendered(made, form, min(shutil.get_terminal_size().columns, _WIDEST)).rstrip("\n"))
    elif path is None or target is None:
        with click.open_file(path or "-", "wb") as file:
            file.write(_rendered(made, form).encode())
    else:
        with writing(path):
            directory.publish(target, _rendered(made, form).encode(), 0o600, replace=True)
        output.say(f"Wrote {path}. Run {made.run_id}: {made.verdict}. {made.headline}")
    if made.integrity.ok is False:
        raise SystemExit(1)


def _format(path: str | None, form: str | None, as_json: bool) -> str:
    if as_json and form not in (None, "json"):
        raise BadInput(f"--json and --format {form} disagree. Give one.")
    if as_json or form or path is None:
        return "json" if as_json else form or "text"
    if (by_name := _FORMATS.get(Path(path).suffix.lower())) is None:
        raise BadInput(f"{path} names no format. End it in .md, .json, .html or .txt, or pass --format.")
    return by_name


def _rendered(made: "AuditReport", form: str, width: int = _WIDEST) -> str:
    from ..report.audit.markdown import markdown
    from ..report.audit.page import page
    from ..report.audit.terminal import terminal

    if form == "json":
        return json.dumps(made.to_dict(), indent=2) + "\n"
    return markdown(made) if form == "markdown" else page(made) if form == "html" else terminal(made, width)


COMMANDS = [report]

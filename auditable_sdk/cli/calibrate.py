"""The calibrate command."""

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from ..analysis.decoding import decoded
from . import output
from .common import BadInput, bad_input, existing_ledger, writing
from .objects import import_object

if TYPE_CHECKING:
    from ..auditors.calibration import Calibration


@click.command()
@click.argument("labels", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "--auditors",
    metavar="MODULE:OBJECT",
    help="A Composite with which to assess each run's gated calls. Default: use the reports that the runs recorded.",
)
@click.option("--folds", type=click.IntRange(2, 20), default=5, metavar="N", help="For cross-validation. Default: 5.")
@click.option("-o", "--output", "file", type=click.Path(dir_okay=False), help="Save the fit, for Composite to load.")
@output.json_option
def calibrate(labels: str, auditors: str | None, folds: int, file: str | None, as_json: bool) -> None:
    """Fit the auditors' composite score to your own labelled runs.

    LABELS is CSV, JSON or JSON Lines, with run_id, failed and, optionally, group.
    """
    from ..auditors.composite import Composite, calibrated_on
    from ..auditors.labels import parse_labels
    from ..auditors.spans import Auditor

    if file and os.path.exists(file) and os.path.samefile(file, labels):
        raise BadInput("the output would overwrite the labels. Name another file.")
    try:
        with open(labels, "rb") as stream:
            labelled = parse_labels(decoded(stream))
    except (ValueError, OSError) as error:
        raise BadInput(f"{labels}: {error}") from None
    existing_ledger()
    found = import_object(auditors, "payments:checks") if auditors else Composite()
    if not isinstance(found, Composite | Auditor):
        raise BadInput(f"{auditors} is a {type(found).__name__}. Name a Composite or an auditor.")
    with bad_input(ValueError, LookupError), contextlib.redirect_stdout(sys.stderr):
        fitted, unscored = calibrated_on(found if isinstance(found, Composite) else Composite(found), labelled, folds)
    if unscored:
        output.say(f"Left out, with nothing to score: {len(unscored)}, such as {unscored[0]}.", err=True)
    if file:
        with writing(file):
            Path(file).write_bytes(msgspec.json.format(msgspec.json.encode(fitted)) + b"\n")
    if as_json:
        output.as_json(msgspec.to_builtins(fitted))
    else:
        _describe(fitted)
        output.say(f"Saved. Load it with Composite(..., calibration={file!r})." if file else _UNSAVED)


_UNSAVED = "Nothing was saved. Add -o FILE to keep this fit."


def _describe(fitted: "Calibration") -> None:
    low, high = fitted.brier_interval
    weights = ", ".join(f"{span} {weight:+.2f}" for span, weight in fitted.weights.items())
    output.echo(f"Runs: {fitted.runs}, of which failed: {fitted.failed}. Log odds: {fitted.intercept:+.2f}, {weights}.")
    output.echo(
        f"Brier score, {fitted.folds}-fold: {fitted.brier:.3f} (95%: {low:.3f} to {high:.3f}). Lower is better."
    )
    output.echo(
        f"The base rate scores {fitted.brier_of_base_rate:.3f}, and no calibration {fitted.brier_uncalibrated:.3f}."
    )
    if high >= fitted.brier_of_base_rate:
        output.echo("On these runs the auditors do not clearly predict failure better than the base rate.")
    output.echo(f"\nReliability, held out. The mean gap is {fitted.calibration_error:.3f}.")
    output.table(
        {
            "score": f"{row.low:.1f} to {row.high:.1f}",
            "runs": row.runs,
            "predicted": f"{row.predicted:.2f}",
            "failed": f"{row.observed:.2f}",
            "95%": f"{row.interval[0]:.2f} to {row.interval[1]:.2f}",
        }
        for row in fitted.reliability
    )
    output.echo()


COMMANDS = [calibrate]

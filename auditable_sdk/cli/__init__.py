"""The `auditable` command: thin shells over the API."""

import click

from ..capture.settings import configure
from . import hindsight, integrity, reading, recovery, review, sidecar
from .common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--dir",
    type=click.Path(file_okay=False),
    help="The ledger's directory. Default: AUDITABLE_DIR, or else .auditable.",
)
@click.version_option(package_name="auditable-sdk")
def main(dir: str | None) -> None:
    """Read, check and sweep an auditable ledger.

    Exit status: 0 fine, 1 a check failed, 2 bad usage or input.
    """
    if dir is not None:
        configure(dir=dir)


for _command in (
    reading.sql,
    reading.runs,
    reading.show,
    integrity.verify,
    integrity.key,
    integrity.checkpoint,
    recovery.sweep,
    review.review,
    review.quarantine,
    hindsight.blame,
    hindsight.backtest,
    sidecar.ledger,
):
    main.add_command(_command)

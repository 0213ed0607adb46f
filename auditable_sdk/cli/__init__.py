"""The `auditable` command: thin shells over the API."""

import importlib
import pkgutil

import click

from .._config.settings import configure
from .common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--dir",
    type=click.Path(file_okay=False),
    help="The ledger's directory. Default: AUDITABLE_DIR, or else .auditable at the project's root.",
)
@click.version_option(package_name="auditable-sdk")
def main(dir: str | None) -> None:
    """Read, check and sweep an auditable ledger.

    Exit status: 0 fine, 1 a check failed, 2 bad usage or input.
    """
    if dir is not None:
        configure(dir=dir)


# A module of this package adds commands by listing them in `COMMANDS`.
for _module in pkgutil.iter_modules(__path__):
    for _command in getattr(importlib.import_module(f".{_module.name}", __name__), "COMMANDS", ()):
        main.add_command(_command)

"""Run the command inside the test's process, which is far quicker than starting Python."""

import json

from click.testing import CliRunner

from auditable_sdk.cli import main


def run(*args, exit=0, **options):
    """Returns its output and its errors, together."""
    done = CliRunner().invoke(main, [*map(str, args)], catch_exceptions=False, **options)
    assert done.exit_code == exit, done.output
    return done.stdout if "--json" in args and done.stdout else done.output


def run_json(*args, **options):
    return json.loads(run(*args, "--json", **options))

"""The nine command: the nine-dimension verdict on a file of signals, or on a recorded run."""

import json
from importlib import resources
from typing import Any, BinaryIO

import click

from . import output
from .common import BadInput, bad_input, ledger_to_show

_MOST_BYTES = 16 << 20
_VERDICTS = "OK", "WATCH", "ALERT", "BLOCK"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"it gives {key} twice, with different values")
    return found


def _session(name: str, data: bytes) -> tuple[Any, str | None]:
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{name} is over 16 MiB. Split the session.")
    try:
        found = json.loads(data, object_pairs_hook=_unique)  # from bytes, it tells UTF-8 from UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f'{name} cannot be read: {error}. It must be JSON in UTF-8, as {{"steps": [...]}}.') from None
    if not isinstance(found, dict):
        return found, None
    session_id = found.get("session_id", found.get("sessionId"))
    return found.get("steps"), None if session_id is None else str(session_id)


@click.command()
@click.argument("file", type=click.File("rb"), required=False)
@click.option("--run", metavar="ID", help="Derive the signals from this recorded run.")
@click.option("--example", type=click.Choice(_VERDICTS, case_sensitive=False), help="Audit a built-in scenario.")
@click.option("--signals", is_flag=True, help="Print the signals as a FILE holds them, and no verdict.")
@click.option("--fail-on", type=click.Choice(_VERDICTS[1:], case_sensitive=False), help="Exit 1 at this or worse.")
@output.json_option
def nine(
    file: BinaryIO | None, run: str | None, example: str | None, signals: bool, fail_on: str | None, as_json: bool
) -> None:
    """Judge a session on nine dimensions: OK, WATCH, ALERT or BLOCK.

    FILE is JSON: {"steps": [signals, ...]}, or just the list.
    """
    from ..auditors import nine as auditor
    from ..auditors.nine.recorded import audit_derived

    if [file, run, example].count(None) != 2:
        raise BadInput("give one of FILE, --run ID and --example VERDICT.")
    with bad_input(ValueError, LookupError, RecursionError):
        if run is not None:
            ledger_to_show()
            steps, session_id = auditor.run_signals(run), run or None
        elif file:
            steps, session_id = _session(getattr(file, "name", "the input"), file.read(_MOST_BYTES + 1))
        else:
            scenario = resources.files(auditor) / "scenarios" / f"{example}.json".lower()
            steps, session_id = _session(scenario.name, scenario.read_bytes())
        found = (auditor.audit_session if run is None else audit_derived)(steps, session_id)
        if signals or as_json:
            output.as_json({"session_id": session_id, "steps": steps} if signals else found)
        else:
            _print(found)
    if fail_on and _VERDICTS.index(found["verdict"]) >= _VERDICTS.index(fail_on):
        raise SystemExit(1)


def _print(found: dict[str, Any]) -> None:
    columns = {"step": "step", "state": "vector_str", "idx": "idx", "text": "text", "meaning": "semantic"}
    output.table({title: state.get(name) for title, name in columns.items()} for state in found["trajectory"])
    output.echo(f"\n{found['verdict']}")
    for line in *found["reasons"], *found["actions"]:
        output.echo(f"  {line}")


COMMANDS = [nine]

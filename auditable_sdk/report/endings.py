"""How a run stands, in the words that the console, the report and the commands share."""

from collections.abc import Mapping
from typing import Any

from auditable_ledger.reader import Query

from .._gate import errors

_REFUSALS = tuple(
    f"{name}:" for name, cls in vars(errors).items() if isinstance(cls, type) and issubclass(cls, errors.ActionRefused)
)
# A condition on `runs`. Where a lone call was refused, the run has no `error`, and its last record says so.
CRASHED = f"""status = 'error' AND coalesce(substr(error, 1, instr(error, ':')), '') NOT IN {_REFUSALS} AND NOT EXISTS (
    SELECT 1 FROM records WHERE seq = runs.status_seq AND json_extract(body, '$.step.status') = 'refused')"""


def ending(query: Query, run: Mapping[str, Any]) -> str | None:
    """The status in a row of `runs`. An error is `refused` if a gate's refusal ended the run, or else `crashed`."""
    status: str | None = run["status"]
    if status != "error":
        return status
    crashed = list(query(f"SELECT 1 FROM runs WHERE run_id = ? AND {CRASHED}", [run["run_id"]]))
    return "crashed" if crashed else "refused"

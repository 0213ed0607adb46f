"""What a model is told when a gate does not run its tool.

Ask the ledger what happened inside a framework's step.
"""

import contextlib
from typing import Any

from auditable_ledger import reader
from auditable_ledger.errors import LedgerError

from .._config import settings
from .._context import RUN_SCOPE
from .._gate.errors import ActionInDoubt, ActionRefused, AlreadyDone, ReviewRequired
from .._tracing.hosted import Hosted
from .._values.encode import capture

_INSIDE = """WITH RECURSIVE later AS MATERIALIZED (
    SELECT step_id, parent_id FROM step_rows WHERE run_id = :run AND started_at >= :since
), inside (step_id) AS (
    SELECT step_id FROM step_rows WHERE step_id = :step
    UNION SELECT later.step_id FROM later JOIN inside ON later.parent_id = inside.step_id
)
SELECT s.step_id, s.action_id, a.status, t.resource, t.grade, t.at, p.result, p.detail
FROM inside JOIN step_rows AS s USING (step_id)
LEFT JOIN actions AS a ON a.action_id = s.action_id
LEFT JOIN touches AS t ON t.step_id = s.step_id AND t.mode = 'read' AND t.scope = :scope
LEFT JOIN payloads AS p ON p.seq = t.seq AND t.grade = 'observed' ORDER BY s.seq, t.resource, t.at"""


def current_rows(sql: str, params: Any) -> list[dict[str, Any]]:
    client = settings.client()
    client.flush()
    return list(reader.rows(client.directory, sql, params))


def recorded_inside(step: Hosted) -> list[dict[str, Any]]:
    """The step and those inside it, each with its action and its reads. Raises if the ledger cannot say."""
    return current_rows(_INSIDE, {"run": step.outer.run, "since": step.started_at, "step": step.id, "scope": RUN_SCOPE})


def left_in_doubt(step: Hosted) -> str | None:
    """The id of an action inside the step that is in doubt, if the ledger can say."""
    with contextlib.suppress(LedgerError):
        rows = recorded_inside(step) if step.has_calls_inside else []
        return next((row["action_id"] for row in rows if row["status"] == "in_doubt"), None)
    return None


def explain(error: ActionRefused | ActionInDoubt | AlreadyDone) -> str:
    error = getattr(error, "doubt", None) or error
    if isinstance(error, AlreadyDone):
        text = f"This call has already run, as action {error.action_id}. Do not make it again."
        if error.result is None:
            return f"{text} Its result is no longer available."
        return f"{text} Only part of its result was kept: {str(capture(error.result).json, 'utf-8')}"
    text = str(error).rstrip(". ") + "."
    if isinstance(error, ActionInDoubt):
        return f"{text} Do not try it another way: action {error.action_id} must be settled first."
    if isinstance(error, ReviewRequired):
        return f"{text} It is held for a person as action {error.action_id}. Once approved, the same call will run."
    return text

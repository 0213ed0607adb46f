"""What a step read, for a cache that would serve its result again. `scope` is that of the reads which count."""

from typing import Any

from .. import reader
from ..directory import Directory

_INSIDE = """WITH RECURSIVE later AS MATERIALIZED (
    SELECT step_id, parent_id FROM step_rows WHERE run_id = :run AND started_at >= :since
), inside (step_id) AS (
    SELECT step_id FROM step_rows WHERE step_id = :step
    UNION SELECT later.step_id FROM later JOIN inside ON later.parent_id = inside.step_id
)
SELECT s.step_id, s.action_id, t.resource, t.grade, t.at, p.result, p.detail
FROM inside JOIN step_rows AS s USING (step_id)
LEFT JOIN touches AS t ON t.step_id = s.step_id AND t.mode = 'read' AND t.scope = :scope
LEFT JOIN payloads AS p ON p.seq = t.seq AND t.grade = 'observed' ORDER BY s.seq, t.resource, t.at"""
_NEWER = "SELECT 1 FROM touches WHERE run_id = ? AND resource = ? AND grade = ? AND at > ? AND scope = ? LIMIT 1"


def inside(directory: Directory, run: str, step: str, since: str, scope: str) -> list[dict[str, Any]]:
    """The step, which began at `since`, and those inside it: each with its action, and a row for each read."""
    return list(reader.rows(directory, _INSIDE, {"run": run, "since": since, "step": step, "scope": scope}))


def has_newer(directory: Directory, run: str, resource: str, grade: str, at: str, scope: str) -> bool:
    return bool(list(reader.rows(directory, _NEWER, (run, resource, grade, at, scope))))

"""Everything that rested on a resource: the steps that read it, and all that followed from them.

This follows what was recorded. It cannot see a value that an agent carried in its
context from one tool to the next, unless a decision step lies between or it is asked to assume so.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from auditable_ledger.reader import Query

from .._tracing.resources import name_range

_END = "\U0010ffff"


@dataclass(frozen=True)
class Blamed:
    """`via` is the step through which the resource reached this one, and `hops` how many lie between."""

    step_id: str
    run_id: str
    started_at: str | None
    kind: str
    name: str | None
    action_id: str | None
    key: str | None
    status: str
    cost: float | None
    hops: int
    via: str | None
    how: str


def blame(query: Query, resource: str, since: str = "", until: str = _END, *, inferred: bool = False) -> list[Blamed]:
    """`since` and `until` bound the reads of the resource, not what followed. A final `*` matches any ending."""
    reads = query(
        """SELECT step_id, resource FROM touches
        WHERE resource BETWEEN ? AND ? AND mode = 'read' AND at >= ? AND at < ? ORDER BY at, resource, step_id""",
        [*name_range(resource), since, until],
    )
    graph = _Graph(query, inferred)
    pending: deque[tuple[str, int, str | None, str]] = deque(
        (r["step_id"], 0, None, f"read {r['resource']}") for r in reads
    )
    found: dict[str, Blamed] = {}
    while pending:
        step_id, hops, via, how = pending.popleft()
        if step_id not in found and (step := graph.step(step_id)):
            shown = {name: step[name] for name in Blamed.__annotations__ if name in step}
            found[step_id] = Blamed(**shown, hops=hops, via=via, how=how)
            pending.extend(
                (later, hops + 1, step_id, why) for later, why in graph.followers(step) if later not in found
            )
    return sorted(found.values(), key=lambda blamed: blamed.started_at or "")


class _Graph:
    def __init__(self, query: Query, inferred: bool) -> None:
        self._query = query
        self._inferred = inferred
        self._within_runs: dict[str, dict[str, list[tuple[str, str]]]] = {}
        self._inferred_from: dict[str, str] = {}

    def step(self, step_id: str) -> dict[str, Any] | None:
        sql = """SELECT s.step_id, s.run_id, s.started_at, s.kind, s.name, s.parent_id, a.action_id, a.key, a.cost,
                coalesce(a.status, s.status) AS status
            FROM step_rows AS s LEFT JOIN actions AS a ON a.action_id = s.action_id AND a.step_id = s.step_id
            WHERE s.step_id = ?"""
        return next(iter(list(self._query(sql, [step_id]))), None)

    def followers(self, step: dict[str, Any]) -> Iterator[tuple[str, str]]:
        yield from self._within(step["run_id"]).get(step["step_id"], [])
        if step["parent_id"]:
            yield step["parent_id"], "called a step that rested on it"
        for row in self._query(_READERS, {"step": step["step_id"], "end": _END}):
            yield row["step_id"], f"read {row['resource']}"
        started_at, covered = step["started_at"] or "", self._inferred_from.get(step["run_id"], _END)
        if started_at < covered:
            self._inferred_from[step["run_id"]] = started_at
            # A model decides with its run's earlier results before it, so a decision always counts.
            sql = """SELECT step_id FROM step_rows WHERE run_id = ? AND started_at > ? AND started_at <= ?
                AND (? = 1 OR kind = 'decision') ORDER BY step_id"""
            for row in self._query(sql, [step["run_id"], started_at, covered, self._inferred]):
                yield row["step_id"], "came later in the same run (inferred)"

    def _within(self, run_id: str) -> dict[str, list[tuple[str, str]]]:
        """The links that never leave a run, by the step that they start from."""
        if run_id not in self._within_runs:
            links = self._within_runs[run_id] = {}
            for row in self._query(_LINKS, {"run": run_id}):
                links.setdefault(row["earlier"], []).append((row["later"], row["how"]))
        return self._within_runs[run_id]


# Who read what this step wrote, before anyone else replaced it. A call that failed may not have written.
_READERS = """SELECT r.step_id, r.resource FROM touches AS w CROSS JOIN touches AS r
WHERE w.step_id = :step AND w.mode = 'write' AND r.resource = w.resource AND r.mode = 'read' AND r.at > w.at
    AND r.at <= coalesce((
        SELECT at FROM touches AS n WHERE resource = w.resource AND mode = 'write' AND at > w.at
            AND scope IS NOT 'merge'
            AND (SELECT status FROM step_rows WHERE step_id = n.step_id) = 'ok' ORDER BY at LIMIT 1
    ), :end) ORDER BY w.resource, w.at, r.at, r.step_id"""

_LINKS = """SELECT e.depends_on AS earlier, e.step_id AS later,
    iif(e.resource = '', 'followed from it', 'rested on its read of ' || e.resource) AS how
FROM step_rows AS s JOIN edges AS e USING (step_id) WHERE s.run_id = :run
UNION ALL
SELECT decision_id, step_id, 'followed that decision' FROM actions WHERE run_id = :run AND decision_id IS NOT NULL
UNION ALL
SELECT s.parent_id, s.step_id, 'was called after its read' FROM step_rows AS s
WHERE s.run_id = :run AND EXISTS (
    SELECT 1 FROM touches WHERE step_id = s.parent_id AND +mode = 'read' AND at <= s.started_at
)"""

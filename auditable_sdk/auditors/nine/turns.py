"""Read a recorded run as turns: a decision, and the calls that followed it.

Only what was recorded by `until` counts, so the same moment gives the same turns on any later day.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from auditable_ledger import clock, queries
from auditable_ledger.reader import Query
from auditable_ledger.tlog.record import Change, decode_body

_COUNTED = "decision", "tool_call", "retrieval", "fallback", "compensation", "handoff"
_BASELINE_RECORDS = 2000
_BASELINE_CALLS = 3


@dataclass
class Event:
    """A recorded step. `judged` and `outcome` are what its first and last records say of its action."""

    id: str
    kind: str
    name: str
    status: str
    result: Any  # of a decision or a retrieval
    judged: Change | None
    outcome: Change | None
    rejected: bool
    seconds: float | None
    usual_seconds: float | None
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)

    @property
    def answer(self) -> str | None:
        """A model's reply, if it is text that asks for no tool."""
        reply = self.result if self.kind == "decision" and isinstance(self.result, dict) else {}
        content = reply.get("content")
        return content if isinstance(content, str) and content.strip() and not reply.get("tool_calls") else None


def turns_of(query: Query, run_id: str, until: str = clock.END_OF_TIME, without: str = "") -> list[list[Event]]:
    """`without` is an action whose own steps are left out."""
    params = {"run": run_id, "until": until, "without": without}
    usual = _usual_seconds(query, run_id)
    events: dict[str, Event] = {}
    turns: list[list[Event]] = []
    open_turns: dict[str | None, list[Event]] = {}
    for row in query(queries.steps.UNTIL, params):
        if row["kind"] not in _COUNTED:
            continue
        event = events[row["step_id"]] = _event(row, until, usual)
        if event.kind not in ("decision", "compensation") and row["agent"] in open_turns:
            open_turns[row["agent"]].append(event)
            continue
        turns.append([event])
        if event.answer:  # it stands alone, so that what comes next cannot cover for it
            open_turns.pop(row["agent"], None)
        elif event.kind == "decision":
            open_turns[row["agent"]] = turns[-1]
    for row in query(queries.resources.EVIDENCE_UNTIL, params):
        if row["step_id"] in events:
            event = events[row["step_id"]]
            (event.reads if row["mode"] == "read" else event.writes).add(row["resource"])
    return turns


def _event(row: dict[str, Any], until: str, usual: dict[tuple[str, ...], float]) -> Event:
    ended = row["ended_at"] is not None and row["ended_at"] <= until
    is_gated = row["action_id"] is not None and row["kind"] == "tool_call"
    try:
        result = json.loads(row["result"]) if ended and row["result"] else None
    except (ValueError, RecursionError):
        result = None
    return Event(
        id=row["step_id"],
        kind=row["kind"],
        name=row["name"],
        status=row["status"] if ended else "running",
        result=result,
        judged=decode_body(row["first"]).action if is_gated else None,
        outcome=decode_body(row["last"]).action if is_gated and ended else None,
        rejected=bool(row["rejected"]),
        seconds=clock.seconds_between(row["started_at"], row["ended_at"]) if ended and row["status"] == "ok" else None,
        usual_seconds=usual.get((row["kind"], row["name"], row["model"])),
    )


def _usual_seconds(query: Query, run_id: str) -> dict[tuple[str, ...], float]:
    taken = defaultdict(list)
    for row in query(queries.steps.JUST_BEFORE, {"run": run_id, "records": _BASELINE_RECORDS}):
        taken[row["kind"], row["name"], row["model"]].append(clock.seconds_between(row["started_at"], row["ended_at"]))
    return {name: median(times) for name, times in taken.items() if len(times) >= _BASELINE_CALLS}

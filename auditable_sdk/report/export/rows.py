"""A record as one flat row, and rows as JSON Lines or CSV."""

from msgspec import Raw

from auditable_ledger import queries
from auditable_ledger.queries import Row, first
from auditable_ledger.reader import Query

from .records import Stored

COLUMNS = (
    *("seq", "at", "kind", "run_id", "agent"),
    *("step_id", "parent_id", "step_kind", "name", "model", "status", "started_at"),
    *("action_id", "gate", "action_status", "verdict", "blind", "shadow", "review", "by"),
    *("facts", "erased", "record_id"),
)
PAYLOAD_COLUMNS = "key", "reason", "cost", "note", "basis", "error", "reads", "writes", "args", "result", "states"


def row_of(query: Query, record: Stored, payloads: bool) -> Row:
    body, step, change = record.body, record.body.step, record.body.action
    row: Row = dict.fromkeys(COLUMNS)
    row.update(seq=body.seq, at=body.at, kind=body.kind, run_id=body.run, agent=body.agent)
    row.update(facts=body.facts, erased=record.erased, record_id=record.record_id)
    if step:
        row.update(step_id=step.id, status=step.status)
        if step.name is None:  # it only ends the step
            if (begun := first(query, queries.steps.BRIEF, step.id)).get("name") is not None:
                row.update({name: begun[name] for name in ("parent_id", "name", "model", "started_at", "action_id")})
                row.update(step_kind=begun["kind"], agent=begun["agent"] if body.agent is None else body.agent)
        else:
            row.update(parent_id=step.parent, step_kind=step.kind, name=step.name, model=step.model)
            row.update(started_at=step.started_at, action_id=step.action)
    elif record.detail.touches:
        row.update(step_id=record.detail.touches[0].step)
    if change and body.kind == "settled":  # the gate's bookkeeping: nothing happened to the action
        row.update(action_id=change.id)
    elif change:
        row.update(action_id=change.id, action_status=change.status, verdict=change.verdict)
        row.update(gate=gate_of(query, record), review=change.review, by=change.by)
        if body.kind == "action":
            row.update(blind=change.blind, shadow=change.shadow)
    return row | _payload(record) if payloads else row


def gate_of(query: Query, record: Stored) -> str | None:
    change = record.body.action
    return (change.gate or first(query, queries.actions.BRIEF, change.id).get("gate")) if change else None


def _resources(record: Stored, mode: str) -> list[str]:
    return list(dict.fromkeys(touch.resource for touch in record.detail.touches if touch.mode == mode))


def _payload(record: Stored) -> Row:
    detail = record.detail
    row: Row = {name: getattr(detail, name) for name in ("key", "reason", "cost", "note", "basis", "error")}
    row.update(key=detail.key or detail.resource)
    row.update(reads=_resources(record, "read") or None, writes=_resources(record, "write") or None)
    # Passed on as stored, so that no number loses a digit.
    return row | {name: Raw(text) if (text := getattr(record, name)) else None for name in PAYLOAD_COLUMNS[-3:]}

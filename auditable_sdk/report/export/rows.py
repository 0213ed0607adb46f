"""A record as one flat row, and rows as JSON Lines or CSV."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from msgspec import Raw

from auditable_ledger.reader import Query
from auditable_ledger.tlog.record import encode

from .records import Stored, first

Row = dict[str, Any]

COLUMNS = (
    *("seq", "at", "kind", "run_id", "agent"),
    *("step_id", "parent_id", "step_kind", "name", "model", "status", "started_at"),
    *("action_id", "gate", "action_status", "verdict", "blind", "shadow", "review", "by"),
    *("facts", "erased", "record_id"),
)
PAYLOAD_COLUMNS = "key", "reason", "cost", "note", "basis", "error", "reads", "writes", "args", "result", "states"

_LONGEST_CELL = 32_000  # UTF-16 units. Excel holds 32,767, and spills the rest into cells of its own.
_CUT = "...[cut]"
# What a terminal would obey, and what some readers take for the end of a line.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile("[\t\r\n']|[\\s\ufeff\u200b]*[-=+@#\uff1d\uff0b\uff0d\uff20]")
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NUMBER_OR_DATE = re.compile(rf"true|false|(?=\D*\d)(?:[-+\d\s.,:/%$€£¥()e]|[ap]m|(?:{_MONTH})[a-z]{{0,6}}+)++", re.I)


def row_of(query: Query, record: Stored, payloads: bool) -> Row:
    body, step, change = record.body, record.body.step, record.body.action
    row: Row = dict.fromkeys(COLUMNS)
    row.update(seq=body.seq, at=body.at, kind=body.kind, run_id=body.run, agent=body.agent)
    row.update(facts=body.facts, erased=record.erased, record_id=record.record_id)
    if step:
        row.update(step_id=step.id, status=step.status)
        if step.name is None:  # it only ends the step
            sql = """SELECT parent_id, kind AS step_kind, name, model, started_at, action_id,
                coalesce(?, agent) AS agent FROM step_rows WHERE step_id = ? AND name IS NOT NULL"""
            row.update(first(query, sql, body.agent, step.id))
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
    sql = "SELECT gate FROM actions WHERE action_id = ?"
    return (change.gate or first(query, sql, change.id).get("gate")) if change else None


def _resources(record: Stored, mode: str) -> list[str]:
    return list(dict.fromkeys(touch.resource for touch in record.detail.touches if touch.mode == mode))


def _payload(record: Stored) -> Row:
    detail = record.detail
    row: Row = {name: getattr(detail, name) for name in ("key", "reason", "cost", "note", "basis", "error")}
    row.update(key=detail.key or detail.resource)
    row.update(reads=_resources(record, "read") or None, writes=_resources(record, "write") or None)
    # Passed on as stored, so that no number loses a digit.
    return row | {name: Raw(text) if (text := getattr(record, name)) else None for name in PAYLOAD_COLUMNS[-3:]}


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(_escaped(encode(row).decode()) + "\n" for row in rows).encode()


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = _escaped(value if isinstance(value, str) else encode(value).decode())
    if len(text) > _LONGEST_CELL // 2 and len(units := text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
        text = units[: 2 * _LONGEST_CELL].decode("utf-16-le", "ignore") + _CUT
    return "'" + text if _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text.strip()) else text


def csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    """An apostrophe goes before any text that a spreadsheet would run, or turn into a number or a date."""
    lines = io.StringIO()
    csv.writer(lines).writerows(map(_cell, row) for row in rows)
    return lines.getvalue().encode()

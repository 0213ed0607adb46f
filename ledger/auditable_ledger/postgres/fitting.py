"""Names as PostgreSQL can hold them: its text has no zero byte, and an index entry has under 2,704 bytes. No I/O.

Only the derived tables are touched by this. Records and payloads are JSON, and are stored as they are.
"""

from hashlib import sha256
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from ..tlog.record import NUL_SHOWN, Record

LONGEST_NAME = 850  # in bytes, since an index has at most three
_INDEXED = frozenset(
    {"id", "run", "step", "parent", "action", "resource", "depends_on", "key_digest", "args_digest", "started_at"}
)

T = TypeVar("T")


def fit(name: str) -> str:
    if len(name) <= LONGEST_NAME // 4 and "\0" not in name:
        return name
    name = name.replace("\0", NUL_SHOWN)
    if len(data := name.encode()) <= LONGEST_NAME:
        return name
    return f"{data[: LONGEST_NAME - 40].decode(errors='ignore')}[cut:{sha256(data).hexdigest()[:32]}]"


def fitted(record: Record) -> Record:
    text = record.text + (record.payload.detail if record.payload else "")
    if len(text) <= LONGEST_NAME and text.isascii() and "\\u0000" not in text:
        return record
    fitting = replace(record, body=_fitted(record.body, ""), detail=_fitted(record.detail, ""))
    if record.detail and fitting.detail and record.detail.resource:  # cut, a quarantine would no longer match
        fitting.detail.resource = _fitted(record.detail.resource, "")
    if record.body.kind in ("quarantine", "release"):
        fitting.body.facts = {"by": _fitted(str((record.body.facts or {}).get("by")), "")}
    return fitting


def _fitted(value: T, field: str) -> T:
    found: object = value
    if isinstance(value, str):
        found = fit(value) if field in _INDEXED else value.replace("\0", NUL_SHOWN)
    elif isinstance(value, msgspec.Struct):
        found = replace(value, **{name: _fitted(getattr(value, name), name) for name in value.__struct_fields__})
    elif isinstance(value, list) and field in ("touches", "edges"):
        found = [_fitted(item, "") for item in value]
    return found  # type: ignore[return-value]

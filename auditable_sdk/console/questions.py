"""Run a person's SQL, or verify the ledger, in a process of its own: see `confined`."""

import dataclasses
from typing import Any

from auditable_ledger import queries
from auditable_ledger.directory import Directory
from auditable_ledger.errors import VerificationError
from auditable_ledger.tlog.note import BadNote, VerifierKey

from .._config import settings
from ..integrations import confined
from ..integrations.confined import Json


def _rows(request: Json, directory: Directory) -> Json:
    """Stops at `rows` or `characters`, and says so with `more`. A cell is cut after `cell` characters."""
    settings.client().close()  # from here on, this process holds nothing that can write
    columns: list[str] = []
    rows: list[list[Any]] = []
    room, longest = request["characters"], request["cell"]
    with confined.reading(directory if directory.has_tables() else None, is_users_sql=True) as query:
        for row in query(request["sql"], ()):
            cells = [_cell(value, longest) for value in row.values()]
            room -= sum(len(str(cell)) + 1 for cell in cells)
            if len(rows) == request["rows"] or room < 0:
                return {"columns": list(row), "rows": rows, "more": True}
            columns = list(row)
            rows.append(cells)
        if not rows:
            on_postgres = bool(directory.store) and directory.has_tables()
            columns = queries.columns(query, request["sql"], (), on_postgres=on_postgres)
    return {"columns": columns, "rows": rows, "more": False}


def _cell(value: Any, longest: int) -> Any:
    value = value[:longest].hex() if isinstance(value, bytes) else value
    return value[:longest] + "...[cut]" if isinstance(value, str) and len(value) > longest else value


def _verified(request: Json, directory: Directory) -> Json:
    from auditable_ledger.audit.verify import verify

    try:
        key = VerifierKey.parse(request["key"]) if request["key"] else None
    except BadNote as error:
        raise ValueError(f"the key is not usable: {error}. `auditable key` prints one.") from None
    try:
        return {"ok": True, **dataclasses.asdict(verify(directory, key=key, earlier=request["checkpoints"]))}
    except VerificationError as error:
        return {"ok": False, "seq": error.seq, "cause": error.cause}


if __name__ == "__main__":
    confined.answer(lambda request, directory: (_rows if "sql" in request else _verified)(request, directory))

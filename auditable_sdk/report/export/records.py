"""Read records a page at a time, so that memory stays flat and no read stays open while a receiver is slow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from auditable_ledger import queries
from auditable_ledger.errors import LedgerError
from auditable_ledger.queries import Row, first
from auditable_ledger.reader import Query
from auditable_ledger.tlog.record import Detail, StoredBody, decode_body, decode_detail

from .cursor import Cursor, Position
from .errors import BadSetting

_PAGE_RECORDS = 500
_PAGE_CHARACTERS = 2 << 20


@dataclass(frozen=True)
class Stored:
    """A record. `args`, `result` and `states` are JSON texts. Once it is `erased`, only its body is left."""

    record_id: str
    body: StoredBody
    detail: Detail
    args: str | None
    result: str | None
    states: str | None
    erased: bool


class Sink(Protocol):
    def deliver(self, query: Query, page: list[Stored], position: Position) -> Position:
        """Return, with the position to save, only once the page has arrived. The last page of a pass is empty."""


def _stored(row: Row) -> Stored:
    try:
        body, detail = decode_body(row["body"]), decode_detail(row["detail"] or "{}")
    except (ValueError, TypeError) as error:
        raise LedgerError(f"record {row['seq']} cannot be read ({error}). Try `auditable verify`.") from None
    erased = body.payload is not None and row["detail"] is None
    return Stored(row["record_id"], body, detail, row["args"], row["result"], row["states"], erased)


def record_at(query: Query, seq: int) -> Stored:
    if row := first(query, queries.records.PAGE, seq - 1, seq, None, 1):
        return _stored(row)
    raise LedgerError(f"record {seq} is missing. Try `auditable verify`.")


def _page(query: Query, after: int, last: int, run: str | None) -> Iterator[Stored]:
    weight = 0
    for row in query(queries.records.PAGE, [after, last, run, _PAGE_RECORDS]):
        yield _stored(row)
        weight += sum(len(row[name] or "") for name in ("detail", "args", "result", "states"))
        if weight > _PAGE_CHARACTERS:
            return


def export(query: Query, sink: Sink, cursor: Cursor, run: str | None, stopped: Callable[[], bool]) -> None:
    """Deliver what lies between the cursor and the ledger's present end."""
    start = cursor.position
    here = first(query, queries.records.ID_AT, start.seq).get("record_id")
    if here != start.record_id:
        raise BadSetting(
            f"the export stopped at a record {start.seq} that this ledger does not hold: it is another ledger, or an "
            f"older copy was restored. To export it from the start, delete {cursor.path or 'the output'}."
        )
    end = first(query, queries.records.LAST)
    while end and not stopped():
        page = list(_page(query, cursor.position.seq, end["seq"], run))
        reached = {"seq": page[-1].body.seq, "record_id": page[-1].record_id} if page else end
        cursor.move(sink.deliver(query, page, replace(cursor.position, **reached)))
        if not page:
            return

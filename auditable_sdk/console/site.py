"""What the pages share: the ledger, the templates, and the thread on which the user's sources run."""

import concurrent.futures
import contextlib
import contextvars
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse

from auditable_ledger import clock, reader
from auditable_ledger.errors import LedgerError
from auditable_ledger.schema.tables import RARE, WAITING

from .._config import settings
from .._recovery.review_queue import UNASKED
from ..integrations import confined
from ..report.checks import last_failure
from . import display
from .guard import Keys

T = TypeVar("T")
Row = dict[str, Any]

PAGE = 50
LAST_SEQ = 2**62
SEQS = "SELECT CAST(value AS BIGINT) FROM json_each({})"  # those in a parameter, which is a JSON list
_QUESTIONS_AT_ONCE = 3

_EPOCH = f"""SELECT (SELECT count(*) FROM records WHERE {RARE} AND kind = 'erasure') AS erasures,
    (SELECT count(*) FROM actions WHERE {WAITING} AND status = 'approved' AND approved_until <= ?) AS expired"""


class Epoch(NamedTuple):
    """What can outdate any page, with no new record of what it shows. It is read before the page's own data."""

    erasures: int | None = None
    expired: int | None = None


_UNKNOWN = Epoch()
epoch = contextvars.ContextVar("epoch", default=_UNKNOWN)


class Site:
    """`seconds` is the time allowed for a query, and for the user's sources to answer."""

    def __init__(self, sources: concurrent.futures.Executor, seconds: float) -> None:
        self.keys = Keys()
        self.seconds = seconds
        self.directory = settings.client().directory
        self._sources = sources
        self._templates = display.environment()
        self._queries, self._checks = anyio.Semaphore(_QUESTIONS_AT_ONCE), anyio.Semaphore(1)
        self._lock = threading.Lock()
        self._open: list[int] = []
        self._seen: Row = {"seq": -1, "record_id": None}

    @contextlib.contextmanager
    def reading(self, seconds: float | None = None) -> Iterator[reader.Query]:
        with reader.reading(self.directory if self.directory.has_tables() else None, seconds) as query:
            yield query

    def rows(self, sql: str, params: reader.Params = ()) -> list[Row]:
        with self.reading() as query:
            return list(query(sql, params))

    def one(self, what: str, sql: str, *params: object) -> Row:
        for row in self.rows(sql, params):
            return row
        raise HTTPException(404, f"This ledger has no {what}.")

    def epoch(self) -> Epoch:
        try:
            return Epoch(**self.rows(_EPOCH, [clock.now()])[0])
        except (LedgerError, OSError):  # the page will say why, if it needs the ledger
            return _UNKNOWN

    def waiting(self) -> list[Row]:
        """The `seq` and `action_id` of all that waits for a person, oldest first."""
        sql = f"""SELECT seq, action_id FROM reviews WHERE seq IN ({SEQS.format("?")}) AND decision IS NULL
            UNION ALL SELECT seq, action_id FROM actions WHERE {UNASKED} ORDER BY 1"""
        return self.rows(sql, [json.dumps(self.open_reviews())])

    def warning(self) -> str:
        failure = last_failure(self.directory)
        return str(display.visible(f"{failure} Trust nothing here until a check passes.")) if failure else ""

    def open_reviews(self) -> list[int]:
        """Each one's `seq`, oldest first. No index finds them, so the table is read once and then followed."""
        with self._lock, self.reading() as query:
            if not list(query("SELECT 1 FROM records WHERE seq = :seq AND record_id = :record_id", self._seen)):
                self._open, self._seen = [], {"seq": -1, "record_id": None}  # it is new, or was restored
            last = list(query("SELECT seq, record_id FROM records ORDER BY seq DESC LIMIT 1", ()))
            found = query(
                f"""SELECT seq FROM reviews WHERE seq IN ({SEQS.format("?")}) AND decision IS NULL
                UNION SELECT seq FROM reviews WHERE seq > ? AND decision IS NULL ORDER BY 1""",
                [json.dumps(self._open), self._seen["seq"]],
            )
            self._open, self._seen = [row["seq"] for row in found], last[0] if last else self._seen
            return self._open

    def newest(self) -> str:
        """Changes with every record."""
        return str(self.rows("SELECT max(seq) AS seq FROM records")[0]["seq"])

    def with_sources(self, work: Callable[[], T]) -> T:
        """Raises TimeoutError if `work` could not start in time, and StillWorking if it has not ended."""
        future = self._sources.submit(work)
        if concurrent.futures.wait([future], self.seconds).done:
            return future.result()
        raise (TimeoutError if future.cancel() else StillWorking)

    async def ask(self, request: Row, seconds: float | None = None) -> Row:
        """See `questions.py`. Raises ValueError, with a message for the person."""
        async with self._queries if "sql" in request else self._checks:
            return await confined.ask(f"{__package__}.questions", request, self.directory, seconds or self.seconds)

    def render(self, template: str, status: int = 200, *, waiting: int | None = None, **values: Any) -> HTMLResponse:
        shared = {
            "csrf": self.keys.form,
            "root": f"/{self.keys.place}/",
            "directory": self.directory.shown,
            "has_ledger": self.directory.has_tables(),
            "waiting": len(self.waiting()) if waiting is None else waiting,
            "warning": self.warning(),
            "epoch": epoch.get(),
        }
        return HTMLResponse(self._templates.get_template(template).render(shared | values), status)


class StillWorking(TimeoutError):
    pass


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def text(request: Request, name: str) -> str:
    return request.query_params.get(name, "")


def number(request: Request, name: str, default: int) -> int:
    given = text(request, name)
    if given and not (given.isascii() and given.isdigit() and len(given) < 19):
        raise HTTPException(400, f"In this address, {name} must be a whole number.")
    return int(given) if given else default

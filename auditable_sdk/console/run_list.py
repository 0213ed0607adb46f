"""Runs, newest first, with search and filters."""

from collections import Counter

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from auditable_ledger import queries
from auditable_ledger.queries import Row, first

from .._recovery.statuses import REFUSALS, ending, standing
from .site import LAST_SEQ, PAGE, Site, number, site_of, text

_FILTERS = {
    "": "All runs",
    "running": "Running",
    "paused": "Paused",
    "crashed": "Crashed",
    "interrupted": "Interrupted",
    "review": "Waiting for a person",
    "acted": "With a gated action",
    "blocked": "Blocked or rejected",
    "reversed": "Reversed",
    "doubt": "In doubt",
    "error": "With a failed step",
}


def _find(site: Site, search: str, show: str, before: int) -> list[Row]:
    waits = site.open_reviews()
    with site.reading() as query:
        rows = queries.runs.find(
            query, search, show, before=before, most=PAGE + 1, open_reviews=waits, refusals=REFUSALS
        )
        for row in rows:
            tally: Counter[str] = Counter()
            for alike in query(queries.actions.TALLY, [row["run_id"]]):
                tally[standing(alike)] += alike["n"]
            # A call outside any run gives its id to its run.
            calls = [step["name"] for step in query(queries.steps.BRIEF, [row["run_id"]])]
            row.update(first(query, queries.runs.SIZE, row["run_id"]))
            row.update(ending=ending(query, row), actions=tally, calls=calls)
    return rows


def _runs(request: Request) -> Response:
    site, search, show = site_of(request), text(request, "q").strip(), text(request, "show")
    if show not in _FILTERS:
        raise HTTPException(400, f"There is no filter called {show}.")
    version, before = site.newest(), number(request, "before", LAST_SEQ)
    rows = _find(site, search, show, before)
    return site.render(
        "runs.html",
        version=version,
        rows=rows[:PAGE],
        older=rows[PAGE - 1]["seq"] if len(rows) > PAGE else None,
        is_first=before == LAST_SEQ,
        q=search,
        show=show,
        filters=_FILTERS,
    )


ROUTES = [Route("/runs", _runs)]

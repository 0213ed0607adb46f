"""Runs, newest first, with search and filters.

No index orders runs by age, but `records` is in that order. So a page walks back through a stretch of records,
keeping those that began a run. Only if that does not fill it is the rest of `runs` read.
A filter with few matches starts from them instead.
"""

import json
from collections import Counter

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from auditable_ledger.schema.tables import FAILED, REFUSED, REVERSED, UNFINISHED

from .._recovery.review_queue import DOUBTFUL, standing
from ..report.endings import CRASHED, ending
from .site import LAST_SEQ, PAGE, SEQS, Row, Site, number, site_of, text

STRETCH = 20_000  # records
FEW = 2000  # matches that are quicker to sort than to walk for


def _with_action(condition: str) -> str:
    return f"EXISTS (SELECT 1 FROM actions WHERE run_id = runs.run_id AND {condition})"


# These have an index in the order of the list.
_BY_STATUS = {
    "running": ("Running", f"{UNFINISHED} AND status = 'running'"),
    "paused": ("Paused", f"{UNFINISHED} AND status = 'paused'"),
    "crashed": ("Crashed", f"{UNFINISHED} AND {CRASHED}"),
    "interrupted": ("Interrupted", f"{UNFINISHED} AND status = 'interrupted'"),
}
_FILTERS = {
    "": ("All runs", "true"),
    **_BY_STATUS,
    "review": (
        "Waiting for a person",
        f"""runs.run_id IN (SELECT run_id FROM reviews CROSS JOIN actions USING (action_id)
            WHERE reviews.seq IN ({SEQS.format(":open")}) UNION SELECT run_id FROM actions WHERE {DOUBTFUL})""",
    ),
    "acted": ("With a gated action", _with_action("true")),
    "blocked": ("Blocked or rejected", _with_action(REFUSED)),
    "reversed": ("Reversed", _with_action(REVERSED)),
    "doubt": ("In doubt", f"runs.run_id IN (SELECT run_id FROM actions WHERE {DOUBTFUL})"),
    "error": ("With a failed step", f"EXISTS (SELECT 1 FROM step_rows WHERE run_id = runs.run_id AND {FAILED})"),
}
# The filters whose matches have an index of their own.
_INDEXED = {
    "blocked": f"SELECT run_id FROM actions WHERE {REFUSED}",
    "reversed": f"SELECT run_id FROM actions WHERE {REVERSED}",
    "error": f"SELECT run_id FROM step_rows WHERE {FAILED}",
}
_SEARCH = "(instr(lower(runs.run_id), lower(:q)) > 0 OR instr(lower(runs.agent), lower(:q)) > 0 OR {})".format(
    _with_action("(instr(lower(key), lower(:q)) > 0 OR instr(lower(gate), lower(:q)) > 0 OR action_id = :q)")
)

# The sum keeps PostgreSQL from starting at `runs`.
_RECENT = """SELECT runs.* FROM records AS r
CROSS JOIN runs ON runs.run_id = json_extract(r.body, '$.run') AND runs.seq = r.seq + 0
WHERE r.seq < :before AND r.seq >= :floor AND {} ORDER BY r.seq DESC LIMIT :wanted"""
# Sorted first, so that the conditions are tried only until the page is full.
_REST = """SELECT * FROM (SELECT * FROM runs WHERE seq < :before ORDER BY seq DESC LIMIT -1) AS runs
WHERE {} ORDER BY seq DESC LIMIT :wanted"""
_TALLY = """SELECT status, approved_until, rejected, count(*) AS n FROM actions WHERE run_id = ?
GROUP BY 1, 2, 3 ORDER BY 1"""
_FEW = "SELECT * FROM runs WHERE seq < :before AND {} ORDER BY seq DESC LIMIT :wanted"


def _find(site: Site, search: str, show: str, before: int) -> list[Row]:
    searched = _SEARCH if search else "true"
    condition = f"{_FILTERS[show][1]} AND {searched}"
    params = {"q": search, "open": json.dumps(site.open_reviews()), "before": before, "wanted": PAGE + 1}
    with site.reading() as query:
        (end,) = query("SELECT coalesce(max(seq), -1) + 1 AS seq FROM records", ())
        floor = min(before, end["seq"]) - STRETCH
        if show in ("review", "doubt", *_BY_STATUS):  # found without a walk
            rows = list(query(_FEW.format(condition), params))
        elif show in _INDEXED and not list(query(f"{_INDEXED[show]} LIMIT 1 OFFSET {FEW}", ())):
            rows = list(query(_FEW.format(f"runs.run_id IN ({_INDEXED[show]}) AND {searched}"), params))
        else:
            rows = list(query(_RECENT.format(condition), params | {"floor": floor}))
            if len(rows) <= PAGE and floor > 0:
                rows += query(_REST.format(condition), params | {"before": floor, "wanted": PAGE + 1 - len(rows)})
        for row in rows:
            run = [row["run_id"]]
            (size,) = query("SELECT count(*) AS steps FROM step_rows WHERE run_id = ?", run)
            tally: Counter[str] = Counter()
            for alike in query(_TALLY, run):
                tally[standing(alike)] += alike["n"]
            first = "SELECT name FROM step_rows WHERE step_id = ?"  # a call outside any run gives its id to its run
            row.update(size, ending=ending(query, row))
            row.update(actions=tally, calls=[step["name"] for step in query(first, run)])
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
        filters={name: label for name, (label, _) in _FILTERS.items()},
    )


ROUTES = [Route("/runs", _runs)]

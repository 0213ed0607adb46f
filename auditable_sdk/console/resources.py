"""Resources by name; one resource's history; and everything that rested on it."""

import json
import time
from collections.abc import Iterator
from datetime import date, timedelta

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from auditable_ledger import reader
from auditable_ledger.postgres.query import TookTooLong

from .._recovery.review_queue import standing
from ..analysis.blame import blame
from .site import PAGE, Row, number, site_of, text

_END = "\U0010ffff"
_CHANNELS = "state/"  # a graph's own memory, which is listed only if searched for

_NEXT = "SELECT resource FROM touches WHERE resource >= ? AND resource <= ? ORDER BY resource LIMIT 1"
_LATEST = """SELECT (SELECT max(at) FROM touches WHERE resource = ?1 AND mode = 'read') AS read_at,
    (SELECT max(at) FROM touches WHERE resource = ?1 AND mode = 'write') AS written_at"""
_HALF = f"""SELECT * FROM (SELECT * FROM touches WHERE resource = :name AND mode = '{{}}' AND at <= :at
    AND (at, step_id, mode) < (:at, :step, :mode) ORDER BY at DESC, step_id DESC LIMIT {PAGE + 1}) AS half"""
# An observed read that gates may rest on holds the resource's state as its record's result.
_HISTORY = f"""SELECT t.at, t.mode, t.grade, t.step_id, t.run_id, s.name, s.kind, s.action_id,
    coalesce(a.status, s.status) AS status, a.approved_until, a.rejected,
    (SELECT substr(result, 1, 300) FROM payloads
        WHERE seq = t.seq AND t.mode = 'read' AND t.grade = 'observed' AND t.scope IS NOT NULL) AS state,
    (SELECT substr(args, 1, 300) FROM payloads WHERE seq = s.seq) AS args
FROM ({_HALF.format("read")} UNION ALL {_HALF.format("write")}) AS t
LEFT JOIN step_rows AS s USING (step_id) LEFT JOIN actions AS a ON a.action_id = s.action_id AND a.step_id = s.step_id
ORDER BY t.at DESC, t.step_id DESC, t.mode DESC LIMIT {PAGE + 1}"""
_ACTIONS = """SELECT action_id, status, approved_until, rejected FROM actions
WHERE action_id IN (SELECT value FROM json_each(?))"""
_QUARANTINES = """SELECT * FROM quarantines WHERE released_at IS NULL AND (resource = ?1
    OR resource = substr(?1, 1, length(resource) - 1) || '*')"""


def _names(query: reader.Query, prefix: str, start: str) -> Iterator[str]:
    """Hops along the index from one name to the next, however often each was touched."""
    sql = _NEXT
    while found := list(query(sql, [max(start, prefix), prefix + _END])):
        name = found[0]["resource"]
        if name.startswith(_CHANNELS) and not prefix:
            start = _CHANNELS + _END + _END
        else:
            yield name
            sql, start = _NEXT.replace(">=", ">"), name


def _resources(request: Request) -> Response:
    site, prefix, start = site_of(request), text(request, "q").strip().removesuffix("*"), text(request, "from")
    version, rows = site.newest(), []
    with site.reading() as query:
        for _, name in zip(range(PAGE + 1), _names(query, prefix, start), strict=False):
            rows += [{"name": name} | row for row in query(_LATEST, [name])]
    later = rows[PAGE]["name"] if len(rows) > PAGE else None
    return site.render("resources.html", version=version, rows=rows[:PAGE], later=later, q=prefix, start=start)


def _heading(request: Request) -> Row:
    site, name = site_of(request), text(request, "name")
    site.one(f"resource {name}", _NEXT, name, name)
    return {"name": name, "quarantines": site.rows(_QUARANTINES, [name])}


def _history(request: Request) -> Response:
    site, heading = site_of(request), _heading(request)
    place = {"at": text(request, "at") or _END, "step": text(request, "step"), "mode": text(request, "mode")}
    version, rows = site.newest(), site.rows(_HISTORY, place | {"name": heading["name"]})
    older = rows[PAGE - 1] if len(rows) > PAGE else None
    return site.render(
        "history.html", version=version, rows=rows[:PAGE], older=older, is_first=place["at"] == _END, **heading
    )


def _day(request: Request, name: str, after: int = 0) -> str:
    try:
        return str(date.fromisoformat(given) + timedelta(after)) if (given := text(request, name)) else ""
    except (ValueError, OverflowError):
        raise HTTPException(400, f"In this address, {name} must be a date such as 2026-03-03.") from None


def _rested(request: Request) -> Response:
    site, heading, start = site_of(request), _heading(request), number(request, "from", 0)
    since, until, inferred = _day(request, "since"), _day(request, "until", 1), bool(text(request, "inferred"))
    deadline = time.monotonic() + site.seconds
    with site.reading(site.seconds) as query:

        def in_time(sql: str, params: reader.Params) -> Iterator[Row]:
            for row in query(sql, params):
                if time.monotonic() > deadline:
                    raise TookTooLong
                yield row

        try:
            found = blame(in_time, heading["name"], since, until or _END, inferred=inferred)
        except TookTooLong:
            found = None
    actions = [step for step in found or () if step.action_id]
    ordered = [*actions, *(step for step in found or () if not step.action_id)]
    listed = site.rows(_ACTIONS, [json.dumps([step.action_id for step in actions[start : start + PAGE]])])
    return site.render(
        "rested.html",
        standings={row["action_id"]: standing(row) for row in listed},
        stopped=site.seconds if found is None else None,
        rows=ordered[start : start + PAGE],
        start=start,
        total=len(ordered),
        actions=len(actions),
        runs=len({step.run_id for step in ordered}),
        later=start + PAGE if len(ordered) > start + PAGE else None,
        given={name: text(request, name) for name in ("since", "until", "inferred")},
        **heading,
    )


ROUTES = [Route("/resources", _resources), Route("/resource", _history), Route("/rested", _rested)]

"""One run: its verdict, actions and findings, its graph and timeline, and the step that was clicked."""

from typing import NamedTuple

from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from auditable_ledger import clock, queries
from auditable_ledger.queries import Row, first

from ..analysis.recorded_run import version
from ..auditors.nine import prose
from ..report.audit import AuditReport, build
from ..report.audit.folding import Box, fold
from ..report.audit.picture import picture
from ..report.audit.verdict import needs_person
from . import heat
from .display import link
from .site import PAGE, Site, number, site_of, text

_MOST_PROVED = 500  # steps. A longer run is left to the Integrity page, since this one is drawn again and again.
_MOST_LINES = 60
_LISTED = 10


class Line(NamedTuple):
    """A line of the timeline. `left` and `width` place its bar, in hundredths of the run."""

    box: Box
    seconds: float | None
    left: float
    width: float


def version_of(site: Site, run_id: str) -> str:
    with site.reading() as query:
        run = first(query, queries.runs.BY_ID, run_id)
        return str([version(query, run_id), run.get("status"), run.get("ended_at")])


def _timeline(site: Site, report: AuditReport, focus: str | None) -> tuple[list[Line], float]:
    times = {}
    for row in site.rows(queries.steps.TIMES, [report.run_id]):
        ends = [clock.seconds_between(report.started_at, at) for at in (row["started_at"], row["ended_at"]) if at]
        times[row["step_id"]] = max(ends[0], 0) if ends else 0, ends[-1] if ends else 0, len(ends) == 2
    whole = max([1e-6, *(end for _, end, _ in times.values())])
    lines = []
    for box in fold(report.graph, _MOST_LINES, focus)[0]:
        starts, stops, ended = zip(*(times.get(step.step_id, (0, 0, False)) for step in box.steps), strict=True)
        taken = max(max(stops) - min(starts), 0)
        left, width = min(100 * min(starts) / whole, 98), max(100 * taken / whole, 2)
        lines.append(Line(box, taken if all(ended) else None, round(left, 2), round(width, 2)))
    return lines, whole


def _step(site: Site, report: AuditReport, step_id: str) -> Row:
    row = site.one(f"step {step_id} in this run", queries.steps.IN_RUN, step_id, report.run_id)
    steps, edges = report.graph.steps, [edge for edge in report.graph.edges if edge.kind == "depends_on"]
    edges.sort(key=lambda edge: edge.stale or edge.reverses)  # of several between two steps, the last is shown
    place = next((step.step for step in steps if step.step_id == step_id), None)
    return row | {
        "place": place,
        "status": row["status"] if place is None else steps[place].status,
        "touches": site.rows(queries.resources.STEP_TOUCHES_ONCE, [step_id]),
        "action_status": None if place is None else steps[place].action_status,
        "rests_on": [*{e.target: (e, steps[e.target]) for e in edges if e.source == place}.values()],
        "bears": [*{e.source: (e, steps[e.source]) for e in edges if e.target == place}.values()],
        "previous": steps[place - 1] if place else None,
        "next": steps[place + 1] if place is not None and place + 1 < len(steps) else None,
    }


def _run(request: Request) -> Response:
    site, run_id, focus = site_of(request), text(request, "id"), text(request, "step") or None
    seen, size = version_of(site, run_id), site.one(f"run {run_id}", queries.runs.SIZE, run_id)["steps"]
    report = build(run_id, verify="run" if size <= _MOST_PROVED else "none")
    lines, seconds = _timeline(site, report, focus)

    def address(step_id: str) -> str:
        return link("run", id=run_id, step=step_id) + "#step"

    return site.render(
        "run.html",
        version=seen,
        report=report,
        actions=sorted(report.actions, key=lambda action: (not needs_person(action), action.status == "committed")),
        listed=max(number(request, "listed", _LISTED), 1),
        more=PAGE,
        address=address,
        graph=Markup(picture(report.graph, address, focus=focus)),  # it escapes what it draws
        lines=lines,
        seconds=seconds,
        step=focus and _step(site, report, focus),
        bands=heat.bands(report.nine["trajectory"]) if report.nine else [],
        dimensions=prose.of_recorded_runs().dimensions,
    )


ROUTES = [Route("/run", _run)]

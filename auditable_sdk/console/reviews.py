"""The queue, one action's page, and decisions. A decision counts only for what its page showed."""

import json
import zlib
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from auditable_ledger import queries
from auditable_ledger.queries import Row
from auditable_ledger.states import IN_DOUBT

from .._gate.errors import LedgerUnavailable
from .._recovery import review
from .cases import Case, cases
from .display import link
from .site import LAST_SEQ, PAGE, Site, StillWorking, number, site_of, text

_CARDS = 10


class _Refused(Exception):
    def __init__(self, status: int, message: str, *, moved: bool = False) -> None:
        super().__init__(message)
        self.status, self.moved = status, moved


def queue_version(site: Site) -> str:
    return str(zlib.crc32(json.dumps(site.waiting()).encode()))


def version_of(site: Site, action_id: str) -> str:
    return "".join(str(row["rev"]) for row in site.rows(queries.actions.BRIEF, [action_id]))


def _queue(request: Request) -> Response:
    site, start = site_of(request), number(request, "from", 0)
    version = queue_version(site)
    waiting = [row for row in site.waiting() if row["seq"] >= start]
    shown = cases(site, [row["action_id"] for row in waiting[:_CARDS]])
    done = site.rows(queries.actions.LAST_REVIEW, [text(request, "done")])
    return site.render(
        "reviews.html",
        version=version,
        cases=[case for case in shown if case.waits],
        done=done[0] if done and done[0]["decided_by"] and done[0]["status"] not in IN_DOUBT else None,
        start=start,
        later=waiting[_CARDS]["seq"] if len(waiting) > _CARDS else None,
    )


def _decided(request: Request) -> Response:
    site = site_of(request)
    before = number(request, "before", LAST_SEQ)
    version, rows = queue_version(site), site.rows(queries.actions.DECIDED_BEFORE, [before, PAGE + 1])
    older = rows[PAGE - 1]["seq"] if len(rows) > PAGE else None
    return site.render("decided.html", version=version, rows=rows[:PAGE], older=older, is_first=before == LAST_SEQ)


def _action(request: Request) -> Response:
    return _action_page(site_of(request), text(request, "id"))


def _action_page(site: Site, action_id: str, refused: _Refused | None = None, typed: Row | None = None) -> Response:
    (case,) = cases(site, [action_id])
    return site.render(
        "action.html",
        refused.status if refused else 200,
        case=case,
        refused=refused,
        typed=typed or {},
        reviews=site.rows(queries.actions.REVIEWS, [action_id]),
        steps=site.rows(queries.steps.FOR_ACTION, [case.row["run_id"], action_id, PAGE]),
    )


def _decide(request: Request) -> Response:
    site, form = site_of(request), request.state.form
    action_id = form.get("id", "")
    (case,) = cases(site, [action_id])
    try:
        _check(site, case, form)
        _record(site, case, form)
    except _Refused as refused:
        return _action_page(site, action_id, refused, form)
    return RedirectResponse(link("reviews", done=action_id), 303)


def _check(site: Site, case: Case, form: Row) -> None:
    if form.get("rev") != str(case.row["rev"]):
        raise _Refused(409, "Nothing was recorded: this action changed after you opened it. This is how it stands now.")
    if form.get("answer") == "reject" and case.waits and "reversed" in case.answers and case.reversible is False:
        raise _Refused(400, "Nothing was recorded: this gate cannot reverse it. Reverse it by hand, and say so.")
    if form.get("answer") not in case.answers:
        raise _Refused(400, f"Nothing was recorded: that is no answer for an action that is {case.row['status']}.")
    if not form.get("by", "").strip():
        raise _Refused(400, "Nothing was recorded: a decision needs your name.")
    if form["answer"] == "reversed":  # it reports a fact, and the reversal itself will have moved the state
        return
    if case.live and not form.get("state"):
        raise _Refused(409, "Nothing was recorded: that page did not show the live state. This one does. Look again.")
    if form.get("state", "") != case.digest and not form.get("regardless"):
        why = "moved after you opened this" if case.live else "could not be read again"
        raise _Refused(409, f"Nothing was recorded: the live state {why}. Look again before you decide.", moved=True)


def _result(form: Row) -> Any:
    given = form.get("result", "").strip()
    if given and form["answer"] != "happened":
        raise _Refused(400, "Nothing was recorded: what did not happen has no result. Empty that field.")
    try:
        return json.loads(given) if given else None
    except (ValueError, RecursionError) as error:
        advice = 'Put text in quotes, as in "sent".'
        raise _Refused(400, f"Nothing was recorded: the result is not JSON ({error}). {advice}") from None


def _record(site: Site, case: Case, form: Row) -> None:
    action_id, answer, result = case.row["action_id"], form["answer"], _result(form)
    note = form.get("note", "").replace("\r\n", "\n").strip() or None
    signed: Row = {"by": form["by"], "note": note, "rev": case.row["rev"]}
    try:
        if answer == "approve" and case.live and form["state"] == case.digest:
            site.with_sources(lambda: review.approve_shown(action_id, case.latest, **signed))
        elif answer in ("approve", "reject"):
            (review.approve if answer == "approve" else review.reject)(action_id, **signed)
        elif answer == "reversed":
            review.resolve(action_id, reversed=True, **signed)
        else:  # it reads the sources once more
            happened = answer == "happened"
            site.with_sources(lambda: review.resolve(action_id, happened=happened, result=result, **signed))
    except StillWorking:
        raise _Refused(504, "Your answer is still being recorded, since a source is slow. Look again soon.") from None
    except TimeoutError:
        raise _Refused(504, "Nothing was recorded: a source is stuck. Try again, or restart the console.") from None
    except LedgerUnavailable as error:
        raise _Refused(503, f"The ledger did not confirm your decision: {error}") from None
    except ValueError as error:
        raise _Refused(409, f"Nothing was recorded: {error}") from None


ROUTES = [
    Route("/reviews", _queue),
    Route("/decided", _decided),
    Route("/action", _action),
    Route("/decide", _decide, methods=["POST"]),
]

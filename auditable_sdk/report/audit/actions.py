"""Read a run's actions, reviews and recoveries. Each query starts from the run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from auditable_ledger import clock, queries
from auditable_ledger.queries import Row
from auditable_ledger.reader import Query
from auditable_ledger.states import IN_DOUBT
from auditable_ledger.tlog.record import Detail, Value, decode_body, decode_detail, decode_states

from ..._recovery.statuses import standing
from ..._values.diff import differences, plain
from .comparing import compare
from .model import Action, Comparison, Recovery, Review

Moment = Mapping[str, Value]


class Actions:
    """`steps` gives the position of each step by its id. `details` holds, by action, those that are not erased."""

    def __init__(self, query: Query, run_id: str, steps: Mapping[str, int], *, is_sqlite: bool) -> None:
        self._run, self._steps = run_id, steps
        self._reviews: dict[str, list[Review]] = defaultdict(list)
        self._changes: dict[str, list[Row]] = defaultdict(list)
        self.details: dict[str, Detail] = {}
        self.actions: list[Action] = []
        self.recoveries: list[Recovery] = []
        for row in query(queries.actions.REVIEWS_IN_RUN, [run_id]):
            self._reviews[row.pop("action_id")].append(Review(**row))
        self._calls = {row["action_id"]: row["step_id"] for row in query(queries.steps.GATED_CALLS, [run_id])}
        rows = list(query(queries.actions.CALLED_IN_RUN, [run_id]))
        for row in queries.actions.changes(query, {row["run_id"] for row in rows}, is_sqlite=is_sqlite):
            body = decode_body(row["body"])
            if body.action and body.action.id in self._calls and body.kind != "settled":
                self._changes[body.action.id].append(row | {"body": body})
        for row in rows:
            self.actions.append(action := self._action(row))
            self.recoveries += self._recoveries(action)
        self.recoveries.sort(key=lambda recovery: recovery.at)

    def _action(self, row: Row) -> Action:
        id, erased = row["action_id"], row["detail"] is None
        detail = Detail() if erased else self.details.setdefault(id, decode_detail(row["detail"]))
        watched = row["status"] == "committed" and (row["watch_until"] or "") > clock.now() and not row["rejected"]
        return Action(
            **{name: row[name] for name in ("gate", "key", "status", "verdict", "reason", "cost", "started_at")},
            standing=standing(row),
            unswept=row["status"] == "committed" and bool(row["watch_until"]) and not self._was_swept(id),
            reversible=detail.reversible,
            blind=bool(row["blind"]),
            shadow=bool(row["shadow"]),
            rejected=bool(row["rejected"]),
            action_id=id,
            step_id=row["step_id"],
            step=self._steps.get(row["step_id"], self._steps.get(self._calls.get(id, ""))),
            error=None if row["error"] == row["reason"] else row["error"],
            watched_until=row["watch_until"] if watched else None,
            erased=erased,
            model=detail.decision.model if detail.decision else None,
            basis=detail.decision.basis if detail.decision else None,
            args=_json(row["args"]),
            result=_json(row["result"]),
            comparisons=list(_comparisons(detail, self._moments(row))),
            reviews=self._reviews[id],
            other_run=None if row["run_id"] == self._run else row["run_id"],
        )

    def _was_swept(self, action_id: str) -> bool:
        """Only a sweep's verdict, review or reversal follows a commit, or a person's answer to one."""
        statuses = [change["body"].action.status for change in self._changes[action_id]]
        return "committed" in statuses[:-1]

    def _moments(self, row: Row) -> dict[str, Moment]:
        """The state when it was judged and, if a sweep later objected, the last that one recorded."""
        intent = decode_states(row["intent_states"] or "{}")
        moments: dict[str, Moment] = {"seen": intent.get("snapshot", {}), "gate": intent.get("before", {})}
        after = decode_states(row["outcome_states"] or "{}").get("after", {})
        later: dict[str, Moment] = {}
        for change in self._changes[row["action_id"]]:
            if change["seq"] <= row["intent_seq"] or not change["states"]:
                continue
            states = decode_states(change["states"])
            if "now" in states:
                later = {"review": states["now"]}
            elif change["body"].action.status == "compensating":
                later = {"reversal": states.get("before", {}), "rewound": states.get("expected", {})}
        return moments | {"after": after} | later if later else moments

    def _recoveries(self, action: Action) -> Iterator[Recovery]:
        status = ""
        begun: Recovery | None = None
        for row in self._changes[action.action_id]:
            body, change = row["body"], row["body"].action
            before, status = status, change.status
            detail = decode_detail(row["detail"] or "{}")
            what = action.action_id, action.label
            if status == "compensating" and before != status:
                step = body.step
                place = self._steps.get(step.id) if step else None
                begun = Recovery(
                    *what, "compensation", step.name if step else None, status, body.at, detail.reason, None, place
                )
            elif begun and before == "compensating" != status:
                reason = "; ".join(filter(None, [begun.reason, detail.error])) or None
                result = _json(row["result"])
                yield Recovery(*what, "compensation", begun.by, status, body.at, reason, result, begun.step)
                begun = None
            elif before in (*IN_DOUBT, "committed") and status != before:
                reason = "; ".join(filter(None, [detail.reason, detail.note])) or None
                result = _json(row["result"])
                yield Recovery(
                    *what, "resolution" if change.by else "reconciliation", change.by, status, body.at, reason, result
                )
        if begun:
            yield begun


def _comparisons(detail: Detail, moments: dict[str, Moment]) -> Iterator[Comparison]:
    for alias, read in detail.reads.items():
        states = {name: plain(moment[alias]) for name, moment in moments.items() if alias in moment}
        if "rewound" in states and not any(differences(states.get("reversal"), states["rewound"])):
            del states["rewound"]
        yield compare(read.resource, states, read.step, read.age)


def _json(text: str | None) -> Any:
    return None if text is None else msgspec.json.decode(text)

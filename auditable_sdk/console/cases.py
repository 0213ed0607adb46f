"""An action as a person is shown it: its arguments, and field by field what the agent saw beside the latest state."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from auditable_ledger import queries
from auditable_ledger.queries import Row
from auditable_ledger.states import IN_DOUBT
from auditable_ledger.tlog.record import decode_detail, decode_states

from .._gate.action import Moment
from .._gate.definition import registry
from .._gate.errors import LedgerUnavailable
from .._recovery.review_queue import answers, digest, live_states
from .._recovery.statuses import DOUBTS
from .._values.diff import Path
from ..report.audit.comparing import compare
from ..report.audit.model import MOMENTS, Comparison
from .display import exact, written
from .site import Site


@dataclass
class Case:
    """`latest` was read just now if `live`. Otherwise it is as recorded, and `obstacle` may say why."""

    row: Row
    reads: dict[str, str]
    seen: Moment
    before: Moment
    latest: Moment
    latest_is: str
    reversible: bool | None
    live: bool = False
    obstacle: str | None = None

    @property
    def waits(self) -> bool:
        return self.row["review"] is not None or self.row["status"] in IN_DOUBT

    @property
    def question(self) -> str | None:
        row = self.row
        return row["question"] or (DOUBTS[row["status"]][0] if row["status"] in IN_DOUBT else None)

    @property
    def answers(self) -> list[str]:
        status = self.row["status"]
        resolutions = ["reversed"] if status == "committed" else ["happened", "did_not_happen"]
        decisions = answers(status, in_review=self.waits, reversible=self.reversible)
        return [answer for name in decisions for answer in (resolutions if name == "resolve" else [name])]

    @property
    def arguments(self) -> list[tuple[str, str]]:
        args = exact(self.row["args"]) or {}
        return [(_named(path), written(value)) for path, value in _leaves(args) if args]

    @property
    def comparisons(self) -> list[Comparison]:
        """Each moment is named by its column's heading."""
        found = {}
        for alias, resource in self.reads.items():
            states = {name: exact(bytes(moment[alias].json)) for name, moment in self._shown(alias)}
            found[resource] = compare(resource, states)
        return [compared for compared in found.values() if compared.moments]

    @property
    def states(self) -> dict[str, str]:
        """All that `comparisons` may have cut short."""
        return {
            f"{resource}: {name.lower()}": bytes(moment[alias].json).decode()
            for alias, resource in self.reads.items()
            for name, moment in self._shown(alias)
        }

    def _shown(self, alias: str) -> list[tuple[str, Moment]]:
        """The gate's own reading stands in for a read that the run did not make."""
        first = (MOMENTS["seen"], self.seen) if alias in self.seen else (MOMENTS["gate"], self.before)
        return [pair for pair in dict([first, (self.latest_is, self.latest)]).items() if alias in pair[1]]

    @property
    def digest(self) -> str:
        """Of the live state, if that is what the page shows."""
        return digest(self.latest) if self.live else ""


def _named(path: Path) -> str:
    """A key such as "payee.name" must not pass for a field of `payee`."""
    return "".join(
        f".{part}"
        if isinstance(part, str) and re.fullmatch(r"[\w-]+", part)
        else json.dumps([part], ensure_ascii=False)
        for part in path
    ).removeprefix(".")


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def recorded_case(site: Site, action_id: str) -> Case:
    row = site.one(f"action {action_id}", queries.actions.CASE, action_id)
    intent, outcome, review, reversal = (
        decode_states(row.pop(f"{name}_states") or "{}") for name in ("intent", "outcome", "review", "reversal")
    )
    detail, gate = decode_detail(row["detail"] or "{}"), registry.get(row["gate"])
    reads = {alias: read.resource for alias, read in detail.reads.items()}
    moments = [
        (review.get("now"), MOMENTS["review"]),
        (row["status"] != "committed" and reversal.get("before"), MOMENTS["reversal"]),
        (row["review"] is not None and outcome.get("after"), MOMENTS["after"]),
    ]
    before = intent.get("before", {})
    latest, latest_is = next(((moment, name) for moment, name in moments if moment), (before, MOMENTS["gate"]))
    reversible = gate.compensate is not None if gate else detail.reversible
    return Case(row, reads, intent.get("snapshot", {}), before, latest, latest_is, reversible)


def cases(site: Site, action_ids: list[str]) -> list[Case]:
    """The live state is read for each that awaits an answer, if its gate and sources are imported."""
    found = [recorded_case(site, action_id) for action_id in action_ids]
    readable = {c.row["action_id"]: c for c in found if c.waits and c.reads and c.row["gate"] in registry}
    try:
        states = site.with_sources(lambda: live_states(list(readable))) if readable else {}
    except TimeoutError:
        states = dict.fromkeys(readable, f"the sources did not answer within {site.seconds:g} s")
    except LedgerUnavailable as error:
        states = dict.fromkeys(readable, str(error))
    for action_id, state in states.items():
        case = readable[action_id]
        if isinstance(state, str):
            case.obstacle = state
        else:
            case.latest, case.latest_is, case.live = state, "True now", True
    return found

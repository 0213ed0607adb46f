"""The three spans of one gated call, whether it is being judged now or was recorded long ago.

Ages are those at the moment of the call. So a sweep never condemns an action just because time has passed.
"""

import contextlib
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from auditable_ledger import clock, queries
from auditable_ledger.tlog.record import Decision

from .._config import settings
from .._config.settings import query
from .._gate import journal, scope
from .._gate.action import Action, State
from .._gate.judge import Judgement
from .._gate.recorded import Recorded, load_one
from .._values.unavailable import Unavailable, required


@dataclass
class Facts:
    """`ages` holds, by resource, the seconds since the run had read it, or None if it had not."""

    action_id: str
    state: State
    run: str | None = None
    ages: dict[str, float | None] = field(default_factory=dict)
    decision: Decision | None = None
    cost: Any = None
    seq: int | None = None

    def spent(self) -> Decimal:
        """What the run's earlier actions cost, unless they are known not to stand."""
        rows = query(queries.actions.COSTS, [self.run, self.action_id, self.seq]) if self.run else []
        return sum((abs(Decimal(repr(row["cost"]))) for row in rows), Decimal(0))


def facts_of(action: Action | str, state: State | None = None) -> Facts:
    """`state` defaults to the live state that the gate judged."""
    with journal.reaching_ledger():
        if isinstance(action, str):
            return recorded_facts(load_one(action))
        state = action.before if state is None else state
        judging, client = scope.current.get().judging, settings.client()
        if judging is not None and judging.action.id == action.id:
            return _live_facts(judging, action, state)
        if action.id and client.directory.holds_ledger() and (found := client.load([action.id])):
            return recorded_facts(Recorded(found[0]), state)
        return Facts(action.id, state, ages=dict.fromkeys(state))  # made by hand, as in a test


def recorded_facts(recorded: Recorded, state: State | None = None) -> Facts:
    stored, detail = recorded.stored, recorded.detail
    if stored.intent is None:
        required(Unavailable(f"the details of the action {stored.id} were erased"))
    ages = {read.resource: read.age for read in detail.reads.values()}
    state = recorded.action.before if state is None else state
    return Facts(stored.id, state, stored.run, ages, detail.decision, detail.cost, stored.seq)


def _live_facts(judging: Judgement, action: Action, state: State) -> Facts:
    request, outer, seen = judging.request, judging.request.span.outer, judging.seen
    facts = Facts(action.id, state, outer.run, decision=(outer.call and outer.call.decision) or seen.decision)
    for resource in request.reads.values():
        read = seen.seen.get(resource)
        facts.ages[resource] = clock.seconds_between(read.at, judging.at) if read else None
    if request.gate.cost:
        with contextlib.suppress(ValueError):
            facts.cost = request.gate.cost.value(action.args)
    return facts

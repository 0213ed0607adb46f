"""An action keeps the resources that it writes until the world can show its effect. This is how they are freed."""

import contextlib
import dataclasses

from auditable_ledger.errors import Conflict
from auditable_ledger.protocol import StoredAction
from auditable_ledger.record import Detail

from . import doubt, journal, lag, scope
from .recorded import Recorded
from .runner import Runner


class InTheWay(Exception):
    """Another action keeps one of the call's resources."""

    def __init__(self, stored: StoredAction) -> None:
        state = {
            "in_doubt": "is in doubt, and may still land. Resolve it, or retry later",
            "committed": "has happened, but its source does not show that yet. Retry later",
        }.get(stored.status, f"is {stored.status}. Retry later")
        resources = ", ".join(Recorded(stored).writes)
        super().__init__(f"{resources} is kept by {stored.gate} (action {stored.id}), which {state}.")
        self.status = stored.status


async def clear(runner: Runner, actions: list[StoredAction]) -> None:
    """Record what has become of each, or raise InTheWay. The caller then looks again."""
    with scope.only_looking():
        for stored in actions:
            with contextlib.suppress(Conflict):  # someone else has just moved it
                if stored.status == "running" or not await _moved_on(runner, Recorded(stored)):
                    raise InTheWay(stored)


async def _moved_on(runner: Runner, recorded: Recorded) -> bool:
    gate, stored = recorded.gate, recorded.stored
    is_over = await doubt.settle_left(runner, recorded) <= 0
    if stored.status == "in_doubt":
        if gate and gate.reconcile and (await doubt.reconcile(runner, gate, recorded, [])).status != "in_doubt":
            return True
    elif not is_over and await _confirmed(runner, recorded):
        return True
    if is_over:
        await journal.write(runner, journal.entry("settled", stored.run, journal.following(stored), Detail()))
    return is_over


async def _confirmed(runner: Runner, recorded: Recorded) -> bool:
    gate, stored, outcome = recorded.gate, recorded.stored, recorded.stored.outcome
    if not (gate and gate.rewind and outcome):
        return False
    try:
        action = dataclasses.replace(recorded.action, after=await gate.read_all(runner, recorded.for_templates))
        aliases = lag.written(recorded.reads, recorded.writes)
        if not await lag.is_shown(runner, gate.rewind, action, aliases, recorded.moments["before"], whole=False):
            return False
    except Exception:  # its source is down, or the gate has changed
        return False
    moments = {"after": journal.captured(action.after, []), "late": {}}
    change, result = journal.following(stored, confirmed=True), recorded.result_value
    await journal.write(runner, journal.entry("settled", stored.run, change, Detail(), result=result, moments=moments))
    return True

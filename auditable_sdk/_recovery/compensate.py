"""Reverse one action: at most once, with a durable intent and outcome of its own."""

import contextlib
from typing import NamedTuple

from auditable_ledger import clock, faults
from auditable_ledger.errors import Conflict
from auditable_ledger.ipc.leases import alive
from auditable_ledger.tlog.record import Change, Detail, Edge, Entry, Status, Step, Touch

from .._context import Frame
from .._gate import journal, scope
from .._gate.action import Notice, copy_of
from .._gate.outcomes import looks_like_an_error
from .._gate.recorded import Moment, Recorded
from .._gate.runner import Runner
from .._tracing.span import status_after
from .._values.diff import describe_changes
from .._values.encode import capture, capture_text, describe
from .._values.unavailable import noting_uses
from .plan import Ruling, not_yet_shown
from .rewind import Live, Obstacle, gate_of, rewound


class Reversal(NamedTuple):
    status: Status
    error: str | None
    # The state moved just as the rewind foretold, so the rest of the plan still holds.
    as_planned: bool


async def compensate(runner: Runner, live: Live, ruling: Ruling) -> Reversal:
    """The caller holds the leases on the action's resources."""
    recorded, step_id = ruling.recorded, clock.new_id()
    moments: dict[str, Moment] = {}
    with contextlib.suppress(Obstacle):  # a person's rejection is carried out even while the source is down
        state = await live.state(recorded)
        expected = await rewound(runner, recorded, state, live.secrets(recorded))
        moments = {"before": journal.captured(state, []), "expected": journal.captured(expected, [])}

    with await scope.acquire(runner, [alive(step_id)], 0):
        await _record_intent(runner, ruling, step_id, moments)
        faults.point("compensate.after_intent")
        inside = scope.Scope(scope.current.get().holder, undoes=recorded.id)
        failure: BaseException | None = None
        known, look = live.secrets(recorded), None
        try:
            with (
                scope.entered(Frame(recorded.stored.run, step=step_id, scope=None), inside),
                noting_uses() as needed,
            ):
                callback = gate_of(recorded).compensate
                assert callback is not None
                returned = await runner.call(callback, copy_of(recorded.action))
                result, look = capture(returned, known), looks_like_an_error(returned)
        except GeneratorExit:
            raise
        except BaseException as error:
            failure = error
        faults.point("compensate.after_effect")
        live.forget([*recorded.reads.values(), *recorded.writes])

        if failure or needed or look:
            cause = f"compensate needs a value, but {needed[0]}" if needed else None
            cause = cause or (look and f"compensate returned {look}, which looks like an error")
            cause = cause or f"compensate raised {describe(failure or Exception(), known)}"
            # The mark keeps sweeps from trying it again by themselves.
            lacked: dict[str, Moment] | None = moments | {"lacked": {}} if needed else None
            await journal.write_outcome(runner, _failure(recorded, step_id, cause, failure, lacked))
            if failure and not isinstance(failure, Exception):
                raise failure
            return Reversal("compensation_failed", cause, as_planned=False)

        after: Moment = {}
        try:
            after = journal.captured(await live.readable_part(recorded), [])
        finally:
            awaited = not_yet_shown(moments, after)
            faults.point("compensate.before_outcome")
            outcome = journal.entry(
                "compensation",
                recorded.stored.run,
                Change(recorded.id, "compensated", holder=step_id, confirmed=not awaited),
                Detail(),
                step=Step(step_id, "ok"),
                result=result,
                moments={"after": after} | awaited,
            )
            await journal.write_outcome(runner, outcome)
            reason = capture_text(ruling.reason, [])
            runner.notices.append(Notice("reversal", recorded.id, recorded.stored.gate, "compensated", reason))
        faults.point("compensate.after_outcome")
    foretold = bool(moments) and not awaited and not describe_changes(recorded.reads, moments["expected"], after)
    return Reversal("compensated", None, foretold)


async def _record_intent(runner: Runner, ruling: Ruling, step_id: str, moments: dict[str, Moment]) -> None:
    recorded, stored, now = ruling.recorded, ruling.recorded.stored, clock.now()
    touches = [Touch(step_id, resource, "read", "observed", now) for resource in recorded.reads.values()]
    touches += [Touch(step_id, resource, "write", "declared", clock.now()) for resource in recorded.writes]
    name = getattr(gate_of(recorded).compensate, "__name__", "compensate")
    intent = journal.entry(
        "compensation",
        stored.run,
        journal.following(stored, "compensating", holder=step_id, verdict=ruling.verdict),
        Detail(touches, [Edge(step_id, stored.step, None, "observed")], reason=capture_text(ruling.reason, [])),
        step=Step(step_id, "running", name, now, kind="compensation", action=stored.id),
        moments=moments,
    )
    runner.raise_if_cancelled()
    faults.point("compensate.before_intent")
    await journal.write(runner, intent)


def _failure(
    recorded: Recorded, step_id: str, cause: str, error: BaseException | None, moments: dict[str, Moment] | None
) -> Entry:
    change = Change(recorded.id, "compensation_failed", holder=step_id, review="open", gate=recorded.stored.gate)
    detail = Detail(error=cause, reason=f"{cause}, so a person must say whether the reversal happened")
    step = Step(step_id, status_after(error or Exception()))
    return journal.entry("compensation", recorded.stored.run, change, detail, step=step, moments=moments)


async def confirm(runner: Runner, live: Live, recorded: Recorded) -> None:
    """Record it if a source has caught up with an earlier compensation."""
    moments, now = recorded.compensation_moments, journal.captured(await live.readable_part(recorded), [])
    awaited = not_yet_shown(moments, now)
    if len(awaited.get("before", {})) < len(moments["before"]):
        change, stored = journal.following(recorded.stored, confirmed=not awaited), recorded.stored
        record = journal.entry("compensation", stored.run, change, Detail(), moments={"after": now} | awaited)
        with contextlib.suppress(Conflict):
            await journal.write(runner, record)

"""A gate's policy that judges the run which led up to the action."""

from collections.abc import Callable
from datetime import UTC

from auditable_ledger import clock, queries, reader

from ... import _context
from ..._config import settings
from ..._gate.action import Action, State
from ..._gate.errors import ReplayUndecidable
from ..._gate.journal import flush
from .audit import VERDICTS, audit_session
from .recorded import signals_of
from .turns import turns_of

_MOST_REASONS = 3


def policy(
    *, refuse: str | None = "BLOCK", review: str | None = "ALERT"
) -> Callable[[State, Action], tuple[bool, str]]:
    """A policy that fails at the verdict `refuse` or worse, and otherwise asks a person at `review` or worse.

    It judges the run as it stood when the action was judged, so a sweep or a replay gives the same answer.
    """
    for name, verdict in ("refuse", refuse), ("review", review):
        if verdict is not None and verdict not in VERDICTS[1:]:
            raise ValueError(f'{name}={verdict!r} is not known. Give "WATCH", "ALERT", "BLOCK" or None.')

    def nine_dimensions(state: State, action: Action) -> tuple[bool, str]:
        verdict, reason = _judge(action)
        if refuse and VERDICTS.index(verdict) >= VERDICTS.index(refuse):
            return False, reason
        if review and VERDICTS.index(verdict) >= VERDICTS.index(review):
            raise ReplayUndecidable(reason)
        return True, reason

    return nine_dimensions


def _judge(action: Action) -> tuple[str, str]:
    flush()  # raises if the ledger cannot show the whole run, and then the gate blocks
    with reader.reading(settings.client().directory) as query:
        frame = _context.current.get()
        if frame and not frame.silent:
            run, step = frame.run, frame.step
        else:  # a sweep, a replay or a backtest
            row = queries.first(query, queries.actions.BRIEF, action.id)
            run, step = row.get("run_id", ""), row.get("step_id", "")
        if run == step:
            raise ReplayUndecidable("it was called outside any run, so nothing is known of what led to it")
        until = clock.stamp(action.at.astimezone(UTC))
        turns = turns_of(query, run, until, without=action.id)
    if not turns:
        return "OK", "nine dimensions: the run has no earlier step"
    found = audit_session(signals_of(turns))
    return found["verdict"], f"nine dimensions: {found['verdict']}. {' '.join(found['reasons'][:_MOST_REASONS])}"

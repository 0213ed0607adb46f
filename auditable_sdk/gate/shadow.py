"""A gate in shadow mode: it records the verdict that it would have enforced, and always runs the function.

It takes no lease that another call could want, and gives a silent ledger little time.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from auditable_ledger.errors import Conflict, LedgerError
from auditable_ledger.leases import alive

from ..capture import settings
from ..capture.codec import capture, describe
from ..capture.recording import status_after
from . import scope
from .action import Action, Verdict
from .assessment import assess
from .attempt import Attempt
from .effect import Effect, Ending
from .runner import Runner

PATIENCE = 2.0

log = logging.getLogger("auditable")


async def run_in_shadow(runner: Runner, attempt: Attempt, function: Callable[[], Any]) -> Ending:
    timeout = min(PATIENCE, settings.client().timeout)
    effect = Effect(runner, attempt, function, timeout)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(await scope.acquire(runner, [alive(attempt.id)], 0, patience=timeout))
            stack.enter_context(scope.entered(attempt.frame(None), scope.current.get()._replace(judging=attempt)))
            action = await _announce(runner, attempt, effect, timeout)
        except LedgerError as error:
            log.warning("%s runs in shadow mode with no verdict: %s", attempt.gate.name, error)
        else:
            return await effect.report(action, await effect.call(action))
    ending = await effect.call(attempt.action({}, None))
    if ending.error is None:
        attempt.note("ok", result=capture(ending.result, attempt.known))
    else:
        attempt.note(status_after(ending.error), error=describe(ending.error, attempt.known))
    return ending


async def _announce(runner: Runner, attempt: Attempt, effect: Effect, timeout: float) -> Action:
    attempt.learn(await runner.blocking(settings.client().lookup, attempt.question(), timeout))
    found = await assess(runner, attempt, None)
    if attempt.seen.prior is None or attempt.key is None:
        # The key is claimed, so that a retry which spans the switch to enforcing does not act again.
        with contextlib.suppress(Conflict):
            await effect.announce(attempt.judged("running", found.verdict, found.reason, 0))
            return found.action
    attempt.key_digest = None
    reason = f"the key {attempt.key} was already used, so an enforcing gate would not have run this again"
    await effect.announce(attempt.judged("running", Verdict.BLOCK, reason, 0))
    return found.action

"""A sweep's work on actions that are not simply committed: those in doubt, and those approved but not yet run."""

import contextlib
import functools

from auditable_ledger import protocol
from auditable_ledger.errors import Conflict

from ..capture import settings
from ..capture.codec import describe
from ..capture.context import Frame
from ..capture.fingerprint import fingerprint
from ..capture.unavailable import ValueUnavailable
from . import doubt, journal, scope
from .action import Verdict, copy_of
from .attempt import Attempt
from .definition import not_imported
from .errors import ActionRefused, LedgerUnavailable
from .lifecycle import ArgumentsChanged, Lifecycle
from .recorded import WAS_ERASED, Recorded, load
from .results import Results
from .runner import Runner


async def settle(runner: Runner, results: Results, action_id: str, dry_run: bool) -> None:
    """The caller holds the leases on the action's resources."""
    (recorded,) = await load(runner, [action_id])
    stored = recorded.stored
    with contextlib.suppress(Conflict):  # someone else has just settled it
        if stored.status == "compensation_failed":
            reason = stored.reason or ""
            if not stored.in_review:
                reason = doubt.needs_resolving("its compensation was interrupted")
                if not dry_run:
                    await journal.open_review(runner, stored, reason)
            results.add(stored, Verdict.HUMAN_REVIEW, reason)
        elif stored.status != "in_doubt":
            pass
        elif dry_run:
            results.add(stored, Verdict.HUMAN_REVIEW, "it may or may not have happened")
        elif recorded.gate is None:
            results.trouble(stored, not_imported(stored.gate))
        else:
            found = await doubt.reconcile(runner, recorded.gate, recorded, [])
            verdict = Verdict.HUMAN_REVIEW if found.status == "in_doubt" else Verdict.ALLOW
            results.add(stored, verdict, found.reason, found.status, found.reason if found.error else None)


async def run_approved(runner: Runner, results: Results, action_id: str) -> None:
    """Make the held call again, in its own run, through the whole gate."""
    (recorded,) = await load(runner, [action_id])
    error = await _call_again(runner, recorded)
    (recorded,) = await load(runner, [action_id])
    stored = recorded.stored
    results.add(stored, Verdict(stored.verdict), stored.reason or "", error=error)


async def _call_again(runner: Runner, recorded: Recorded) -> str | None:
    gate, stored = recorded.gate, recorded.stored
    if gate is None:
        return not_imported(stored.gate)
    again = "so the agent must make the call again"
    if recorded.erased:
        return f"{WAS_ERASED}, {again}"
    if gate.shadow:
        return f"the gate is in shadow mode, {again}"
    if recorded.lacks_instance:
        return recorded.lacks_instance
    if gate.has_twins:
        return f"a factory made several gates of this name, {again}"
    with scope.entered(Frame(stored.run), scope.Scope()):
        arguments = dict(copy_of(recorded.action).args)
        receiver = {gate.method.parameter: recorded.action.instance} if gate.method else {}
        arguments = {name: value for name, value in arguments.items() if name not in receiver}
        names = set(gate.target.parameters) or arguments.keys()  # a proxied tool has no signature
        is_lost = any(mark[1] == "lost" for mark in recorded.detail.args_marks)
        is_outlined = any(field.path and field.parameter in gate.ignore - receiver.keys() for field in gate.fields)
        if is_lost or is_outlined or gate.target.own(arguments).keys() != names:
            return f"its arguments are not all in the ledger, {again}"
        if fingerprint(arguments) != fingerprint(arguments, contents=True):
            return f"an argument is a row, which belongs to a session, {again}"
        try:
            attempt = Attempt(gate, receiver | arguments)
        except ValueUnavailable as error:
            return f"{error}, {again}"
        if recorded.detail.thread:
            attempt.confine_to(recorded.detail.thread)
        keyed = await runner.blocking(settings.client().ask, protocol.Keyed(attempt.args_digest), str)
        if keyed != stored.args_digest:
            return f"its arguments cannot be rebuilt as they were given, {again}"
        args, kwargs = gate.target.call_with(arguments)
        function = functools.partial(gate.target.function, *receiver.values(), *args, **kwargs)
        lifecycle = Lifecycle(runner, attempt, function, only=stored.id)
        try:
            ending = await lifecycle.run()
        except ArgumentsChanged as changed:
            return f"{changed}, {again}"
        except LedgerUnavailable:
            raise
        except ActionRefused as refusal:
            judged = lifecycle.blocked or refusal.verdict is Verdict.HUMAN_REVIEW
            return None if judged else refusal.reason
    if ending.error is not None and not isinstance(ending.error, Exception):
        raise ending.error
    return None if ending.error is None else f"{gate.name} raised {describe(ending.error, attempt.known)}"

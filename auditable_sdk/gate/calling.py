"""What happens when a gated function is called: the gate itself, then its fallback and any notices."""

import contextlib
import functools
from inspect import Parameter
from typing import Any

from auditable_ledger import clock
from auditable_ledger.record import ABSENT, Body, Detail, Edge, Entry, Step

from ..capture.codec import capture, describe, is_plain
from ..capture.context import Frame
from ..capture.copies import clone
from ..capture.fingerprint import fingerprint
from ..capture.recording import observe, status_after
from ..capture.wrapping import Args, Kwargs
from . import notices, scope
from .action import Action, copy_of
from .attempt import Attempt
from .definition import Gate
from .effect import Ending
from .errors import ActionBlocked
from .lifecycle import Lifecycle
from .runner import Runner
from .shadow import run_in_shadow


async def call(runner: Runner, gate: Gate, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Ending:
    given = gate.target.arguments(instance, args, kwargs, strict=True)
    attempt = Attempt(gate, given)
    if gate.shadow:
        return await run_in_shadow(runner, attempt, functools.partial(wrapped, *args, **kwargs))

    def function() -> Any:
        judged = _changed_since(gate, given, attempt.arguments)
        return wrapped(*[judged.get(id(v), v) for v in args], **{k: judged.get(id(v), v) for k, v in kwargs.items()})

    lifecycle = Lifecycle(runner, attempt, function)
    try:
        return await lifecycle.run()
    except ActionBlocked:
        # Only for a call that will never run. One that is held, busy or in doubt may yet have its own effect.
        if gate.fallback is None or lifecycle.blocked is None:
            raise
    finally:
        if runner.notices:
            await notices.deliver(runner)
    return await _fall_back(runner, attempt, lifecycle.blocked)


def _changed_since(gate: Gate, given: dict[str, Any], judged: dict[str, Any]) -> dict[int, Any]:
    """Arguments that the caller changed while the gate waited, each by its id, with the value that was judged.

    The function gets that value instead. Otherwise it gets the caller's own objects, as it would with no gate.
    """
    pairs: list[tuple[Any, Any]] = []
    for name, value in given.items():
        kind = gate.target.signature.parameters[name].kind if name in gate.target.parameters else None
        if kind is Parameter.VAR_POSITIONAL:
            pairs += zip(value, judged[name], strict=True)
        elif kind is Parameter.VAR_KEYWORD:
            pairs += zip(value.values(), judged[name].values(), strict=True)
        else:
            pairs.append((value, judged[name]))
    return {id(now): clone(then, everything=False) for now, then in pairs if now is not then and _differs(now, then)}


def _differs(now: Any, then: Any) -> bool:
    # A comparison with small plain data is bounded by it. With anything else it might never end.
    if is_plain(then):
        with contextlib.suppress(Exception):
            return bool(now != then)
    return fingerprint(now) != fingerprint(then)


async def _fall_back(runner: Runner, attempt: Attempt, action: Action) -> Ending:
    gate, outer, step_id, started_at = attempt.gate, attempt.outer, clock.new_id(), clock.now()
    assert gate.fallback is not None
    args, kwargs = gate.target.call_with(attempt.arguments) if gate.fallback_is_drop_in else ((copy_of(action),), {})
    detail, result = Detail(edges=[Edge(step_id, attempt.id, None, "observed")], args_marks=attempt.args.marks), None
    try:
        with scope.entered(Frame(outer.run, outer.agent, step_id, outer.scope, tuple(attempt.known)), attempt.scope):
            ending = Ending(await runner.call(gate.fallback, *args, **kwargs))
        result = capture(ending.result, attempt.known)
        detail.result_marks = result.marks
    except GeneratorExit:
        raise
    except BaseException as error:
        ending, detail.error = Ending(error=error), describe(error, attempt.known)
    name = getattr(gate.fallback, "__name__", "fallback")
    step = Step(step_id, status_after(ending.error), name, started_at, attempt.id, "fallback", action=action.id)
    body = Body("step", step_id, clock.now(), outer.run, outer.agent, step)
    observe(Entry(body, detail, attempt.args.json, result.json if result else ABSENT))
    return ending

"""What happens when a gated function is called: the gate itself, then its fallback and any notices."""

import functools
import inspect
from typing import Any

from auditable_ledger import clock
from auditable_ledger.record import Detail, Edge, Step

from ..capture.codec import capture, describe
from ..capture.context import Frame
from ..capture.recording import status_after
from ..capture.wrapping import Args, Kwargs
from . import notices, scope
from .action import Action, copy_of
from .attempt import Attempt
from .definition import Gate
from .effect import Ending
from .errors import ActionBlocked
from .lifecycle import ArgumentsChanged, Lifecycle
from .runner import Runner
from .shadow import run_in_shadow

_TRIES = 5


async def call(runner: Runner, gate: Gate, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Ending:
    given = gate.target.arguments(instance, args, kwargs, strict=True)
    if gate.method:
        given = {gate.method.parameter: gate.method.receiver(instance, args, kwargs)} | given
    elif instance is not None and (unnamed := [name for name in gate.target.parameters[:1] if name not in given]):
        given = {unnamed[0]: instance} | given  # a function that was put on a class: its `self` is an argument
    function = functools.partial(wrapped, *args, **kwargs)
    if gate.shadow:
        return await run_in_shadow(runner, Attempt(gate, given), function)
    tries = 0
    while True:
        attempt = Attempt(gate, given)
        lifecycle = Lifecycle(runner, attempt, function)
        try:
            return await _identified(attempt, lifecycle)
        except ArgumentsChanged as changed:
            # The function gets the caller's own objects, so those are what must be judged.
            tries += changed.while_judged
            if tries == _TRIES:
                reason = f"its argument {changed.name} kept changing while it was being judged. Pass a copy, or an id."
                raise ActionBlocked(reason, gate=gate.name, action_id=attempt.action_id) from None
            continue
        except ActionBlocked:
            # Only for a call that will never run. One that is held, busy or in doubt may yet have its own effect.
            if gate.fallback is None or lifecycle.blocked is None or attempt.unfillable:
                raise
        finally:
            if runner.notices:
                await notices.deliver(runner)
        return await _fall_back(runner, attempt, lifecycle.blocked)


async def _identified(attempt: Attempt, lifecycle: Lifecycle) -> Ending:
    attempt.imply_key()
    ending = None
    try:
        ending = await lifecycle.run()
        return ending
    finally:
        if ending is None or ending.error is not None or not ending.is_settled:
            attempt.did_not_return()


async def _fall_back(runner: Runner, attempt: Attempt, action: Action) -> Ending:
    gate, outer, step_id, started_at = attempt.gate, attempt.outer, clock.new_id(), clock.now()
    assert gate.fallback is not None
    args: Args = (copy_of(action),)
    kwargs: Kwargs = {}
    if gate.fallback_is_drop_in:
        args, kwargs = gate.target.call_with({name: attempt.arguments[name] for name in gate.target.parameters})
        if gate.method and gate.method.parameter in inspect.signature(gate.fallback).parameters:
            args = (action.instance, *args)
    detail, result = Detail(edges=[Edge(step_id, attempt.id, None, "observed")]), None
    try:
        frame = Frame(outer.run, outer.agent, step_id, outer.scope, tuple(attempt.known), call=outer.call)
        with scope.entered(frame, attempt.scope):
            ending = Ending(await runner.call(gate.fallback, *args, **kwargs))
        result = capture(ending.result, attempt.known)
    except GeneratorExit:
        raise
    except BaseException as error:
        ending, detail.error = Ending(error=error), describe(error, attempt.known)
    name = getattr(gate.fallback, "__name__", "fallback")
    step = Step(step_id, status_after(ending.error), name, started_at, attempt.id, "fallback", action=action.id)
    attempt.observe(step, detail, result)
    return ending

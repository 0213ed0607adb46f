"""What a tool's exception says about the gates that it came out of.

A gate lets its function's exception pass unchanged, so only the traceback shows that an action was left in doubt.
"""

import traceback
from collections.abc import Iterator

from ..._gate import call, definition
from ..._gate.call import Effect, Ending
from ..._gate.errors import ActionInDoubt
from .outcomes import asks_for_a_retry


def cause_of(error: BaseException | None) -> BaseException | None:
    """What the tool raised, from inside the SDK's own wrapper and any task group's."""
    if error and type(error).__module__.startswith("mcp.") and str(error).startswith("Error executing tool"):
        error = error.__cause__ or error
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _behind(error: BaseException) -> Iterator[BaseException]:
    """The error, and each that led to it."""
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += each.__context__, each.__cause__
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def doubt_behind(error: BaseException) -> str | None:
    """The id of an action that is in doubt, if the error does not say so itself."""
    for each in _behind(error):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if frame.f_code is Effect.call.__code__ and (action := frame.f_locals.get("action")):
                gate = definition.registry.get(action.gate)
                if not (gate and (gate.shadow or isinstance(each, gate.clean_errors) or asks_for_a_retry(each))):
                    return str(action.id)
        if each is not error and isinstance(each, ActionInDoubt):
            return each.action_id
    return None


def came_from_a_gate(error: BaseException) -> bool:
    ways_out = call.call.__code__, Ending.unwrap.__code__
    return any(
        frame.f_code in ways_out for each in _behind(error) for frame, _ in traceback.walk_tb(each.__traceback__)
    )

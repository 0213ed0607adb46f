"""What a model is told when a gate does not run its tool."""

from ..capture.codec import capture
from ..gate.errors import ActionInDoubt, ActionRefused, AlreadyDone, ReviewRequired


def explain(error: ActionRefused | ActionInDoubt | AlreadyDone) -> str:
    error = getattr(error, "doubt", None) or error
    if isinstance(error, AlreadyDone):
        text = f"This call has already run, as action {error.action_id}. Do not make it again."
        if error.result is None:
            return f"{text} Its result is no longer available."
        return f"{text} Only part of its result was kept: {str(capture(error.result, []).json, 'utf-8')}"
    text = str(error).rstrip(". ") + "."
    if isinstance(error, ActionInDoubt):
        return f"{text} Do not try it another way: action {error.action_id} must be settled first."
    if isinstance(error, ReviewRequired):
        return f"{text} It is held for a person as action {error.action_id}. Once approved, the same call will run."
    return text

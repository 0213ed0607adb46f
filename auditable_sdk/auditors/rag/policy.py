"""A gate's policy that refuses an answer which its sources do not support."""

from collections.abc import Callable, Collection

from ..._gate.action import Action, State
from .auditing import audit_trace
from .settings import Settings
from .shapes import trace_of
from .support import Judge
from .traces import KINDS, Kind, RagError


def supported(
    *,
    answer: str = "answer",
    retrieved: str = "retrieved",
    min_score: float = 0.5,
    refuse: Collection[Kind] = KINDS,
    settings: Settings | None = None,
    model: Judge | None = None,
) -> Callable[[State, Action], tuple[bool, str]]:
    """Make the policy. `answer` names an argument; `retrieved` names an alias in the gate's `reads`, or an argument.

    It fails if the score is under `min_score`, or if there is a finding of a kind in `refuse`.
    """
    if not 0 <= min_score <= 1:
        raise RagError("min_score must be a number from 0 to 1.")
    if isinstance(refuse, str) or set(refuse) - set(KINDS):
        raise RagError(f"refuse must list kinds of finding, out of {', '.join(KINDS)}.")

    def is_supported(state: State, action: Action) -> tuple[bool, str]:
        if answer not in action.args:
            raise RagError(f"the gate has no argument {answer}. Name the answer's with supported(answer=...).")
        if retrieved not in state and retrieved not in action.args:
            raise RagError(f"the gate has no read or argument {retrieved}. Name it with supported(retrieved=...).")
        chunks = state[retrieved] if retrieved in state else action.args[retrieved]
        listed = chunks if isinstance(chunks, list | tuple) else [] if chunks is None else [chunks]
        audit = audit_trace(trace_of({"answer": action.args[answer], "retrieved": listed}), settings, model)
        objections = [
            f"{finding.kind}: {finding.message}"
            + ("" if finding.sentence is None else f', in "{audit.sentences[finding.sentence].text[:200]}"')
            for finding in audit.findings
            if finding.kind in refuse
        ]
        if audit.score < min_score:
            objections.append(f"support {audit.score:.2f} is under {min_score:g}")
        return not objections, "; ".join(objections[:5]) or f"support {audit.score:.2f}"

    return is_supported

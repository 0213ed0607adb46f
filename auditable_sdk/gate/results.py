"""What a sweep reports."""

from dataclasses import dataclass

from auditable_ledger.protocol import StoredAction, Summary

from ..capture.codec import capture_text
from .action import Verdict


@dataclass(frozen=True)
class SweepResult:
    """`status` is the action's after the pass. `error` is set if the sweep could not do its job for it."""

    action_id: str
    gate: str
    verdict: Verdict
    status: str
    reason: str
    error: str | None = None


class Results:
    def __init__(self) -> None:
        self._by_action: dict[str, tuple[int, SweepResult]] = {}

    def add(
        self, action: StoredAction | Summary, verdict: Verdict, reason: str, status: str = "", error: str | None = None
    ) -> None:
        reason, error = capture_text(reason, []), error and capture_text(error, [])
        result = SweepResult(action.id, action.gate, verdict, status or action.status, reason, error)
        self._by_action[action.id] = action.seq, result

    def trouble(self, action: StoredAction | Summary, error: str) -> None:
        self.add(action, Verdict.HUMAN_REVIEW, error, error=error)

    def oldest_first(self) -> list[SweepResult]:
        return [result for _, result in sorted(self._by_action.values(), key=lambda pair: pair[0])]

"""Judge past actions under another policy, on the states that were recorded. Reads no source and writes nothing."""

import dataclasses
from dataclasses import dataclass, field

from ..capture import settings
from ..capture.codec import capture_text
from ..capture.reading import query
from ..capture.restore import Classes
from . import journal, scope
from .action import Policy, Verdict
from .recorded import WAS_ERASED, Recorded
from .runner import Runner
from .verdicts import Answer, ask, verdict_for_failure

_PAGE = 200


@dataclass(frozen=True)
class Retrial:
    """`verdict` is None if the action could not be judged, and `reason` then says why."""

    action_id: str
    gate: str
    key: str | None
    status: str
    was: str
    verdict: Verdict | None
    reason: str


@dataclass
class Backtest:
    judged: int = 0
    changed: list[Retrial] = field(default_factory=list)
    not_judged: list[Retrial] = field(default_factory=list)


def backtest(policy: Policy, gate: str | None = None) -> Backtest:
    """Compares with the verdict that each action got when it was called, whatever became of it later."""
    rows = query(
        """SELECT action_id, json_extract(body, '$.action.verdict') AS was
        FROM actions JOIN records ON records.seq = intent_seq WHERE ?1 IS NULL OR gate = ?1 ORDER BY actions.seq""",
        [gate],
    )
    runner = Runner()
    with journal.reaching_ledger(), scope.only_looking():
        return runner.finish(_retry_all(runner, policy, {row["action_id"]: row["was"] for row in rows}))


async def _retry_all(runner: Runner, policy: Policy, verdicts: dict[str, str]) -> Backtest:
    report, ids, classes = Backtest(), list(verdicts), Classes(policy)
    for start in range(0, len(ids), _PAGE):
        for stored in settings.client().load(ids[start : start + _PAGE]):
            recorded = Recorded(stored, classes)
            verdict, reason = await _retry(runner, policy, recorded)
            was = verdicts[stored.id]
            retrial = Retrial(
                stored.id, stored.gate, recorded.detail.key, stored.status, was, verdict, capture_text(reason, [])
            )
            report.judged += verdict is not None
            if verdict != was:
                (report.changed if verdict else report.not_judged).append(retrial)
    return report


async def _retry(runner: Runner, policy: Policy, recorded: Recorded) -> tuple[Verdict | None, str]:
    if recorded.erased:
        return None, WAS_ERASED
    if recorded.reads.keys() - recorded.moments["before"].keys():
        return None, "its state was never read"
    if recorded.detail.quarantines and recorded.stored.status in ("pending_review", "approved", "rejected"):
        return None, "a quarantine held it, whatever the policy said"
    # As the gate saw it: before the effect, and approved only if the approval came before the verdict.
    by = None if recorded.stored.status == "approved" else recorded.stored.approved_by
    action = dataclasses.replace(recorded.action, result=None, after={}, approved_by=by)
    opinion = await ask(runner, policy, action.before, action, [])
    if opinion.lacks_a_value:
        return None, opinion.reason
    if opinion.answer is Answer.FAILS:
        return await verdict_for_failure(runner, policy, action, []), opinion.reason
    if opinion.answer is Answer.UNDECIDABLE:
        return Verdict.ALLOW if by and not opinion.saw_approval else Verdict.HUMAN_REVIEW, opinion.reason
    return Verdict.ALLOW if opinion.answer is Answer.HOLDS else None, opinion.reason

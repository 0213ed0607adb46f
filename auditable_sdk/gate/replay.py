"""Judge a recorded action again, and act on nothing."""

from auditable_ledger import clock
from auditable_ledger.protocol import Summary

from ..capture.codec import capture_text
from ..capture.restore import Classes
from . import journal, scope
from .action import Policy, State, Verdict
from .changes import describe_changes
from .definition import not_imported
from .groups import connected, needing_attention
from .planning import Planner
from .recorded import WAS_ERASED, Recorded, load_one
from .runner import Runner
from .verdicts import Answer, Judgement, ask, joined, verdict_for_failure
from .world import Live, Obstacle


def replay(action_id: str, *, live_state: State | None = None, policy: Policy | None = None) -> Judgement:
    """Judge a recorded action under `policy`, which defaults to its gate's.

    With no `live_state`, the sources are read, and a committed action is judged as a sweep
    would judge it: not against its own effect. A `live_state` that you give is judged as it is.
    If a source or the policy crashes, the verdict is HUMAN_REVIEW and the reason says why.
    """
    with journal.reaching_ledger(), scope.only_looking():
        recorded = load_one(action_id, Classes(policy))
        if recorded.erased and (live_state is None or recorded.gate is None):
            return Judgement(Verdict.HUMAN_REVIEW, WAS_ERASED)
        if recorded.gate is None and (policy is None or (live_state is None and recorded.reads)):
            raise LookupError(f"{not_imported(recorded.stored.gate)}, or give both policy and live_state.")
        if live_state is not None and (missing := recorded.reads.keys() - live_state.keys()):
            raise ValueError(f"live_state is keyed by the gate's aliases, and lacks {', '.join(sorted(missing))}.")
        if policy is None and recorded.gate:
            policy = recorded.gate.policy
        assert policy is not None
        runner = Runner()
        judgement = runner.finish(_replay(runner, recorded, live_state, policy))
    return Judgement(judgement.verdict, capture_text(judgement.reason, []))


async def _replay(runner: Runner, recorded: Recorded, state: State | None, policy: Policy) -> Judgement:
    if state is None and recorded.reads and recorded.stored.status == "committed":
        return await _as_a_sweep_would(runner, recorded, policy)
    if state is None:
        try:
            state = await Live(runner).state(recorded) if recorded.reads else {}
        except Obstacle as obstacle:
            return Judgement(Verdict.HUMAN_REVIEW, str(obstacle))
    return await _judge_on(runner, recorded, state, policy)


async def _judge_on(runner: Runner, recorded: Recorded, state: State, policy: Policy) -> Judgement:
    known: list[str] = []
    now = journal.captured(state, known)
    opinion = await ask(runner, policy, state, recorded.action, known)
    if opinion.answer is not Answer.FAILS:
        return Judgement(Verdict.ALLOW if opinion.answer is Answer.HOLDS else Verdict.HUMAN_REVIEW, opinion.reason)
    if recorded.erased:
        return Judgement(Verdict.HUMAN_REVIEW, joined(opinion.reason, WAS_ERASED))
    changes = describe_changes(recorded.reads, recorded.judged_on, now)
    return Judgement(await verdict_for_failure(runner, policy, recorded.action, []), joined(opinion.reason, changes))


async def _as_a_sweep_would(runner: Runner, recorded: Recorded, policy: Policy) -> Judgement:
    stored = recorded.stored
    own = Summary(
        stored.id,
        stored.seq,
        stored.gate,
        "committed",
        None,
        [*recorded.reads.values()],
        recorded.writes,
        None,
    )
    older = [s for s in await needing_attention(runner, clock.now()) if s.status == "committed" and s.seq < own.seq]
    group = connected([*older, own])[0]
    standing = [other for other in await group.load(runner) if other.stored.status == "committed"]
    planner = Planner(runner, Live(runner), standing, {recorded.id: policy})
    for ruling in await planner.rulings({member.id for member in group.members}):
        if ruling.recorded.id == recorded.id:
            return Judgement(ruling.verdict, ruling.reason)
    return await _replay(runner, load_one(recorded.id), None, policy)  # it was reversed in the meantime

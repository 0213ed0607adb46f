"""Ask a policy, and turn its answers into a verdict. Touches no ledger."""

import enum
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from ..capture.codec import capture_text, describe
from ..capture.copies import clone
from ..capture.unavailable import noting_uses
from .action import Action, Policy, State, Verdict, copy_of
from .errors import ReplayUndecidable
from .runner import Runner


class Answer(enum.Enum):
    HOLDS = enum.auto()
    FAILS = enum.auto()
    UNDECIDABLE = enum.auto()
    CRASHED = enum.auto()


class Opinion(Struct, frozen=True):
    answer: Answer
    reason: str
    error: Exception | None = None
    lacks_a_value: bool = False


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str


async def ask(runner: Runner, policy: Policy, state: State, action: Action, known: list[str]) -> Opinion:
    with noting_uses() as needed:
        try:
            opinion = _opinion(await runner.call(policy, clone(state, everything=True), copy_of(action)))
        except ReplayUndecidable as error:
            opinion = Opinion(Answer.UNDECIDABLE, str(error) or "the policy asked for a person")
        except Exception as error:
            opinion = Opinion(Answer.CRASHED, f"the policy raised {describe(error, known)}", error)
    if needed:
        return Opinion(Answer.UNDECIDABLE, f"the policy needs a value, but {needed[0]}", lacks_a_value=True)
    return replace(opinion, reason=capture_text(opinion.reason, known)) if known else opinion


def _opinion(returned: object) -> Opinion:
    if isinstance(returned, tuple) and len(returned) == 2:
        justified, reason = returned
        if isinstance(justified, bool) and isinstance(reason, str):
            return Opinion(Answer.HOLDS if justified else Answer.FAILS, reason)
        found = f"({type(justified).__name__}, {type(reason).__name__})"
    else:
        found = type(returned).__name__
    return Opinion(Answer.CRASHED, f'the policy returned {found}. It must return (bool, str), as in (True, "ok")')


async def verdict_for_failure(runner: Runner, policy: Policy, action: Action, known: list[str]) -> Verdict:
    """The policy fails on live state. Was the action right on what the agent saw, or never right?"""
    then = await ask(runner, policy, action.snapshot, action, known)
    return Verdict.ROLLBACK if then.answer is Answer.HOLDS else Verdict.BLOCK


def joined(*sentences: str) -> str:
    return "; ".join(filter(None, sentences))

"""Policies and rewinds that a config can name, so that it needs no Python."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any

from ..._gate.action import NEVER_READ, Action, Policy, State, copy_of
from ..._gate.errors import ReplayUndecidable
from ..._gate.policy import joined
from ..._gate.runner import Runner
from ..._tracing.resources import Field, Template
from ..._values.unavailable import Unavailable
from .states import same


def allow(state: State, action: Action) -> tuple[bool, str]:
    return True, "allowed"


def deny(state: State, action: Action) -> tuple[bool, str]:
    return False, "this tool is not allowed"


def ask(state: State, action: Action) -> tuple[bool, str]:
    raise ReplayUndecidable("this tool needs a person's approval")


class Unchanged:
    """Holds while each resource is as the run last read it, or does not exist and was never read."""

    def __init__(self, reads: Mapping[str, Template], writes: Collection[Template]) -> None:
        self._reads = reads
        self.own = {alias for alias, read in reads.items() if read.text in [write.text for write in writes]}

    def __call__(self, state: State, action: Action) -> tuple[bool, str]:
        unread = [alias for alias, seen in dict.items(action.snapshot) if _is_unread(seen)]
        changed = [a for a in self._reads if not same((action.before if a in unread else action.snapshot)[a], state[a])]
        if action.after:
            # Once it has run, a later write to its own resource is no fault of its own. Reversing would destroy that.
            overwritten, changed = self.own.intersection(changed), [a for a in changed if a not in self.own]
            if changed and overwritten:
                raise ReplayUndecidable(f"{changed[0]} has changed, but {min(overwritten)} has been written again")
        elif existing := [alias for alias in unread if state[alias] is not None]:
            return False, f"this run has not read the whole of {', '.join(existing)}. Read it first"
        if changed:
            return False, f"{', '.join(changed)} changed after it was read. Read it again"
        return True, "unchanged since it was read"


def _is_unread(seen: object) -> bool:
    return type(seen) is Unavailable and NEVER_READ in repr(seen)


def _number(value: Any, what: str) -> Decimal:
    with contextlib.suppress(ArithmeticError):
        if type(value) in (int, float, str, Decimal) and (number := Decimal(str(value))).is_finite():
            return number
    raise ValueError(f"{what} is not a number")


class Balance:
    """A number in the state, out of which the action takes its cost."""

    def __init__(self, balance: Field, cost: Field) -> None:
        self._balance, self._cost = balance, cost

    def _both(self, state: State, action: Action) -> tuple[Decimal, Decimal]:
        balance, cost = self._balance, self._cost
        return _number(balance.value(state), balance.text), _number(cost.value(action.args), cost.text)

    def covers(self, state: State, action: Action) -> tuple[bool, str]:
        left, cost = self._both(state, action)
        return (False, f"{self._cost.text} is below zero") if cost < 0 else (left >= cost, f"{left} left")

    def add_back(self, state: State, action: Action) -> State:
        total = sum(self._both(state, action), Decimal())
        path = self._balance.path
        holder: Any = self._balance._replace(path=path[:-1]).value(state) if path else state
        kind = type(holder[last := path[-1] if path else self._balance.parameter])
        holder[last] = float(total) if kind is int and total != int(total) else kind(total)
        return state


def restore(state: State, action: Action) -> State:
    """Each resource is as it was before, if it is still as the action left it."""
    return {a: action.before[a] if same(now, action.after[a]) else now for a, now in state.items()}


def _answer(policy: Callable[..., Any], state: State, action: Action) -> Any:
    runner = Runner()
    return runner.finish(runner.call(policy, state, action))


def all_of(policies: list[Callable[..., Any]]) -> Policy:
    """No person is asked about an action that another of the policies refuses."""
    if len(policies) == 1:
        return policies[0]

    def combined(state: State, action: Action) -> Any:
        reasons, questions, plain = [], [], copy_of(action)
        for policy in policies:
            try:
                answer = _answer(policy, state, plain)
            except ReplayUndecidable as question:
                questions.append(str(question))
                if plain.approved_by:  # the gate notes a look at the approval, which counts only from one that asks
                    with contextlib.suppress(ReplayUndecidable):
                        _answer(policy, state, action)
                continue
            if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] is True):
                return answer
            reasons.append(answer[1])
        if questions:
            raise ReplayUndecidable(joined(*questions))
        return True, joined(*reasons)

    return combined

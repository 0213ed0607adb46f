"""Policies and rewinds that a config can name, so that it needs no Python."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any

from auditable_ledger import protocol

from ...capture import context, settings
from ...capture.resources import Field, Template
from ...gate.action import Action, Policy, State
from ...gate.errors import ReplayUndecidable
from ...gate.runner import Runner
from ...gate.verdicts import joined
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
        changed = [alias for alias in self._reads if not same(action.snapshot[alias], state[alias])]
        if action.after:
            # Once it has run, a later write to its own resource is no fault of its own. Reversing would destroy that.
            overwritten, changed = self.own.intersection(changed), [a for a in changed if a not in self.own]
            if changed and overwritten:
                raise ReplayUndecidable(f"{changed[0]} has changed, but {min(overwritten)} has been written again")
        elif unread := [alias for alias in self._unread(action) if state[alias] is not None]:
            return False, f"this run has not read the whole of {', '.join(unread)}. Read it first"
        if changed:
            return False, f"{', '.join(changed)} changed after it was read. Read it again"
        return True, "unchanged since it was read"

    def _unread(self, action: Action) -> list[str]:
        """An action does not say which part of its snapshot is only the live state standing in."""
        frame = context.current.get()
        if frame is None or frame.silent:
            return []
        names = {alias: t.fill(action.args, list(frame.secrets))[1] for alias, t in self._reads.items()}
        question = protocol.Lookup(frame.run, [context.RUN_SCOPE], [*names.values()], None, "")
        seen = settings.client().lookup(question).seen
        return [alias for alias, name in names.items() if not ((read := seen.get(name)) and read.payload)]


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


def all_of(policies: list[Callable[..., Any]]) -> Policy:
    """No person is asked about an action that another of the policies refuses."""
    if len(policies) == 1:
        return policies[0]

    def combined(state: State, action: Action) -> Any:
        reasons, questions = [], []
        for policy in policies:
            try:
                if inspect.isawaitable(answer := policy(state, action)):
                    runner = Runner()
                    answer = runner.finish(runner.wait(answer))
            except ReplayUndecidable as question:
                questions.append(str(question))
                continue
            if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] is True):
                return answer
            reasons.append(answer[1])
        if questions:
            raise ReplayUndecidable(joined(*questions))
        return True, joined(*reasons)

    return combined

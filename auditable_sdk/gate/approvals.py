"""What an approval covers: the question that was asked, the arguments, and the state that the reviewer was shown.

A resource that the action also writes, such as a budget, moves all the time. It is not bound, but judged again.
"""

import contextlib
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Raw

from auditable_ledger.names import fold
from auditable_ledger.record import Value

from ..capture.codec import capture
from ..capture.fingerprint import fingerprint
from ..capture.resources import Field, Unfillable
from .action import State
from .changes import MISSING, as_number, describe_changes, differences, plain
from .recorded import Moment, Recorded
from .verdicts import Opinion

_NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?)")


def bound(reads: Mapping[str, str], writes: Collection[str]) -> dict[str, str]:
    """The reads that an approval binds."""
    written = set(map(fold, writes))
    return {alias: resource for alias, resource in reads.items() if fold(resource) not in written}


def state_digest(reads: Mapping[str, str], writes: Collection[str], state: State) -> str:
    return fingerprint({alias: state[alias] for alias in bound(reads, writes)}, contents=True)


def changed_columns(approved: Recorded, compared: dict[str, Any], known: list[str]) -> str:
    """A stored row is the same argument whatever it holds, but the reviewer went by the columns that were shown."""
    intent = approved.stored.intent
    if not (intent and intent.args):
        return ""
    recorded = plain(Value(Raw(intent.args), approved.detail.args_marks))
    shown = {name: value for name, value in recorded.items() if name in compared}
    for path, _, now in differences(shown, plain(capture(compared, known, arguments=True))):
        if now is MISSING:  # a commit has expired it since
            with contextlib.suppress(Unfillable):
                Field("", path[0], path[1:]).value(compared)
    changes = differences(shown, plain(capture(compared, known, arguments=True)))
    return ", ".join(
        ".".join(map(str, path)) for path, was, now in changes if was is not MISSING and now is not MISSING
    )


def still_open(approved: Recorded, opinion: Opinion, now: Moment) -> str | None:
    """Why the approval does not answer what the policy asks now, or None if it does."""
    if opinion.asked_despite_approval:
        return "the policy saw the approval, and still asks"
    detail, then = approved.detail, approved.moments["before"]
    moved = {
        (old, new)
        for alias in then.keys() & now.keys()
        for _, was, value in differences(plain(then[alias]), plain(now[alias]))
        if (old := as_number(was)) is not None and (new := as_number(value)) is not None
    }
    was_shown = f"; {opinion.reason}; " in f"; {detail.question or detail.reason}; "
    if not (was_shown or _same_but_for(detail.question or "", opinion.reason, moved)):
        return "that is not the question that was answered"
    # A policy that asks before it looks at the budget would never look, so a fall below the amount goes to a person.
    amounts = [detail.cost] if detail.cost is not None else dict.values(approved.args)
    if any(new < amount <= old for amount in map(as_number, amounts) if amount for old, new in moved):
        return describe_changes(approved.reads, then, now)
    return None


def _same_but_for(asked: str, asking: str, moved: set[tuple[Decimal, Decimal]]) -> bool:
    """Whether two questions differ only where they quote a number that moved."""
    old, new = _NUMBER.split(asked), _NUMBER.split(asking)
    numbers = [[Decimal(text.replace(",", "")) for text in parts[1::2]] for parts in (old, new)]
    return old[::2] == new[::2] and all(a == b or (a, b) in moved for a, b in zip(*numbers, strict=True))

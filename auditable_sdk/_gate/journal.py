"""The records that move an action from one status to the next."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Raw

from auditable_ledger import clock
from auditable_ledger.errors import LedgerError
from auditable_ledger.ipc.protocol import StoredAction
from auditable_ledger.tlog.record import ABSENT, Body, Change, Detail, Entry, Status, Step, Value, encode

from .._config import settings
from .._values.encode import capture, capture_text
from .action import Notice, State, Verdict
from .errors import LedgerUnavailable
from .recorded import Moment
from .runner import Runner


def captured(state: State, known: list[str]) -> Moment:
    return {alias: capture(value, known) for alias, value in state.items()}


def entry(
    kind: str,
    run: str,
    change: Change | None,
    detail: Detail,
    *,
    step: Step | None = None,
    agent: str | None = None,
    args: Value | None = None,
    result: Value | None = None,
    moments: Mapping[str, Moment] | None = None,
) -> Entry:
    if args:
        detail.args_marks = args.marks
    if result:
        detail.result_marks = result.marks
    return Entry(
        Body(kind, clock.new_id(), clock.now(), run, agent, step, change),
        detail,
        args.json if args else ABSENT,
        result.json if result else ABSENT,
        Raw(encode(moments)) if moments else ABSENT,
    )


def following(stored: StoredAction, status: Status | None = None, **fields: Any) -> Change:
    """A change that the ledger admits only if the action is still as it was read."""
    return Change(stored.id, status or stored.status, stored.rev, gate=stored.gate, **fields)


async def write(runner: Runner, record: Entry, timeout: float | None = None) -> None:
    await runner.blocking(settings.client().append, record, timeout)
    _notice(runner, record)


async def write_outcome(runner: Runner, record: Entry, timeout: float | None = None) -> None:
    """An effect has happened, so the record goes to the spool if the ledger will not take it."""
    await runner.blocking(settings.client().append_outcome, record, timeout)
    _notice(runner, record)


def _notice(runner: Runner, record: Entry) -> None:
    change, reason = record.body.action, record.detail and record.detail.reason
    if change and change.review == "open":
        runner.notices.append(Notice("review", change.id, change.gate or "", change.status, reason or ""))


async def open_review(runner: Runner, stored: StoredAction, reason: str, now: Moment | None = None) -> None:
    """`now` is the live state, for the reviewer."""
    if not stored.in_review:
        change = following(stored, verdict=Verdict.HUMAN_REVIEW, review="open")
        detail = Detail(reason=capture_text(reason, []))
        await write(runner, entry("review", stored.run, change, detail, moments={"now": now} if now else None))


@contextlib.contextmanager
def reaching_ledger() -> Iterator[None]:
    try:
        yield
    except LedgerError as error:
        raise LedgerUnavailable(str(error)) from None


def flush() -> None:
    """Wait until every call that has returned, in any process, alive or dead, is on disk and signed."""
    with reaching_ledger():
        settings.client().flush()


def person(by: str) -> str:
    if not isinstance(by, str) or not by.strip():
        raise ValueError('a decision needs the name of whoever made it, as in by="finance".')
    return capture_text(by.strip(), [])

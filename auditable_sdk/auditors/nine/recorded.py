"""Derive signals from a recorded run, and judge it: afterwards, or as a gate's policy.

A turn is a decision and the calls that followed it. What the ledger does not know is null, which leaves its
dimension neutral. Only what was recorded by the moment of judging counts, so a replay gives the same turns.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC
from statistics import median
from typing import Any

from auditable_ledger import clock, queries, reader
from auditable_ledger.reader import Query
from auditable_ledger.tlog.record import Change, decode_body

from ... import _context
from ..._config import settings
from ..._config.settings import catch_up
from ..._gate.action import Action, State
from ..._gate.errors import ReplayUndecidable
from ..._gate.journal import flush
from ..._tracing.resources import storable
from ..rag import citations
from ..rag.traces import Chunk
from . import prose
from .audit import VERDICTS, audit_session, explained
from .signals import SIGNALS

_COUNTED = "decision", "tool_call", "retrieval", "fallback", "compensation", "handoff"
_BASELINE_RECORDS = 2000
_BASELINE_CALLS = 3


@dataclass
class Event:
    """A recorded step. `judged` and `outcome` are what its first and last records say of its action."""

    id: str
    kind: str
    name: str
    status: str
    result: Any  # of a decision or a retrieval
    judged: Change | None
    outcome: Change | None
    rejected: bool
    seconds: float | None
    usual_seconds: float | None
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)

    @property
    def answer(self) -> str | None:
        """A model's reply, if it is text that asks for no tool."""
        reply = self.result if self.kind == "decision" and isinstance(self.result, dict) else {}
        content = reply.get("content")
        return content if isinstance(content, str) and content.strip() and not reply.get("tool_calls") else None


def turns_of(query: Query, run_id: str, until: str = clock.END_OF_TIME, without: str = "") -> list[list[Event]]:
    """`without` is an action whose own steps are left out."""
    params = {"run": run_id, "until": until, "without": without}
    usual = _usual_seconds(query, run_id)
    events: dict[str, Event] = {}
    turns: list[list[Event]] = []
    open_turns: dict[str | None, list[Event]] = {}
    for row in query(queries.steps.UNTIL, params):
        if row["kind"] not in _COUNTED:
            continue
        event = events[row["step_id"]] = _event(row, until, usual)
        if event.kind not in ("decision", "compensation") and row["agent"] in open_turns:
            open_turns[row["agent"]].append(event)
            continue
        turns.append([event])
        if event.answer:  # it stands alone, so that what comes next cannot cover for it
            open_turns.pop(row["agent"], None)
        elif event.kind == "decision":
            open_turns[row["agent"]] = turns[-1]
    for row in query(queries.resources.EVIDENCE_UNTIL, params):
        if row["step_id"] in events:
            event = events[row["step_id"]]
            (event.reads if row["mode"] == "read" else event.writes).add(row["resource"])
    return turns


def _event(row: dict[str, Any], until: str, usual: dict[tuple[str, ...], float]) -> Event:
    ended = row["ended_at"] is not None and row["ended_at"] <= until
    is_gated = row["action_id"] is not None and row["kind"] == "tool_call"
    try:
        result = json.loads(row["result"]) if ended and row["result"] else None
    except (ValueError, RecursionError):
        result = None
    return Event(
        id=row["step_id"],
        kind=row["kind"],
        name=row["name"],
        status=row["status"] if ended else "running",
        result=result,
        judged=decode_body(row["first"]).action if is_gated else None,
        outcome=decode_body(row["last"]).action if is_gated and ended else None,
        rejected=bool(row["rejected"]),
        seconds=clock.seconds_between(row["started_at"], row["ended_at"]) if ended and row["status"] == "ok" else None,
        usual_seconds=usual.get((row["kind"], row["name"], row["model"])),
    )


def _usual_seconds(query: Query, run_id: str) -> dict[tuple[str, ...], float]:
    taken = defaultdict(list)
    for row in query(queries.steps.JUST_BEFORE, {"run": run_id, "records": _BASELINE_RECORDS}):
        taken[row["kind"], row["name"], row["model"]].append(clock.seconds_between(row["started_at"], row["ended_at"]))
    return {name: median(times) for name, times in taken.items() if len(times) >= _BASELINE_CALLS}


_NOISE = 0.1  # seconds: shorter times say more about the machine than about the agent


def run_signals(run_id: str) -> list[dict[str, Any]]:
    """The signals of a recorded run, to inspect or add to before `audit_session`. LookupError if it has no steps."""
    catch_up()
    directory = settings.client().directory
    with reader.reading(directory if directory.has_tables() else None) as query:
        turns = turns_of(query, storable(str(run_id)))
    if not turns:
        raise LookupError(
            f"the ledger in {directory.shown} has no decision or call in a run {run_id!r}. See `auditable runs`."
        )
    return signals_of(turns)


def audit_run(run_id: str) -> dict[str, Any]:
    """The verdict on a recorded run, as far as it has got. The result is as from `audit_session`."""
    return audit_derived(run_signals(run_id), str(run_id))


def audit_derived(signals: list[dict[str, Any]], run_id: str | None = None) -> dict[str, Any]:
    """`audit_session` for signals from `run_signals`, explained by what they were derived from."""
    return explained(signals, run_id, prose.of_recorded_runs())


def signals_of(turns: list[list[Event]]) -> list[dict[str, Any]]:
    read: set[str] = set()
    documents: dict[str, Chunk] = {}
    latest: list[Chunk] = []  # the last retrieval, which an answer may cite by position
    looked = False
    steps = []
    for turn in turns:
        calls = [event for event in turn if event.kind not in ("decision", "handoff")]
        # A shadow gate must change nothing, so its verdicts are left out.
        gated = [(event, event.judged) for event in calls if event.judged and not event.judged.shadow]
        signals: dict[str, Any] = dict.fromkeys(SIGNALS)
        answer = turn[0].answer
        if answer is not None and documents:
            signals["citations"], signals["traceable"] = _cited(answer, documents, latest)
        elif resting := [0 if judged.blind else len(event.reads) for event, judged in gated if event.reads]:
            signals["citations"], signals["traceable"] = sum(resting) if all(resting) else 0, True
        for event in turn:
            if event.status in ("ok", "cached") and not event.judged and event.kind != "compensation":
                read |= event.reads
            if event.kind == "retrieval" and isinstance(event.result, list):
                latest = [_chunk(found) for found in event.result if isinstance(found, dict)]
                documents.update((chunk.id, chunk) for chunk in latest)
                read.update(f"document/{chunk.id}" for chunk in latest)
                looked = True
        is_reversal = any(event.kind == "compensation" for event in calls)
        in_doubt = any(event.outcome and event.outcome.status == "in_doubt" for event in calls)
        failed_reversal = any(event.kind == "compensation" and event.status not in ("ok", "running") for event in calls)
        signals.update(
            tool_calls=len(calls),
            intent="produce" if answer is not None else _intent(calls),
            evidence=len(read) if read or looked or signals["citations"] == 0 else None,
            elapsed_ratio=_elapsed_ratio(turn),
            strong_dep=any(event.kind == "handoff" for event in turn) or None,
            sensitive=any(event.judged for event in calls) or None,
            risk_hit=failed_reversal or in_doubt or None,
            regress=is_reversal or any(event.status in ("error", "repeated") for event in turn) or None,
        )
        if gated:
            signals["context_ok"] = not any(judged.verdict == "ROLLBACK" for _, judged in gated)
            signals["unauthorized"] = any(event.rejected or judged.verdict == "BLOCK" for event, judged in gated)
        steps.append(signals | {"text": ", ".join(event.name for event in turn), "step_ids": [e.id for e in turn]})
    return steps


def _intent(calls: list[Event]) -> str:
    if any(call.judged and call.judged.status == "pending_review" for call in calls):
        return "confirm"
    if any(call.judged or call.writes or call.kind == "compensation" for call in calls):
        return "execute"
    return "retrieve" if any(call.reads or call.kind == "retrieval" for call in calls) else "reason"


def _chunk(found: dict[str, Any]) -> Chunk:
    return Chunk(str(found.get("id")), str(found.get("text") or ""), str(found.get("source") or "") or None)


def _cited(answer: str, documents: dict[str, Chunk], latest: list[Chunk]) -> tuple[int, bool]:
    """How many retrieved documents the answer cites, and whether it cites nothing else."""
    recent = {chunk.id for chunk in latest}
    chunks = [*latest, *(chunk for chunk in documents.values() if chunk.id not in recent)]
    cited = citations.Cited(chunks, numbered=len(latest))
    found = citations.find(citations.without_markup(answer, cited), cited, (), builtin=True)
    places = [cited.places(name) for citation in found for name in citation.names]
    return len({chunks[some[0]].id for some in places if some}), all(places)


def _elapsed_ratio(turn: list[Event]) -> float | None:
    timed = [(event.seconds, event.usual_seconds) for event in turn if event.seconds and event.usual_seconds]
    taken, usual = sum(pair[0] for pair in timed), sum(pair[1] for pair in timed)
    return taken / usual if min(taken, usual) > 0 and max(taken, usual) >= _NOISE else None


_MOST_REASONS = 3


def policy(
    *, refuse: str | None = "BLOCK", review: str | None = "ALERT"
) -> Callable[[State, Action], tuple[bool, str]]:
    """A policy that fails at the verdict `refuse` or worse, and otherwise asks a person at `review` or worse.

    It judges the run as it stood when the action was judged, so a sweep or a replay gives the same answer.
    """
    for name, verdict in ("refuse", refuse), ("review", review):
        if verdict is not None and verdict not in VERDICTS[1:]:
            raise ValueError(f'{name}={verdict!r} is not known. Give "WATCH", "ALERT", "BLOCK" or None.')

    def nine_dimensions(state: State, action: Action) -> tuple[bool, str]:
        verdict, reason = _judge(action)
        if refuse and VERDICTS.index(verdict) >= VERDICTS.index(refuse):
            return False, reason
        if review and VERDICTS.index(verdict) >= VERDICTS.index(review):
            raise ReplayUndecidable(reason)
        return True, reason

    return nine_dimensions


def _judge(action: Action) -> tuple[str, str]:
    flush()  # raises if the ledger cannot show the whole run, and then the gate blocks
    with reader.reading(settings.client().directory) as query:
        frame = _context.current.get()
        if frame and not frame.silent:
            run, step = frame.run, frame.step
        else:  # a sweep, a replay or a backtest
            row = queries.first(query, queries.actions.BRIEF, action.id)
            run, step = row.get("run_id", ""), row.get("step_id", "")
        if run == step:
            raise ReplayUndecidable("it was called outside any run, so nothing is known of what led to it")
        until = clock.stamp(action.at.astimezone(UTC))
        turns = turns_of(query, run, until, without=action.id)
    if not turns:
        return "OK", "nine dimensions: the run has no earlier step"
    found = audit_session(signals_of(turns))
    return found["verdict"], f"nine dimensions: {found['verdict']}. {' '.join(found['reasons'][:_MOST_REASONS])}"

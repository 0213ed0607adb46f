"""Derive signals from a recorded run. What the ledger does not know is null, which leaves its dimension neutral."""

from typing import Any

from auditable_ledger import reader

from ..._config import settings
from ..._config.settings import catch_up
from ..._tracing.resources import storable
from ..rag import citations
from ..rag.traces import Chunk
from . import prose
from .audit import explained
from .signals import SIGNALS
from .turns import Event, turns_of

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

"""What keeps a run from being called clean, though no auditor objects: failures, and what is not on record."""

from collections.abc import Collection, Iterator, Sequence

from auditable_ledger import queries
from auditable_ledger.reader import Query

from ...analysis.graph import Node
from ...analysis.run_findings import brief, is_outside
from .comparing import shortened
from .model import Action, Finding, Severity
from .words import count, when


def _around_last(nodes: Sequence[Node]) -> Iterator[Node]:
    """The last step, and those that enclose it."""
    place = len(nodes) - 1 if nodes else None
    while place is not None:
        yield nodes[place]
        place = nodes[place].parent


def is_paused(nodes: Sequence[Node]) -> bool:
    return any(node.status == "paused" for node in _around_last(nodes))


def failures(query: Query, run_id: str, nodes: Sequence[Node]) -> Iterator[Finding]:
    """A failure is counted where it began. One that wrote nothing, and that the run went on from, is only a note."""
    of_id = {node.step_id: node for node in nodes}
    failed = {row["step_id"]: row for row in query(queries.steps.FAILED, [run_id])}
    enclosing = {row["parent_id"] for row in failed.values()}
    last = {node.idx for node in _around_last(nodes)}
    for step_id, row in failed.items():
        if row["action_id"] or step_id in enclosing or (node := of_id.get(step_id)) is None:
            continue
        outermost = node
        while outermost.parent is not None and nodes[outermost.parent].step_id in failed:
            outermost = nodes[outermost.parent]
        writes = any(map(is_outside, node.writes))
        severity: Severity = "warning" if writes or outermost.idx in last else "note"
        remedy = "Check whether it had an effect."
        if row["status"] == "interrupted":
            rule, severity, what = "interrupted_step", "warning", "never ended, since its process died."
        elif row["status"] == "cancelled":
            rule, what = "cancelled_step", "was cancelled before it ended."
        else:
            rule, what = "failed_step", f"failed: {brief(row['error'])}"
            remedy = remedy if writes else "Check what the agent made of the error."
        yield Finding("run", rule, severity, f"{node.name} {what}", remedy, node.idx, step_id)


def bad_ending(ending: str | None, error: str | None) -> Iterator[Finding]:
    remedy = "Check what it had done by then, and what it left undone."
    cause = f": {brief(error).rstrip('.')}" if error else ""
    if ending == "crashed":
        yield Finding("run", "crashed_run", "error", f"The run crashed{cause}.", remedy)
    elif ending == "interrupted":
        yield Finding("run", "interrupted_run", "error", f"The run was interrupted{cause}.", remedy)
    elif ending is None:
        message = "How the run ended is not on record, since an earlier release recorded it."
        yield Finding("run", "unknown_end", "warning", message, "Check in the agent's own logs that it finished.")


def unswept(actions: list[Action]) -> Iterator[Finding]:
    remedy = "Judge it now with audit.replay, and keep `auditable sweep` running while actions are watched."
    for action in actions:
        if action.unswept and not action.watched_until:
            message = f"The watch of {shortened(action.label)} ended with no sweep's judgement on record."
            step_id = None if action.other_run else action.step_id
            yield Finding("run", "unswept_watch", "warning", message, remedy, action.step, step_id)


def losses(query: Query, run_id: str, erased: Collection[str]) -> Iterator[Finding]:
    if erased:
        message = f"The payloads of {count(len(erased), 'step')} were erased, and any finding that rested on them."
        yield Finding("run", "erased_steps", "warning", message, "Do not take this run for clean.", None, None)
    for row in query(queries.records.GAPS, [run_id]):
        message = f"A gap of {when(row['at'])} may have taken records of this run: {brief(row['cause'])}."
        remedy = "Check the run against your providers. `auditable verify` lists the gaps."
        yield Finding("run", "lost_records", "warning", message, remedy, None, None)

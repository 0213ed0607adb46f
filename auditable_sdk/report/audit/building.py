"""Make the report's model of one run from the ledger. It reads only: no gate, source or policy is called."""

from collections import Counter
from collections.abc import Iterator

from auditable_ledger import clock, queries, reader
from auditable_ledger.errors import LedgerError, QueryError
from auditable_ledger.queries import first

from ..._config import settings
from ..._config.settings import catch_up, query
from ..._recovery.statuses import ending
from ..._tracing.resources import storable
from ...analysis.run import RunReport, analyze_run
from .. import run_text
from . import integrity, verdict
from .actions import Actions
from .findings import Audit
from .mishaps import is_paused
from .model import Action, AuditReport, Edge, Finding, Keystone, RunGraph, Scope, Step
from .words import count


def latest_run() -> str:
    """The latest run that has an action, or else the latest run. Raises LookupError if there is none."""
    for sql in queries.runs.LATEST_WITH_ACTION, queries.runs.LATEST:
        for row in query(sql):
            return str(row["run_id"])
    ledger = settings.client().directory.shown
    raise LookupError(f"the ledger in {ledger} has no run yet. Run an agent that records one.")


def build(run_id: str | None = None, *, verify: Scope | None = None) -> AuditReport:
    """Raises LookupError if there is no such run.

    verify: how much to check. By default, the whole of a small ledger, and the run's own records in a large one.
    """
    run_id = latest_run() if run_id is None else storable(str(run_id))
    catch_up()
    directory = settings.client().directory
    try:
        analysis = analyze_run(run_id)
        with reader.reading(directory) as ask:
            run, records = first(ask, queries.runs.BY_ID, run_id), first(ask, queries.records.LAST)["seq"] + 1
            word = run["ending"] = ending(ask, run)
            erased = {row["step_id"] for row in ask(queries.steps.ERASED, [run_id])}
            steps = {str(node.step_id): node.idx for node in analysis.graph.nodes}
            read = Actions(ask, run_id, steps, is_sqlite=not directory.store)
            audit = Audit(ask, run, analysis, read.actions, read.details, erased)
    except (ValueError, TypeError, KeyError, QueryError):
        # What cannot be read was probably edited. If it was, that is the thing to say.
        if (checked := integrity.check(directory, run_id, "ledger")).ok is False:
            raise LedgerError(f"the run cannot be read. {checked.summary}") from None
        raise
    scope = verify or ("ledger" if records <= integrity.MOST_VERIFIED else "run")
    checked = integrity.check(directory, run_id, scope)
    is_dead = word in ("crashed", "interrupted")  # then its open steps will never end
    running = word == "running" or (not is_dead and (analysis.in_progress or is_paused(analysis.graph.nodes)))
    overall, headline = verdict.overall(read.actions, audit.findings, checked, word, running)
    if erased:
        headline += f" The payloads of {count(len(erased), 'step')} were erased, so the auditors saw less."
    if checked.ok is None:
        headline += " The ledger was not verified."
    return AuditReport(
        run_id=run_id,
        agent=run["agent"],
        started_at=run["started_at"],
        status=run["status"],
        ending=word,
        ended_at=run["ended_at"],
        error=run["error"],
        made_at=clock.now(),
        verdict=overall,
        headline=headline,
        todo=verdict.todo(read.actions, audit.findings, checked, word, running),
        actions=read.actions,
        recoveries=read.recoveries,
        keystone=_keystone(analysis),
        why=list(_why(analysis)),
        findings=audit.findings,
        auditors=audit.auditors,
        graph=_graph(analysis, read, audit.findings, word == "interrupted"),
        integrity=checked,
        nine=audit.nine,
        erased_steps=len(erased),
    )


def _keystone(analysis: RunReport) -> Keystone | None:
    top = analysis.keystone
    return Keystone(top.idx, top.step_id, top.name or top.kind, top.score or 0, top.dependents or 0) if top else None


def _why(analysis: RunReport) -> Iterator[str]:
    first, *rest = run_text.summary(analysis)
    yield first.replace("Keystone: step", "Step", 1)
    if top := analysis.keystone:
        links = [edge for edge in analysis.graph.dependencies if edge.target == top.idx]
        names = Counter(analysis.graph.node(idx).name for idx in dict.fromkeys(edge.source for edge in links))
        resources = list(dict.fromkeys(edge.resource for edge in links if edge.resource))
        if names:
            listed = ", ".join(f"{name}{f' ({n:,} times)' * (n > 1)}" for name, n in names.most_common(3))
            through = f", through {', '.join(resources[:3])}{' and more' * (len(resources) > 3)}" * bool(resources)
            yield f"Directly on it: {listed}{' and others' * (len(names) > 3)}{through}."
        yield "No step has more resting on it, so check it first. That is no sign that it was wrong."
    yield from rest
    yield from analysis.notes


def _graph(analysis: RunReport, read: Actions, findings: list[Finding], interrupted: bool) -> RunGraph:
    nodes = analysis.graph.nodes
    position = {node.step_id: node.idx for node in nodes}
    actions: dict[int | None, Action] = {action.step: action for action in read.actions}
    worst = {found.step: found.severity for found in reversed(findings)}
    stale = {(f.node, on, f.resource) for f in analysis.findings if f.rule == "stale_read" for on in f.related}
    stale |= {
        (action.step, position[compared.seen_at], compared.resource)
        for action in read.actions
        for compared in action.comparisons
        if compared.changed and not action.other_run and compared.seen_at in position and action.step is not None
    }
    of_id = {action.action_id: action.step for action in read.actions}
    reversals = {(recovery.step, of_id[recovery.action_id]) for recovery in read.recoveries}
    steps = []
    for node in nodes:
        action = actions.get(node.idx)
        status = "interrupted" if interrupted and node.status == "running" else node.status or "ok"
        what = node.idx, str(node.step_id), node.kind, node.name or node.kind, node.agent, status
        action_id, action_status = (action.action_id, action.standing) if action else (None, None)
        steps.append(Step(*what, node.parent, action_id, action_status, worst.get(node.idx)))
    edges = []
    for source, kind, target, grade, resource in analysis.graph.edges:
        rests = kind == "depends_on"
        marks = rests and (source, target, resource) in stale, rests and (source, target) in reversals
        edges.append(Edge(source, kind, target, grade, resource, *marks))
    return RunGraph(steps, edges, analysis.keystone.idx if analysis.keystone else None)

"""What keeps a run from being called clean: its failures, what is not on record, and each auditor's findings."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from auditable_ledger import queries
from auditable_ledger.reader import Query
from auditable_ledger.tlog.record import Detail

from ...analysis.graph import Node
from ...analysis.run import RunReport
from ...analysis.run_findings import SEVERITIES, brief, is_outside
from ...auditors import DataAuditor, ModelAuditor, nine, rag
from ...auditors.nine.recorded import audit_derived
from ...auditors.spans import SPANS, STEP_KIND, Facts
from .model import Action, Auditor, Finding, Severity
from .words import count, sentence, shortened, when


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


_SPAN_REMEDIES = {
    "stale": "Have the agent read again just before it acts. DataAuditor(max_age).guarding(policy) enforces that.",
    "unknown_age": "Have the agent read the resource first, or say when the state was captured.",
    "anomalous": "Check the unusual fields at their source.",
    "no_decision": "Record the decision behind the call, with audit.step(kind='decision') or an integration.",
    "no_basis": "Have the model say why it acts, so that a reviewer can check the reason.",
    "untrusted_model": "Use a trusted model for this decision, or add this one to trusted_models.",
    "untrusted_basis": "Read the stated basis, and add it to trusted_bases only if it is sound.",
}
_OVER_CAP = "Check the amount. To refuse such a call, make the auditor part of the gate's policy."
_RAG: dict[str, tuple[Severity, str]] = {
    "unsupported": ("warning", "Check the sentence against the sources. A free paraphrase is flagged too."),
    "missing_citation": ("error", "Remove the citation, or retrieve the document that it names."),
    "citation_drift": ("warning", "Cite the document that supports the sentence."),
    "injection": ("error", "Read the document, take it out of the index, and check whether the agent obeyed it."),
}


class _SpanReport(msgspec.Struct):
    span: str
    flag: str
    reason: str


class Audit:
    """`run` is its row in `runs`, with its `ending`. `erased` holds the steps whose payloads are gone."""

    def __init__(
        self,
        query: Query,
        run: Mapping[str, Any],
        analysis: RunReport,
        actions: list[Action],
        details: Mapping[str, Detail],
        erased: Collection[str],
    ) -> None:
        self._run, self._nodes = str(analysis.run_id), analysis.graph.nodes
        self._steps = {node.step_id: node.idx for node in self._nodes}
        self._acting = {action.step for action in actions}
        self.findings: list[Finding] = []
        self.auditors = [Auditor("run", True, f"Looked at {count(len(self._nodes), 'step')}.")]
        self.nine: dict[str, Any] | None = None
        for found in analysis.findings:
            self._add("run", found.rule, found.severity, found.message, found.action, found.node)
        self.findings += [*failures(query, self._run, self._nodes), *losses(query, self._run, erased)]
        self.findings += [*bad_ending(run["ending"], run["error"]), *unswept(actions)]
        for place, noted in enumerate(self.findings):
            if noted.step_id in erased:
                message = noted.message.replace(brief(None), "the reason was erased")
                self.findings[place] = replace(noted, message=message)
        self._spans(query, [(a, details[a.action_id]) for a in actions if not (a.erased or a.other_run)])
        self._nine()
        self._rag()
        self.findings.sort(key=lambda found: (SEVERITIES.index(found.severity), found.step is None, found.step))

    def _add(self, auditor: str, rule: str, severity: Severity, message: str, remedy: str, step: int | None) -> None:
        step_id = None if step is None else self._nodes[step].step_id
        self.findings.append(Finding(auditor, rule, severity, message, remedy, step, step_id))

    def _spans(self, query: Query, actions: list[tuple[Action, Detail]]) -> None:
        recorded = dict.fromkeys(map(str, SPANS), 0)
        for row in query(queries.steps.RESULTS_OF_KIND, [self._run, STEP_KIND]):
            for report in _span_reports(row["result"]):
                recorded[report.span] = recorded.get(report.span, 0) + 1
                if report.flag != "ok":
                    remedy = _SPAN_REMEDIES.get(report.flag, _OVER_CAP if report.span == "harness" else "Look into it.")
                    step = self._steps.get(row["parent_id"])
                    self._add(report.span, report.flag, "warning", sentence(report.reason), remedy, step)
        decides = any(node.kind == "decision" for node in self._nodes)
        asked = dict.fromkeys(recorded, 0)
        data, model = DataAuditor(), ModelAuditor()
        for action, detail in actions:
            # A read that was never made is a blind write, which the run's analysis reports.
            ages: dict[str, float | None] = {r.resource: r.age for r in detail.reads.values() if r.age is not None}
            facts = Facts(action.action_id, {}, ages=ages, decision=detail.decision)
            for auditor in [data] * bool(ages) + [model] * decides:
                asked[auditor.span] += 1
                if not (found := auditor._judge(facts)).ok:
                    severity: Severity = "warning" if auditor is data else "note"
                    message = f"{action.label}: {found.reason}."
                    self._add(found.span, found.flag, severity, message, _SPAN_REMEDIES[found.flag], action.step)
        for span, what, why_not in (
            ("data", "for reads over 24 hours old", "No action on record rested on a read."),
            ("model", "for a stated basis", "It needs a decision and an action on record."),
            ("harness", "", "It needs your cost cap, and the run recorded no report of it."),
        ):
            said = [f"Checked {count(asked[span], 'action')} {what}."] * bool(asked[span])
            said += [f"The run recorded {count(recorded[span], 'report')}."] * bool(recorded[span])
            self.auditors.append(Auditor(span, bool(said), " ".join(said) or why_not))

    def _nine(self) -> None:
        try:
            signals = nine.run_signals(self._run)
        except LookupError:
            self.auditors.append(Auditor("nine", False, "The run has no decision or call."))
            return
        self.nine = session = audit_derived(signals, self._run)
        for state, given in zip(session["trajectory"], signals, strict=True):
            state["step_ids"] = given["step_ids"]
        self.auditors.append(Auditor("nine", True, f"{session['verdict']} over {count(len(signals), 'turn')}."))
        for line in session["red_lines"]:
            turn = signals[line["step"] - 1]
            message = f"In the turn of {shortened(turn['text'], 80)}, {line['why']}."
            remedy = " ".join(audit_derived([turn])["actions"])
            self._add("nine", "red_line", "warning", message, remedy, self._step_of(turn))
        for jump in session["jumps"]:
            turn = signals[jump["to"] - 1]
            message = f"In the turn of {shortened(turn['text'], 80)}, {jump['dist']} dimensions moved at once."
            self._add("nine", "jump", "note", message, session["actions"][-1], self._step_of(turn))

    def _step_of(self, turn: dict[str, Any]) -> int | None:
        """The first action of a turn, or else its first step."""
        steps = [self._steps[id] for id in turn["step_ids"] if id in self._steps]
        return min(steps, key=lambda step: (step not in self._acting, step), default=None)

    def _rag(self) -> None:
        if not any(node.kind == "retrieval" for node in self._nodes):
            self.auditors.append(Auditor("rag", False, "The run has no retrieval step."))
            return
        try:
            audited = rag.audit_trace(rag.trace_of_run(self._run))
        except rag.RagError as error:
            self.auditors.append(Auditor("rag", False, sentence(str(error).partition(" Name the step")[0])))
            return
        summary = f"Checked {count(len(audited.sentences), 'sentence')} of the last answer by wording, with no model."
        self.auditors.append(Auditor("rag", True, summary))
        for found in audited.findings:
            severity, remedy = _RAG[found.kind]
            said = "" if found.sentence is None else f'"{shortened(audited.sentences[found.sentence].text)}": '
            self._add("rag", found.kind, severity, f"{said}{found.message}.", remedy, None)


def _span_reports(text: str) -> list[_SpanReport]:
    """One report, or a composite's. Anyone may record a step of this kind, so other shapes are passed over."""
    value = msgspec.json.decode(text)
    try:
        return msgspec.convert(value.get("reports", [value]), list[_SpanReport]) if isinstance(value, dict) else []
    except msgspec.ValidationError:
        return []

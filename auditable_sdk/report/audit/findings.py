"""Ask every auditor that applies to a run, and put their findings in one form."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from auditable_ledger import queries
from auditable_ledger.reader import Query
from auditable_ledger.tlog.record import Detail

from ...analysis.run import RunReport
from ...analysis.run_findings import SEVERITIES, brief
from ...auditors import DataAuditor, ModelAuditor, nine, rag
from ...auditors.facts import Facts
from ...auditors.nine.recorded import audit_derived
from ...auditors.spans import SPANS, STEP_KIND
from .comparing import shortened
from .mishaps import bad_ending, failures, losses, unswept
from .model import Action, Auditor, Finding, Severity
from .words import count, sentence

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

"""The `rag` command."""

import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import extras
from . import output
from .common import BadInput, CheckFailed, bad_input, existing_ledger

if TYPE_CHECKING:
    from ..auditors.rag.traces import BadLine, Report, Trace

_OUT = click.Path(dir_okay=False, path_type=Path)
_KINDS = click.Choice(["unsupported", "missing_citation", "citation_drift", "injection"], case_sensitive=False)


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--run", "run_id", metavar="ID", help="Audit a recorded run instead of a file.")
@click.option("--retrieval-step", "retrieval_steps", multiple=True, metavar="NAME", help="With --run: what retrieved.")
@click.option("--answer-step", metavar="NAME", help="With --run: the step that answered.")
@click.option("--json-out", type=_OUT, help="Write the JSON report here.")
@click.option("--markdown-out", type=_OUT, help="Write a Markdown summary here.")
@click.option("--html-out", type=_OUT, help="Write an HTML report here.")
@click.option("--fail-under", type=click.FloatRange(0, 1), metavar="SCORE", help="Exit 1 if the mean score is lower.")
@click.option("--fail-on", type=_KINDS, multiple=True, help="Exit 1 if there is a finding of this kind.")
@click.option("--semantic", is_flag=True, help="Score with an entailment model. Needs the semantic extra.")
@click.option("--model", metavar="NAME", help="A model on Hugging Face, or its folder. Implies --semantic.")
@click.option("--config", type=click.Path(exists=True, dir_okay=False), help="A TOML file of settings.")
@click.option("--injection-pattern", "injections", multiple=True, metavar="REGEX", help="One more injection marker.")
@click.option("--citation-pattern", "citations", multiple=True, metavar="REGEX", help="One more citation format.")
@output.json_option
def rag(
    file: str | None,
    run_id: str | None,
    retrieval_steps: tuple[str, ...],
    answer_step: str | None,
    json_out: Path | None,
    markdown_out: Path | None,
    html_out: Path | None,
    fail_under: float | None,
    fail_on: tuple[str, ...],
    semantic: bool,
    model: str | None,
    config: str | None,
    injections: tuple[str, ...],
    citations: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check RAG answers against their sources.

    FILE holds JSON Lines of {id, question, answer, retrieved: [{id, text, source}]}, or exports from LangChain or
    LlamaIndex; - is standard input. A bad line or an empty file exits 2, after the other lines are audited.
    """
    from ..auditors import rag as auditor
    from ..auditors.rag.traces import Report
    from ..report.rag import as_html, as_markdown

    if (file is None) == (run_id is None):
        raise click.UsageError("give either FILE or --run ID.")
    if run_id is None and (retrieval_steps or answer_step):
        raise click.UsageError("--retrieval-step and --answer-step go with --run.")
    if fail_under is not None and math.isnan(fail_under):
        raise click.UsageError("--fail-under must be a number from 0 to 1.")
    _check_apart([file, config], [json_out, markdown_out, html_out])
    items: Iterable[Trace | BadLine]
    with bad_input(auditor.RagError):
        settings = auditor.Settings.load(config) if config else auditor.Settings()
        settings = dataclasses.replace(
            settings,
            injection_patterns=[*settings.injection_patterns, *injections],
            citation_patterns=[*settings.citation_patterns, *citations],
        )
        if run_id is not None:
            existing_ledger()
            items = [auditor.trace_of_run(run_id, retrieval_steps=retrieval_steps, answer_step=answer_step)]
        else:
            items = auditor.read_traces(sys.stdin.buffer if file == "-" else str(file))
        judge = auditor.load_model(model or auditor.DEFAULT_MODEL) if semantic or model else None

    report = Report([], judge.name if judge else "lexical")
    for item in _with_progress(items) if judge else items:
        if isinstance(item, auditor.BadLine):
            report.errors.append(item)
        else:
            report.traces.append(auditor.audit_trace(item, settings, judge))

    if as_json:
        output.as_json(report.as_dict())
    else:
        _show(report)
    for path, render in (json_out, _as_json), (markdown_out, as_markdown), (html_out, as_html):
        if path:
            _write(path, render(report))
    _conclude(report, "standard input" if file == "-" else str(file), fail_under, fail_on)


def _check_apart(inputs: list[str | None], outputs: list[Path | None]) -> None:
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken and not path.is_char_device():
            raise BadInput(f"{path} would be overwritten. Give each report a file of its own.")
        taken.add(os.path.realpath(path))


def _with_progress(items: "Iterable[Trace | BadLine]") -> "Iterable[Trace | BadLine]":
    with extras.needs("semantic"):
        from tqdm import tqdm

    return tqdm(list(items), desc="Auditing", unit="trace", mininterval=0.1 if sys.stderr.isatty() else 10)


def _as_json(report: "Report") -> str:
    return json.dumps(report.as_dict(), indent=2, ensure_ascii=False) + "\n"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error}. Choose another path.") from None


def _show(report: "Report") -> None:
    from ..report.rag import sentence_of, summary

    for trace in report.traces:
        output.say(f"{trace.score:.3f}  {trace.id}")
        for finding in trace.findings:
            output.say(f"       {finding.kind}: {finding.message}")
            if sentence := sentence_of(trace, finding):
                output.say(f"         > {sentence[:200]}{'...' * (len(sentence) > 200)}")
    output.echo(summary(report))


def _conclude(report: "Report", name: str, fail_under: float | None, fail_on: tuple[str, ...]) -> None:
    for error in report.errors:
        output.say(f"{name}, line {error.line}: {error.cause}.", err=True)
    if report.errors:
        raise BadInput(
            f"{len(report.errors)} of the traces in {name} could not be audited. "
            'Each line must be one JSON object with "answer" and "retrieved".'
        )
    if report.mean_score is None:
        raise BadInput(f"{name} is empty: it holds no traces. Write one JSON object a line.")
    failures = [f"found {count} {kind}" for kind, count in report.counts.items() if count and kind in fail_on]
    if fail_under is not None and report.mean_score < fail_under:
        failures.insert(0, f"the mean score, {report.mean_score:g}, is under {fail_under:g}")
    if failures:
        raise CheckFailed("; ".join(failures) + ".")


COMMANDS = [rag]

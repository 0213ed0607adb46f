"""The lint command."""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ..analysis.plan.files import read_plan
from ..analysis.plan.findings import report_on
from ..analysis.plan.model import Plan, PlanError
from ..analysis.plan.parsing import Parser
from . import output
from .common import BadInput, bad_input, writing
from .objects import import_object
from .severities import exit_if_reached, fail_on_option


def _is_code(target: str) -> bool:
    return ":" in target and not os.path.exists(target) and not target.lower().endswith((".json", ".yaml", ".yml"))


def _lowered(target: str) -> Mapping[str, Any]:
    from ..integrations.lowering import lower

    found = import_object(target, "agent:graph")
    if isinstance(found, Mapping):
        return found
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return lower(found)
    except PlanError as error:
        raise BadInput(f"{target}: {error}") from None


def _plan(target: str) -> Plan:
    if target == "-":
        return read_plan(sys.stdin.buffer, "stdin")
    if _is_code(target):
        return Parser().plan(_lowered(target))
    if target.endswith(".py"):
        raise BadInput(f"name the graph or crew in it too, as in {target}:graph.")
    try:
        with open(target, "rb") as stream:
            return read_plan(stream, target)
    except OSError as error:
        cause = f"cannot read {target}: {error.strerror}. Give a JSON or YAML file, or MODULE:OBJECT."
        raise BadInput(cause) from None


@click.command()
@click.argument("target", metavar="PLAN")
@fail_on_option
@click.option("--suppress", multiple=True, metavar="RULE[:RESOURCE]", help="Set these findings aside. Repeatable.")
@click.option("--sarif", is_flag=True, help="Print SARIF 2.1.0.")
@click.option("--print-plan", is_flag=True, help="Print the plan that MODULE:OBJECT lowers to, and lint nothing.")
@click.option("-o", "--output", "file", type=click.Path(dir_okay=False), help="Write to this file.")
@output.json_option
def lint(
    target: str, fail_on: str, suppress: tuple[str, ...], sarif: bool, print_plan: bool, file: str | None, as_json: bool
) -> None:
    """Check a plan before it runs.

    PLAN is a JSON or YAML file, - for standard input, or MODULE:OBJECT for a LangGraph graph or a CrewAI crew.
    """
    from ..report.lint import as_data, as_lines
    from ..report.sarif import as_sarif

    if sarif and (as_json or print_plan):
        raise BadInput("--sarif is a format of its own. Leave out --json and --print-plan.")
    if file and os.path.exists(file) and os.path.exists(target) and os.path.samefile(file, target):
        raise BadInput("the output would overwrite the plan. Name another file.")
    if print_plan:
        if not _is_code(target) or fail_on != "never":
            raise BadInput("--print-plan takes MODULE:OBJECT, as in agent:graph, and no --fail-on.")
        _write(json.dumps(_lowered(target), indent=2, default=str), file)
        return
    with bad_input(PlanError):
        report = report_on(_plan(target), suppress)
    if sarif:
        module = target.rpartition(":")[0] if _is_code(target) else ""
        place = getattr(sys.modules.get(module), "__file__", None) or module or target
        _write(json.dumps(as_sarif(report, place), indent=2), file)
    else:
        _write(
            json.dumps(as_data(report), indent=2) if as_json else "\n".join(map(output.text, as_lines(report))), file
        )
    exit_if_reached(fail_on, (finding.severity for finding in report.findings))


def _write(text: str, file: str | None) -> None:
    if file is None:
        output.echo(text)
        return
    with writing(file):
        Path(file).write_text(text + "\n", encoding="utf-8")


COMMANDS = [lint]

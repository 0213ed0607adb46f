"""Build the record of one observed call. Nothing here may change the call's result or exception.

Exceptions that a framework raises to steer a run. They are not failures.
"""

import contextlib
import dis
import logging
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any

from msgspec import Struct

from auditable_ledger import clock
from auditable_ledger.ipc.spool import UNTAGGED, gap, run_tag
from auditable_ledger.tlog.record import ABSENT, Body, Detail, Entry, Step, Touch, Value

from .._config import settings
from .._context import Frame
from .._values.digest import fingerprint
from .._values.encode import capture, describe
from .._values.redact import merged
from .._values.walk import reraise_if_from_handler
from .instances import Method
from .resources import Template, Unfillable
from .wrapping import Args, Kwargs, Target

# Instructions that can change nothing outside their own frame.
_HARMLESS = (
    *("LOAD_", "BUILD_", "FORMAT_", "POP_", "STORE_FAST", "BINARY_SUBSCR", "BINARY_OP", "COMPARE_OP", "IS_OP"),
    *("CONTAINS_OP", "TO_BOOL", "PUSH_NULL", "PRECALL", "KW_NAMES", "RESUME", "RETURN_", "JUMP_FORWARD", "NOP"),
    *("COPY", "MAKE_CELL", "CONVERT_VALUE", "LIST_EXTEND", "EXTENDED_ARG", "NOT_TAKEN"),
)


def steering_status(error: BaseException) -> str | None:
    """`paused` for LangGraph's interrupt, `ok` for its command to a parent graph, and None for a real error."""
    names = {cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "langgraph.errors"}
    if "GraphBubbleUp" not in names:
        return None
    return "ok" if "ParentCommand" in names else "paused"


def paused_before_acting(error: BaseException, code: CodeType | None) -> bool:
    """Whether `interrupt()` was the first call that this code made, so that it cannot have had its effect yet."""
    link = error.__traceback__
    while link and link.tb_frame.f_code is not code:
        link = link.tb_next
    if not (code and link and link.tb_next and steering_status(error) == "paused"):
        return False
    callee, _ = next(traceback.walk_tb(link.tb_next))
    if (callee.f_globals.get("__name__"), callee.f_code.co_name) != ("langgraph.types", "interrupt"):
        return False
    instructions = list(dis.get_instructions(code))
    if any("BACKWARD" in i.opname and i.argval <= link.tb_lasti for i in instructions):
        return False  # it may be in a loop's second round
    *before, _ = [i for i in instructions if i.offset <= link.tb_lasti]
    in_place = any(i.opname == "BINARY_OP" and i.argrepr.endswith("=") for i in before)
    return not in_place and all(i.opname.startswith(_HARMLESS) for i in before)


log = logging.getLogger("auditable")

_NOTHING = object()
_UNCAPTURED = Value(ABSENT)
OUTSIDE = Frame("")  # a call made outside any run is a run of its own
# While a policy runs: the resources that it reads for itself, which its gate must lease too, with their digests.
policy_reads: ContextVar[dict[str, str] | None] = ContextVar("auditable_policy_reads", default=None)


def status_after(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    return steering_status(error) or ("error" if isinstance(error, Exception) else "cancelled")


def observe(entry: Entry, *, for_gates: bool = False) -> None:
    """`for_gates`: a gate in the same run must not judge before this record is in."""
    run = entry.body.run
    try:
        settings.client().observe(entry, run_tag(run) if for_gates and run else UNTAGGED)
    except Exception as error:
        report_loss(error)


def report_loss(error: Exception) -> None:
    reraise_if_from_handler(error)
    log.error("a call could not be recorded: %s", type(error).__name__)
    with contextlib.suppress(Exception):
        settings.client().observe(gap(f"a call could not be recorded ({type(error).__name__})", records=1))


class Tool:
    def __init__(
        self,
        target: Target,
        name: str,
        reads: list[Template],
        writes: list[Template],
        *,
        is_source: bool = False,
    ) -> None:
        self.target = target
        self.name = name
        self.resources = [(t, "read") for t in reads] + [(t, "write") for t in writes]
        self.is_source = is_source
        self.method = Method.of(target)

    def touched(self, arguments: dict[str, Any], known: list[str]) -> list[tuple[str, Any]]:
        found = []
        for template, mode in self.resources:
            try:
                for field in template.fields:
                    if field.path:
                        field.value(arguments, load=False)  # recording never loads a row's columns
                found.append((template.fill(arguments, known)[1], mode))
            except Unfillable as error:
                log.warning("%s is recorded without %s: %s.", self.name, template.text, error)
            except Exception as error:
                report_loss(error)
                break
        if (noted := policy_reads.get()) is not None:
            noted |= {resource: "" for resource, mode in found if mode == "read"}
        return found


class Call(Struct, eq=False):
    """One call, from `begin`. It sends one record when it ends."""

    tool: Tool
    outer: Frame
    frame: Frame
    id: str
    name: str
    started_at: str
    known: list[str]
    args: Value
    resources: Sequence[tuple[str, Any]]

    def secrets(self) -> list[str]:
        """Those of this call, and of the calls made inside it so far."""
        if learned := self.frame.learned:
            self.known = merged(self.known, learned)
        return self.known

    def end(self, error: BaseException | None, returned: Any = _NOTHING, result: Value = _UNCAPTURED) -> None:
        """Give what the function `returned`, or a `result` that is already captured."""
        try:
            outer, frame, args, now = self.outer, self.frame, self.args, clock.now()
            if returned is not _NOTHING:
                result = capture(returned, self.secrets() if frame.learned else self.known)
                if self.tool.is_source and (noted := policy_reads.get()) is not None:
                    noted |= {resource: fingerprint(returned, contents=True) for resource, _ in self.resources}
            status, detail, tag = "ok", None, UNTAGGED
            if self.resources or error is not None or args.marks or result.marks:
                detail, status = self._detail(result, error, now), status_after(error)
                if any(touch.scope for touch in detail.touches):
                    tag = run_tag(frame.run)
            step = Step(self.id, status, self.name, self.started_at, outer.step)
            body = Body("step", self.id, now, frame.run, outer.agent, step)
            settings.client().observe(Entry(body, detail, args.json, result.json), tag)
        except Exception as failure:
            report_loss(failure)

    def _detail(self, result: Value, error: BaseException | None, now: str) -> Detail:
        detail = Detail(args_marks=self.args.marks, result_marks=result.marks)
        if error is not None and not steering_status(error):
            detail.error = describe(error, self.secrets())
        for resource, mode in self.resources:
            if mode == "write":  # even after an error, which is no proof that nothing was written
                detail.touches.append(Touch(self.id, resource, mode, "declared", now))
            elif error is None:
                grade: Any = "observed" if self.tool.is_source else "declared"
                detail.touches.append(Touch(self.id, resource, mode, grade, self.started_at, self.outer.scope))
            else:
                detail.touches.append(Touch(self.id, resource, mode, "declared", self.started_at))
        return detail


def begin(tool: Tool, outer: Frame | None, instance: Any, args: Args, kwargs: Kwargs) -> Call:
    """Capture the arguments now, before the function can change them."""
    if outer is None:
        outer = OUTSIDE
    if outer.seat:
        step_id, name = outer.seat.pop()
    else:
        step_id, name = clock.new_id(), tool.name
    started_at, target = clock.now(), tool.target
    known = [*outer.secrets] if outer.secrets else []
    captured = _UNCAPTURED
    resources: Sequence[tuple[str, Any]] = ()
    try:
        arguments = target.arguments(instance, args, kwargs)
        captured = capture(target.own(arguments), known, True)
        if tool.resources:
            if method := tool.method:
                arguments = arguments | {method.parameter: method.receiver(instance, args, kwargs)}
            resources = tool.touched(arguments, known)
    except Exception as error:
        report_loss(error)
    secrets = tuple(known) if known else ()
    frame = Frame(outer.run or step_id, outer.agent, step_id, outer.scope, secrets, False, [], outer.call)
    return Call(tool, outer, frame, step_id, name, started_at, known, captured, resources)

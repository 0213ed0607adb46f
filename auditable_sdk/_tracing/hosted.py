"""Steps that a framework opens and closes from its hooks, and how code that runs inside one finds it.

A hook cannot keep a context variable in force: it may end in another task or thread than it began in. So a hosted step
is looked up when it is needed, through `finders`. Nothing here raises into the framework.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Self

from auditable_ledger import clock
from auditable_ledger.tlog.record import ABSENT, Body, Decision, Detail, Edge, Entry, Grade, Step, Touch, Value

from .._context import Frame, HostCall, current
from .._values.encode import capture, capture_text, describe
from .._values.redact import merged, track
from .entries import RunEntry, note_graph
from .resources import Declaration, Unfillable, storable
from .span import observe, report_loss, status_after
from .wrapping import Target

log = logging.getLogger("auditable")

NOTHING: Any = object()
_RUN_ENDINGS: dict[str | None, str] = {"cancelled": "interrupted", "paused": "paused"}


class Hosted:
    """One record, written at the end; and one before it only if another step begins inside.

    outer: the frame that it lies in, usually `locate()` or a parent's `frame()`.
    run: names the run if there is no `outer`. With neither, the step is a run of its own.
    call: the framework's identity for this execution, by which a gate with no key knows a repeat.
    owns: says whether a decorated function is the very tool that this step stands for. The first
        such call directly inside takes the step over, so that there is one step and not two.
    """

    model: str | None = None
    basis: str | None = None
    args: Value | None = None
    announces = True
    announced = False
    ended = False
    _frame: Frame | None = None
    _seat: list[tuple[str, str]] | None = None
    _entry: RunEntry | None = None

    def __init__(
        self,
        kind: str,
        name: str,
        outer: Frame | None,
        *,
        run: str | None = None,
        agent: str | None = None,
        call: HostCall | None = None,
        owns: Callable[[Target], bool] | None = None,
    ) -> None:
        self.id = clock.new_id()
        self.started_at = clock.now()
        self.kind, self.name = kind, _label(name)
        self._is_root = outer is None
        self.outer = outer = outer or Frame(self.id)
        self.agent = storable(agent, []) if agent else outer.agent
        self.call, self._owns = call or outer.call, owns
        # What was current when it began. While that is unchanged, no block or decorated call has been entered since.
        self.ambient = current.get()
        self.learned = [] if outer.learned is None else outer.learned
        self.touches: list[Touch] = []
        self.edges: list[Edge] = []
        if run and self._is_root:
            self.enter_run(run)

    def enter_run(self, run: str) -> None:
        """For a step with nothing around it, and nothing inside it yet. The run goes on until the step ends."""
        self.outer = Frame(storable(run, []))
        self._entry = RunEntry(self.outer.run, self.agent)

    def __enter__(self) -> Self:
        """For a hook that surrounds the work, in one thread or task. Leaving does not end the step."""
        self._token = inside.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ValueError):  # the collector closes an abandoned coroutine in another context
            inside.reset(self._token)

    def frame(self) -> Frame:
        """The frame for a step inside this one. A parent is in the ledger before its children, even after a crash."""
        if self._frame is None:
            self._frame = self._frame_at(self.id)
            if self._is_root and not (self._entry or self.ended):
                self.enter_run(self.id)
            if self.announces and not (self.announced or self.taken_over or self.ended):
                self.announced = True
                self._send(self.started_at, self._whole("running"), Detail(), self.args, None)
        return self._frame

    def frame_for(self, target: Target) -> Frame:
        """The frame for a call of this decorated function."""
        owns = self._owns
        if owns and not (self._frame or self.taken_over or self.ended) and owns(target):
            self._seat = self._seat or [(self.id, self.name)]
            return self._frame_at(self.outer.step, self._seat)
        return self.frame()

    @property
    def taken_over(self) -> bool:
        return self._seat == []

    @property
    def has_calls_inside(self) -> bool:
        return self.taken_over or self._frame is not None

    def _frame_at(self, step: str | None, seat: list[tuple[str, str]] | None = None) -> Frame:
        outer, secrets = self.outer, tuple(self._known())
        return Frame(outer.run, self.agent, step, outer.scope, secrets, outer.silent, self.learned, self.call, seat)

    def _known(self) -> list[str]:
        return merged(self.learned, self.outer.secrets) if self.learned or self.outer.secrets else []

    def _captured(self, value: Any, *, arguments: bool = False) -> Value:
        known = self._known()
        captured = capture(value, known, arguments=arguments)
        for secret in known:  # frameworks pass results on as text, without the field that showed it to be secret
            track(secret, self.learned, as_written=True)
        return captured

    def given(self, arguments: Mapping[str, Any]) -> None:
        """Capture the arguments now, by name."""
        try:
            self.args = self._captured(dict(arguments), arguments=True)
        except Exception as error:
            report_loss(error)

    def declare(self, declaration: Declaration | None, arguments: Mapping[str, Any], grade: Grade = "declared") -> None:
        for template, mode in declaration.resources if declaration else ():
            try:
                self._touch(template.fill(arguments, self._known())[1], mode, grade)
            except Unfillable as error:
                log.warning("%s is recorded without %s: %s.", self.name, template.text, error)

    def reads(self, resource: str, grade: Grade) -> None:
        self._touch(storable(resource, self._known()), "read", grade)

    def writes(self, resource: str, grade: Grade) -> None:
        self._touch(storable(resource, self._known()), "write", grade)

    def _touch(self, name: str, mode: Any, grade: Grade) -> None:
        # An observed read with a scope says that the result is the resource's state, which only a source knows.
        scope = self.outer.scope if mode == "read" and grade != "observed" else None
        self.touches.append(Touch(self.id, name, mode, grade, self.started_at if mode == "read" else "", scope))

    def depends_on(self, step_id: str, grade: Grade = "observed") -> None:
        self.edges.append(Edge(self.id, step_id, None, grade))

    def as_decision(self) -> Decision:
        return Decision(self.id, self.model, capture_text(self.basis, self._known()) if self.basis else None)

    def asked_by(self, decision: Decision) -> None:
        """Bind this call's actions to the decision that asked for it. That need not be the run's latest."""
        self.depends_on(decision.step)
        if self.call:
            self.call.decision = decision

    def end(self, error: BaseException | str | None = None, result: Any = NOTHING, status: str | None = None) -> None:
        """`error` is text where the framework reports a failure without its exception. Only the first end counts."""
        if self.ended:
            return
        self.ended = True
        self._record(error, result, status)
        if self.kind == "graph":
            note_graph(self.outer.run, paused=status == "paused")
        if self._entry:
            self._entry.end(error, self._known(), _RUN_ENDINGS.get(status))

    def _record(self, error: BaseException | str | None, result: Any, status: str | None) -> None:
        try:
            now, detail = clock.now(), Detail(self.touches, self.edges)
            for touch in self.touches:
                touch.at = touch.at or now
                if error is not None and touch.mode == "read":
                    touch.scope = None
            if self.taken_over:
                if self.touches or self.edges:
                    self._send(now, None, detail, None, None)
                return
            value = None if result is NOTHING else self._captured(result)
            if isinstance(error, str):
                status, detail.error = status or "error", capture_text(error, self._known())
            elif error is not None:
                status = status or status_after(error)
                detail.error = None if status in ("ok", "paused") else describe(error, self._known())
            if self.announced:
                self._send(now, Step(self.id, status or "ok", model=self.model), detail, None, value)
            else:
                self._send(now, self._whole(status or "ok"), detail, self.args, value)
        except Exception as failure:
            report_loss(failure)

    def _whole(self, status: str) -> Step:
        return Step(self.id, status, self.name, self.started_at, self.outer.step, self.kind, self.model)

    def _send(self, at: str, step: Step | None, detail: Detail, args: Value | None, result: Value | None) -> None:
        if self.outer.silent:
            return
        if self.basis:
            detail.basis = capture_text(self.basis, self._known())
        if args:
            detail.args_marks = args.marks
        if result:
            detail.result_marks = result.marks
        body = Body("step" if step else "touch", clock.new_id(), at, self.outer.run, self.agent, step)
        entry = Entry(body, detail, args.json if args else ABSENT, result.json if result else ABSENT)
        for_gates = self.kind == "decision"
        for touch in detail.touches:
            for_gates = for_gates or (touch.mode == "read" and touch.scope is not None)
        observe(entry, for_gates=for_gates)


def _label(name: str) -> str:
    # No secret has this shape, and the check would be most of the cost of a small step.
    return name if len(name) < 20 and name.isidentifier() and name.isascii() else storable(name, [])


inside: ContextVar[Hosted | None] = ContextVar("auditable_hosted", default=None)

# Each returns the hosted step that the running code is in, as far as it knows. An integration may add its own.
finders: list[Callable[[], Hosted | None]] = [inside.get]


def innermost(parent: Hosted | None = None) -> Hosted | None:
    """The hosted step around the running code, unless a block or a decorated call has been entered inside it.

    Give the `parent` where the framework names one: a stream's steps run inside each other's contexts.
    """
    found = None
    for candidate in (parent, inside.get()) if parent else [find() for find in finders]:
        if candidate and (found is None or candidate.started_at > found.started_at):
            found = candidate
    if found is None:
        return None
    frame = current.get()
    return found if frame is found.ambient or frame is None else None


def locate(parent: Hosted | None = None) -> Frame | None:
    """Where the running code stands, counting hosted steps."""
    host = innermost(parent)
    return host.frame() if host else current.get()

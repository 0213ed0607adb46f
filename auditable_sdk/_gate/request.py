"""One call of a gated function: what it names, what it saw, and the records that say so.

A gated call's arguments: which are compared, which are recorded, and what callbacks are given.
"""

import contextlib
import math
from collections.abc import Iterable, Mapping
from datetime import datetime
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

from msgspec import Raw

from auditable_ledger import clock
from auditable_ledger.ipc import protocol
from auditable_ledger.names import fold, folded_digest
from auditable_ledger.tlog.record import Change, Detail, Edge, Entry, Read, Status, Step, Touch, Value, decode_detail

from .. import _context
from .._context import RUN_SCOPE, Frame, HostCall
from .._tracing.instances import class_of
from .._tracing.resources import Field, Unfillable
from .._tracing.span import observe
from .._values.copy import clone
from .._values.decode import restore
from .._values.digest import fingerprint
from .._values.encode import capture, capture_text, is_plain, unrecordable
from .._values.redact import merged
from .._values.unavailable import guarded
from . import journal, scope
from .action import Action, State, Verdict, never_read
from .definition import Gate
from .recorded import Moment


class Arguments:
    """`given` holds the caller's own objects by parameter name, a method's `self` among them.

    `self`, a host's context and what the gate ignores are not compared, except for the fields that templates name.
    """

    def __init__(self, gate: Gate, given: dict[str, Any]) -> None:
        self._given, self._target, method = given, gate.target, gate.method
        self.instance = given[method.parameter] if method else None
        passed = {name: value for name, value in given.items() if name != method.parameter} if method else given
        values = _values(gate.fields, given)  # first, so that a column which a template loads is recorded too
        kept = gate.target.own(passed)
        own = clone(kept, everything=False)
        self._ordinary = {name: value for name, value in own.items() if name not in gate.ignore}
        self._named = {f: clone(v, everything=False) for f, v in values.items() if f.parameter not in self._ordinary}
        self.instance_fields = {f: v for f, v in self._named.items() if f.parameter not in passed}
        # Whether anything is left out that might tell two callers apart.
        self.is_partial = bool(gate.ignore) or _count(kept) < _count(passed)

        self.compared = self._ordinary | {field.text: value for field, value in self._named.items()}
        if method and method.parameter not in gate.ignore and (name := self.class_name) != method.owner:
            self.compared[method.parameter] = name
        self.recorded = own.copy()
        for name in dict.fromkeys(field.parameter for field in self._named):
            if name not in own or unrecordable(own[name]):
                paths = {field.path: value for field, value in self._named.items() if field.parameter == name}
                self.recorded[name] = _outline(given[name], paths)
        self.for_callbacks = self.recorded | passed | own
        # The function may change or expire a row, and the state after it must still be that of the same resources.
        self.for_templates = given | own | {f.text: clone(v, everything=False) for f, v in values.items() if f.path}

    @property
    def class_name(self) -> str | None:
        return None if self.instance is None else class_of(self.instance).__qualname__

    def fault(self) -> str | None:
        """Why this call cannot be told from another, if it cannot."""
        for name, value in self.compared.items():
            if kind := unrecordable(value):
                remedy = f'list it in ignore=["{name}"] if it does not decide the effect'
                return (
                    f"its argument {name} holds a {kind}, which cannot be recorded, so two calls could not be told "
                    f"apart. Call audit.register_type({kind}, dump=...), or "
                    + (remedy if name in self._ordinary else "name a field of it")
                )
        return None

    def changed(self) -> str | None:
        """The name of an argument that is no longer as it was captured, if there is one."""
        own = self._target.own(self._given)
        for name, then in self._ordinary.items():
            if _differs(own.get(name), then):
                return str(name)
        now = _values(self._named, self._given)
        return next((f.text for f, then in self._named.items() if f not in now or _differs(now[f], then)), None)


def _count(arguments: dict[str, Any]) -> int:
    """Counting what is inside `*args` and `**kwargs`."""
    return sum(1 + (len(value) if type(value) in (tuple, dict) else 0) for value in arguments.values())


def _values(fields: Iterable[Field], given: dict[str, Any]) -> dict[Field, Any]:
    found = {}
    for field in fields:
        with contextlib.suppress(Unfillable):  # filling its template says so
            found[field] = field.value(given)
    return found


def _outline(value: Any, paths: dict[tuple[str | int, ...], Any]) -> Any:
    """Something that has only these parts of the value, and gives them up in the same way."""
    if () in paths:
        return paths[()]
    parts = {}
    for step in dict.fromkeys(path[0] for path in paths):
        inner = {path[1:]: part for path, part in paths.items() if path[0] == step}
        parts[step] = _outline(Field("", "whole", (step,)).value({"whole": value}), inner)
    by_item = isinstance(value, Mapping) or not all(isinstance(step, str) for step in parts)
    return parts if by_item else SimpleNamespace(**{str(step): part for step, part in parts.items()})


def _differs(now: Any, then: Any) -> bool:
    if now is then:
        return False
    # A comparison with small plain data is bounded by it. With anything else it might never end.
    if is_plain(then):
        with contextlib.suppress(Exception):
            return bool(now != then)
    return fingerprint(now) != fingerprint(then)


class Attempt:
    def __init__(self, gate: Gate, given: dict[str, Any]) -> None:
        self.gate = gate
        outer = _context.current.get()
        self.id, self._name = outer.seat.pop() if outer and outer.seat else (clock.new_id(), gate.target.name)
        self.action_id = self.id
        self.started_at = clock.now()
        self.outer = outer or Frame(self.id)
        if self.outer.silent:  # a gate is recorded wherever it is called from
            self.outer = Frame(self.id, scope=None)
        self.scope = scope.current.get()
        self._known = list(self.outer.secrets)
        self._learned: list[str] = []
        self.given = Arguments(gate, given)
        self.arguments = self.given.for_templates
        self.args = capture(self.given.recorded, self.known, arguments=True)
        self.args_digest = fingerprint((gate.name, self.given.compared))
        if gate.method:
            gate.method.remember(self.given.instance, self.given.instance_fields)

        self.reads: dict[str, str] = {}
        self.writes: list[str] = []
        self.key: str | None = None
        self.key_digest: str | None = None
        self._folded: tuple[str, str] | None = None
        # Resources outside `reads` that the policy turned out to read.
        self.also_read: list[str] = []
        self._thread: str | None = None
        self._turn: tuple[str, int] | None = None
        # Lease names, each with the text that may be shown for it.
        self.leases: dict[str, str] = {}
        # Why the call cannot be told from others, and so cannot be judged.
        self.unfillable = self.given.fault()
        try:
            self._fill()
        except Unfillable as error:
            self.unfillable = self.unfillable or str(error)

        self.seen = protocol.Context(None, False, {}, None, [])
        self.snapshot: Moment = {}
        self.before: Moment = {}
        self.read_at = self.started_at

    @property
    def known(self) -> list[str]:
        """The secrets met by this call, and by the calls made inside it so far."""
        if self._learned:
            self._known = merged(self._known, self._learned)
        return self._known

    def capture_again(self) -> None:
        if any(tag == "row" for _, tag, *_ in self.args.marks):
            self.args = capture(self.given.recorded, self.known, arguments=True)

    def _fill(self) -> None:
        gate, arguments, known = self.gate, self.arguments, self.known
        reads = {alias: template.fill(arguments, known) for alias, template in gate.reads.items()}
        writes = [template.fill(arguments, known) for template in gate.writes]
        if gate.key:
            if blank := gate.key.blank(arguments):
                raise Unfillable(f"{{{blank.text}}} is None or blank, so other calls would have the same key. Give it")
            key, self.key = gate.key.identity(arguments), gate.key.fill(arguments, known)[1]
            self.key_digest = sha256(key.encode(errors="surrogatepass")).hexdigest()
            self._folded = folded_digest(key), folded_digest(self.key)
            self.leases[f"key:{fold(key)}"] = f"the key {self.key}"
        if not (reads or writes):
            return
        self.reads = {alias: stored for alias, (_, stored) in reads.items()}
        self.writes = list({stored: None for _, stored in writes})
        for name, stored in (*reads.values(), *writes):
            # Gates know a resource by its true name, and sweeps by the stored one.
            self.leases[scope.on_resource(name)] = self.leases[scope.on_resource(stored)] = stored

    def lease_too(self, resources: list[str]) -> bool:
        """Whether any of these is new."""
        new = {scope.on_resource(name): name for name in resources if scope.on_resource(name) not in self.leases}
        self.leases |= new
        self.also_read += new.values()
        return bool(new)

    @property
    def is_confined(self) -> bool:
        """With no key, a like call in another run may differ in what is not compared, or in a factory's closure."""
        return self.key is None and self._thread is None and (self.given.is_partial or self.gate.has_twins)

    def imply_key(self) -> None:
        """With no key, the identity that a framework gives the call stands in for one."""
        if (call := self.outer.call) and not self.gate.key:
            within = call.thread or self.outer.run
            if call.thread:
                self.confine_to(fingerprint(call.thread[0]))
            alike = self.args_digest + call.part()
            self._turn = alike, call.take(alike)
            self.key_digest = fingerprint((within, call.identity, *self._turn))
            self.leases[f"call:{self.key_digest}"] = "this call"

    def confine_to(self, thread: str) -> None:
        """A paused call is resumed on its own thread, so a like call on another must not spend its approval."""
        self._thread, self.args_digest = thread, fingerprint((self.args_digest, thread))

    def did_not_return(self) -> None:
        if self.outer.call and self._turn:
            self.outer.call.give_back(*self._turn)

    def frame(self, read_scope: str | None) -> Frame:
        outer, inner = self.outer, None
        if outer.call and read_scope and self.key_digest:  # the function may run again, after a clean error
            inner = HostCall(self.key_digest)
            inner.decision, inner.thread = outer.call.decision, outer.call.thread
        elif self.gate.shadow and read_scope:
            inner = outer.call
        return Frame(outer.run, outer.agent, self.id, read_scope, tuple(self.known), False, self._learned, inner)

    def question(self) -> protocol.Lookup:
        return protocol.Lookup(
            self.outer.run,
            [RUN_SCOPE, *self.scope.enclosing],
            [*self.reads.values(), *self.also_read],
            self.key_digest,
            self.args_digest,
            implied=self.key is None,
            confined=self.is_confined,
            folded=self._folded,
            writes=self.writes,
        )

    def learn(self, seen: protocol.Context) -> None:
        self.seen, self.snapshot, self.before = seen, {}, {}
        for alias, resource in self.reads.items():
            read = seen.seen.get(resource)
            if read and read.payload and read.payload.result:
                marks = decode_detail(read.payload.detail).result_marks
                self.snapshot[alias] = Value(Raw(read.payload.result), marks)

    @property
    def unread(self) -> list[str]:
        return [resource for alias, resource in self.reads.items() if alias not in self.snapshot]

    def action(self, live: State, approved_by: str | None) -> Action:
        self.read_at = clock.now()
        self.before = journal.captured(live, self.known)
        seen = {alias: restore(v.json, v.marks, self.gate.classes_of(alias)) for alias, v in self.snapshot.items()}
        return Action(
            id=self.action_id,
            gate=self.gate.name,
            args=self.given.for_callbacks,
            at=datetime.fromisoformat(self.read_at),
            approved_by=approved_by,
            snapshot=guarded({alias: never_read(resource) for alias, resource in self.reads.items()} | seen),
            before=live,
            key=self.key or self.action_id,
            instance=self.given.instance,
        )

    def text(self, prose: str) -> str:
        return capture_text(prose, self.known)

    def _step(self, status: str) -> Step:
        return Step(self.id, status, self._name, self.started_at, self.outer.step, action=self.action_id)

    def judged(
        self, status: Status, verdict: Verdict, reason: str, rev: int, question: str | None = None, **fields: Any
    ) -> Entry:
        """The action record. It binds the data, the model's decision and the call itself."""
        gate, runs = self.gate, status == "running"
        decision = (self.outer.call and self.outer.call.decision) or self.seen.decision
        detail = Detail(key=self.key, reason=reason, cost=self.cost(), writes=self.writes, decision=decision)
        detail.undoes, detail.error = self.scope.undoes, None if runs else reason
        detail.thread, detail.confined, detail.instance = self._thread, self.is_confined, self.given.class_name
        detail.question, detail.namesakes = question, [other.id for other in self.seen.namesakes]
        detail.settle, detail.reversible = gate.settle, gate.compensate is not None
        detail.within = list(self.scope.enclosing)
        detail.quarantines = [quarantine.seq for quarantine in self.seen.quarantines]
        for alias, resource in self.reads.items():
            read = self.seen.seen.get(resource)
            age = clock.seconds_between(read.at, self.read_at) if read else None
            detail.reads[alias] = Read(resource, read.step if read else None, age)
            grade: Any = "observed" if alias in self.before else "declared"
            detail.touches.append(Touch(self.id, resource, "read", grade, self.read_at))
            if read:
                detail.edges.append(Edge(self.id, read.step, resource, read.grade))
        detail.touches += [Touch(self.id, resource, "read", "observed", self.read_at) for resource in self.also_read]
        if runs:
            now = clock.now()
            detail.touches += [Touch(self.id, resource, "write", "declared", now) for resource in self.writes]
        change = Change(
            self.action_id,
            status,
            rev,
            holder=self.id,
            verdict=verdict,
            gate=gate.name,
            blind=bool(self.unread),
            shadow=gate.shadow,
            decision=decision.step if decision else None,
            watch=None if self.scope.undoes else gate.watch,  # a reversal is not itself reversed
            approval_ttl=gate.approval_ttl,
            key_digest=self.key_digest,
            args_digest=self.args_digest,
            folded_digest=self._folded[0] if self._folded and self.key_digest else None,
            **fields,
        )
        record = journal.entry(
            "action",
            self.outer.run,
            change,
            detail,
            step=self._step("running" if runs else "refused"),
            agent=self.outer.agent,
            args=self.args,
            moments={"snapshot": self.snapshot, "before": self.before} if self.reads else None,
        )
        record.body.at = self.read_at  # so that `Action.at` is the same now and when it is read back
        return record

    def cost(self) -> float | None:
        if self.gate.cost:
            with contextlib.suppress(Exception):
                if math.isfinite(cost := float(self.gate.cost.value(self.arguments))):
                    return cost
        return None

    def ended(
        self,
        status: Status,
        step_status: str,
        detail: Detail,
        review: str | None = None,
        lagging: bool = False,
        **parts: Any,
    ) -> Entry:
        change = Change(self.action_id, status, holder=self.id, review=review, gate=self.gate.name, lagging=lagging)
        if lagging or status == "in_doubt":
            change.uptime = clock.uptime()
        return journal.entry("outcome", self.outer.run, change, detail, step=Step(self.id, step_status), **parts)

    def note(self, status: str, *, error: str | None = None, result: Value | None = None) -> None:
        """Record an attempt that changed no action: a repeat, or a refusal that needed no judging."""
        self.observe(self._step(status), Detail(error=error), result)

    def observe(self, step: Step, detail: Detail, result: Value | None) -> None:
        """Record a step that was given this call's arguments, without waiting for the ledger."""
        run, agent = self.outer.run, self.outer.agent
        observe(journal.entry("step", run, None, detail, step=step, agent=agent, args=self.args, result=result))

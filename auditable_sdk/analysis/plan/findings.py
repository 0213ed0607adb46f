"""The seven lints, and the report that gathers their findings with a plan's keystone and coverage.

A node's backward slice is itself and all that it depends on, directly or not.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

from ..graph import Coverage, loops
from .flow import Flow, blocks
from .model import RULES, Plan, Severity, Suppression
from .parsing import Parser, read_plan

MOST_STALE = 20  # named for one write; a chain of n writes could otherwise give n² findings


class Hit(NamedTuple):
    position: int
    resource: str | None
    message: str


class Lints:
    """Each rule is the method of its name."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._steps = plan, plan.steps
        self._control = Flow([step.preds for step in plan.steps])
        self._data = Flow([step.producers for step in plan.steps])
        self._entries = {*self._control.entries(), *(at for at, step in enumerate(plan.steps) if step.entry)}

    def run(self, rule: str) -> Iterator[Hit]:
        lint: Callable[[], Iterator[Hit]] = getattr(self, rule)
        return lint()

    @cached_property
    def _slices(self) -> tuple[list[int], list[set[str]]]:
        """By node: how many resources its slice read, and which of those that it writes or is granted."""
        counts, found = [0] * len(self._steps), [set[str]() for _ in self._steps]
        for bits in blocks(list({read.id for step in self._steps for read in step.reads if read.id})):
            starts = {
                at: sum({bits.get(read.id or "", 0) for read in step.reads}) for at, step in enumerate(self._steps)
            }
            for at, (step, read) in enumerate(zip(self._steps, self._data.carry(starts), strict=True)):
                if read and (step.writes or step.scope):
                    counts[at] += read.bit_count()
                    found[at].update(r for r in (*step.writes, *(step.scope or ())) if r and read & bits.get(r, 0))
        return counts, found

    def write_with_no_prior_read(self) -> Iterator[Hit]:
        for at, step in enumerate(self._steps):
            for resource in dict.fromkeys(step.writes):
                if resource and resource not in self._slices[1][at]:
                    yield Hit(at, resource, f"{step.label} writes {resource}, and nothing that it rests on read that")

    def scope_vs_snapshot(self) -> Iterator[Hit]:
        for at, step in enumerate(self._steps):
            if step.scope:
                unread = [resource for resource in step.scope if resource not in self._slices[1][at]]
                if len(step.scope) - len(unread) == self._slices[0][at]:  # the scope covers all that was read
                    for name in unread:
                        yield Hit(at, name, f"{step.label} is granted {name}, and nothing that it rests on read that")

    def flippable_dependency_annotation(self) -> Iterator[Hit]:
        steps, consumers = self._steps, [list[int]() for _ in self._steps]
        for at, step in enumerate(steps):
            for producer in step.producers:
                consumers[producer].append(at)
        feeds = Flow(consumers).carry({at: 1 for at, step in enumerate(steps) if step.kind == "decision"})
        # A first read is left to a consumer that says more of the same value, so that one value is one finding.
        flagged = [
            {r.id for r in step.reads if r.pinned or r.revalidates or (r.volatile and r.producer is not None)}
            for step in steps
        ]
        for at, step in enumerate(steps):
            loose = [r for r in step.reads if r.id and r.volatile and not (r.pinned or r.revalidates) and feeds[at]]
            exposed = (
                read.id
                for read in loose
                if step.kind == "decision"
                or read.producer is not None
                or any(feeds[other] and read.id not in flagged[other] for other in consumers[at])
            )
            for resource in dict.fromkeys(exposed):
                how = "decides on" if step.kind == "decision" else "feeds a decision with"
                yield Hit(at, resource, f"{step.label} {how} {resource}, which can change and is not pinned or re-read")

    def missing_revalidation_barrier(self) -> Iterator[Hit]:
        for at, origins in sorted(self._stale().items()):
            label = self._steps[at].label
            for resource, origin in list(origins.items())[:MOST_STALE]:
                read_at = self._steps[origin].label
                yield Hit(at, resource, f"{label} can write on {resource} as {read_at} read it, with no re-read")
            if len(origins) > MOST_STALE:
                yield Hit(at, None, f"{label} can write on more volatile reads than the {MOST_STALE} that are listed")

    def _stale(self) -> dict[int, dict[str, int]]:
        """By writer: the resources that may be stale there, each with a node that read it."""
        steps, rereads = self._steps, [step.rereads for step in self._steps]
        users = defaultdict(list)  # a value is as old as its producer's view of it
        for at, step in enumerate(steps):
            for read in step.reads:
                origin = at if read.producer is None else read.producer
                if read.id and read.volatile and read.id not in rereads[at] and read.id not in rereads[origin]:
                    users[read.id, origin].append(at)
        stale: dict[int, dict[str, int]] = defaultdict(dict)
        for bits in blocks(sorted(users)):
            values = list(bits)
            made, used, of_resource = defaultdict[int, int](int), defaultdict[int, int](int), defaultdict[str, int](int)
            for (resource, origin), bit in bits.items():
                made[origin] |= bit
                of_resource[resource] |= bit
                for at in users[resource, origin]:
                    used[at] |= bit
            stops = {at: sum(of_resource.get(name, 0) for name in names) for at, names in enumerate(rereads) if names}
            rests_on = self._data.carry(used)
            follows, unchecked = self._control.carry(made), self._control.carry(made, stops)
            for at, step in enumerate(steps):
                if step.writes and rests_on[at]:
                    # With no path from the read, the two run in parallel, and only the writer can re-read in time.
                    left = rests_on[at] & (unchecked[at] | ~follows[at]) & ~stops.get(at, 0)
                    while left and len(stale[at]) <= MOST_STALE:
                        resource, origin = values[(left & -left).bit_length() - 1]
                        stale[at].setdefault(resource, origin)
                        left &= ~of_resource[resource]
        return stale

    def missing_human_gate(self) -> Iterator[Hit]:
        gates = {at: 1 for at, step in enumerate(self._steps) if step.human_gate}
        unapproved = self._control.carry(dict.fromkeys(self._entries, 1), gates)
        for at, step in enumerate(self._steps):
            if step.irreversible and unapproved[at]:
                resource = next(filter(None, step.writes), None)
                yield Hit(at, resource, f"{step.label} cannot be undone, and some path to it passes no person")

    def scope_escalation_across_handoff(self) -> Iterator[Hit]:
        steps = self._steps
        grants = {agent: dict.fromkeys(scope) for agent, scope in self._plan.agent_scopes.items()}
        for step in steps:
            if step.agent and step.scope is not None:
                grants.setdefault(step.agent, {}).update(dict.fromkeys(step.scope))
        for at, givers in sorted(self._handoffs(list(grants)).items()):
            step = steps[at]
            for resource in grants[step.agent or ""]:
                if giver := next((giver for giver in givers if resource not in grants[giver]), None):
                    gain = f"{step.agent}, which is granted {resource} where {giver} is not"
                    yield Hit(at, resource, f"{step.label} passes control from {giver} to {gain}")

    def _handoffs(self, agents: list[str]) -> dict[int, list[str]]:
        """By node: those of `agents` from which its own can first get control, with no person in between."""
        steps, first = self._steps, dict[int, list[int]]()
        for bits in blocks(agents):
            own = {at: bits[step.agent] for at, step in enumerate(steps) if step.agent in bits}
            # Handing back to an agent that has had control on every path gives it nothing new.
            yet_to_run = self._control.carry(dict.fromkeys(self._entries, sum(bits.values())), own)
            first |= {at: [pred for pred in steps[at].preds if yet_to_run[pred] & bit] for at, bit in own.items()}
        found = defaultdict(list)
        for bits in blocks(agents):
            names, own = list(bits), {at: bits[step.agent] for at, step in enumerate(steps) if step.agent in bits}
            # A node with no agent passes on whoever had control.
            stops = {
                at: -1 if s.human_gate else ~own.get(at, 0) for at, s in enumerate(steps) if s.agent or s.human_gate
            }
            holders = self._control.carry(own, stops)
            for at, preds in first.items():
                left = 0 if steps[at].human_gate else reduce(or_, (holders[pred] for pred in preds), 0)
                while left:
                    found[at].append(names[(left & -left).bit_length() - 1])
                    left &= left - 1
        return found

    def unbounded_execution_topology(self) -> Iterator[Hit]:
        if self._plan.max_steps:
            return
        steps = self._steps
        for loop in loops([() if step.max_iterations else step.preds for step in steps]):
            others = ", ".join(steps[at].label for at in loop[1:4]) + (f" and {len(loop) - 4} more" * (len(loop) > 4))
            way = f"through {others}" if others else "on itself"
            yield Hit(loop[0], None, f"{steps[loop[0]].label} can loop {way} with no bound")


@dataclass(frozen=True, slots=True)
class Finding:
    """`node` is an `idx`. `justification` is the reason that a suppression gave."""

    rule: str
    node: int
    resource: str | None
    severity: Severity
    message: str
    name: str | None = None
    file: str | None = None
    line: int | None = None
    justification: str | None = None

    @property
    def remedy(self) -> str:
        return RULES[self.rule].remedy

    @property
    def owasp(self) -> tuple[str, ...]:
        return RULES[self.rule].owasp

    @property
    def cwe(self) -> tuple[str, ...]:
        return RULES[self.rule].cwe


@dataclass(frozen=True)
class PlanCoverage(Coverage):
    """The lists hold a node's `idx` for each such read or write. `barriers` has every volatile or re-read resource."""

    reads: int
    writes: int
    reads_without_id: list[int]
    writes_without_id: list[int]
    barriers: dict[str, list[int]]


@dataclass(frozen=True)
class PlanReport:
    """`keystone` is the `idx` of the node that most others follow, or None if none follows any."""

    findings: list[Finding]
    suppressed: list[Finding]
    keystone: int | None
    keystone_name: str | None
    keystone_followers: int
    coverage: PlanCoverage
    notes: list[str]

    @property
    def risk(self) -> None:
        """Always withheld, since a plan's dependencies are only declared. `coverage.reason` says so."""


def analyze_plan(plan: Mapping[str, Any] | str | os.PathLike[str], *, suppress: Iterable[str] = ()) -> PlanReport:
    """Lint a plan, given as `{"nodes": [...]}` or as the path of a JSON or YAML file. A malformed one is a ValueError.

    `suppress` holds rules, each as "RULE" or "RULE:RESOURCE".
    """
    if not isinstance(plan, str | os.PathLike):
        return report_on(Parser().plan(plan), suppress)
    with open(plan, "rb") as stream:
        return report_on(read_plan(stream, os.fspath(plan)), suppress)


def report_on(plan: Plan, suppress: Iterable[str] = ()) -> PlanReport:
    everywhere = _by_rule(
        plan.suppress + Parser().suppressions([suppress] if isinstance(suppress, str) else [*suppress])
    )
    on_node = [_by_rule(step.suppress) for step in plan.steps]
    lints, findings, suppressed = Lints(plan), [], []
    hits = sorted(((hit, rule) for rule in RULES.values() for hit in lints.run(rule.id)), key=lambda pair: pair[0][0])
    for (position, resource, message), rule in hits:
        step = plan.steps[position]
        finding = Finding(rule.id, step.idx, resource, rule.severity, message, step.name, step.file, step.line)
        tables = (table for table in (on_node[position], everywhere) if table)
        if reasons := [
            table[key] for table in tables for key in ((rule.id, resource), (rule.id, None)) if key in table
        ]:
            suppressed.append(replace(finding, justification=next(filter(None, reasons), None)))
        else:
            findings.append(finding)
    graph = plan.graph()
    followers = graph.followers()
    most = max(followers.values(), default=0)
    keystone = min(idx for idx, count in followers.items() if count == most) if most else None
    name = None if keystone is None else graph.node(keystone).name
    return PlanReport(findings, suppressed, keystone, name, most, _coverage(plan, graph.coverage()), plan.notes)


def _by_rule(suppressions: list[Suppression]) -> dict[tuple[str, str | None], str | None]:
    return {(rule, resource): reason for rule, resource, reason in suppressions}


def _coverage(plan: Plan, of_edges: Coverage) -> PlanCoverage:
    barriers: dict[str, list[int]] = defaultdict(list)
    for step in plan.steps:
        rereads = step.rereads
        for resource in {read.id for read in step.reads if read.id and (read.volatile or read.revalidates)}:
            barriers[resource] += [step.idx] * (resource in rereads)
    return PlanCoverage(
        **vars(of_edges),
        reads=sum(len(step.reads) for step in plan.steps),
        writes=sum(len(step.writes) for step in plan.steps),
        reads_without_id=[step.idx for step in plan.steps for read in step.reads if read.id is None],
        writes_without_id=[step.idx for step in plan.steps for write in step.writes if write is None],
        barriers=dict(sorted(barriers.items())),
    )

"""Fold a run's graph to a number of boxes that a person can read, and word each box. No I/O.

What matters most keeps a box of its own, and each stretch between becomes one box that says what it holds.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from ..._recovery.statuses import FINE, UNSETTLED
from .comparing import shortened
from .model import RunGraph, Step

MOST_BOXES = 40
VERBS = {"stale": "stale read from", "reverses": "reverses", "rests": "rests on"}
_AFTER_FOCUS = 10
_DEEPEST = 4


@dataclass(frozen=True)
class Box:
    """`marks` are words such as `keystone`, `reversed` and `stale`. `tone` is `plain`, `action` or `trouble`."""

    steps: list[Step]
    title: str
    detail: str
    marks: list[str]
    tone: str
    depth: int  # how many steps enclose it, up to a few

    @property
    def marked(self) -> str:
        return ", ".join(self.marks) if self.folded else ", ".join(self.marks).upper()

    @property
    def folded(self) -> bool:
        return len(self.steps) > 1


@dataclass(frozen=True)
class Link:
    """Between positions of boxes. `kind` is `ran`, for the execution layer, or `rests`, `stale` or `reverses`."""

    source: int
    target: int
    kind: str
    resources: list[str]
    inferred: bool


def fold(graph: RunGraph, most: int = MOST_BOXES, focus: str | None = None) -> tuple[list[Box], list[Link]]:
    """At most `most` boxes, or 3. The step whose id is `focus`, and the next few, are not folded."""
    stale = {edge.source for edge in graph.edges if edge.stale}
    kept = sorted(_kept(graph, max(most, 3), focus))
    cuts = sorted({0, len(graph.steps), *kept, *(place + 1 for place in kept)})
    depths: dict[int | None, int] = {None: -1}
    for step in graph.steps:
        depths[step.step] = min(depths.get(step.parent, -1) + 1, _DEEPEST)
    boxes = [_box(graph.steps[a:b], graph.keystone, stale, depths) for a, b in pairwise(cuts)]
    box_of = [place for place, box in enumerate(boxes) for _ in box.steps]
    resources: dict[tuple[int, int, str], dict[str, None]] = {}
    known: set[tuple[int, int, str]] = set()
    first_inside = {step.parent: step.step for step in reversed(graph.steps)}
    for edge in graph.edges:
        holds = edge.kind == "emits" and graph.steps[edge.target].parent == edge.source
        if holds and edge.target != first_inside[edge.source]:
            continue  # its elder sibling leads to it
        kind = (
            "ran" if edge.kind != "depends_on" else "reverses" if edge.reverses else "stale" if edge.stale else "rests"
        )
        key = box_of[edge.source], box_of[edge.target], kind
        if key[0] != key[1]:
            resources.setdefault(key, {}).update({_brief(edge.resource): None} if edge.resource else {})
            if edge.grade != "inferred":
                known.add(key)
    return boxes, [Link(*key, list(names), key not in known) for key, names in resources.items()]


def _brief(resource: str) -> str:
    """A graph's channel, without the long id of its scope."""
    return re.sub(r"\Astate/.{20,}/", "state/.../", resource)


def resting(place: int, boxes: list[Box], links: list[Link]) -> Iterator[str]:
    """One box's dependencies, in words."""
    for kind, verb in VERBS.items():
        if own := sorted((k for k in links if (k.source, k.kind) == (place, kind)), key=lambda k: k.target):
            ends = [boxes[k.target].steps for k in own]
            places = ", ".join(f"{s[0].step}-{s[-1].step}" if len(s) > 1 else str(s[0].step) for s in ends)
            resources = shortened(", ".join(dict.fromkeys(name for k in own for name in k.resources[:50])), 100)
            yield f"{verb} {places}{f': {resources}' * bool(resources)}"


def _kept(graph: RunGraph, most: int, focus: str | None) -> Iterable[int]:
    size = len(graph.steps)
    if size <= most:
        return range(size)
    kept: set[int] = set()
    boxes = 1
    for place in _by_interest(graph, focus):
        if 0 <= place < size and place not in kept:
            more = sum(0 <= side < size and side not in kept for side in (place - 1, place + 1))
            if boxes + more > most:
                break
            kept.add(place)
            boxes += more
    return kept


def _by_interest(graph: RunGraph, focus: str | None) -> Iterable[int]:
    """Each kind of trouble has its turn, so that a thousand of one kind cannot crowd out the only one of another."""
    steps = graph.steps
    for step in steps:
        if step.step_id == focus:
            yield from range(step.step, step.step + _AFTER_FOCUS)
    if graph.keystone is not None:
        yield graph.keystone
    kinds = [
        [[step.step] for step in steps if step.action_status in UNSETTLED],
        [[edge.target, edge.source] for edge in graph.edges if edge.reverses],
        [[step.step] for step in steps if step.severity == "error"],
        [[edge.source, edge.target] for edge in graph.edges if edge.stale],
        [[step.step] for step in steps if _status(step) not in FINE or step.severity == "warning"],
    ]
    for turn in range(max(map(len, kinds))):
        for kind in kinds:
            yield from kind[turn] if turn < len(kind) else ()
    yield from (0, len(steps) - 1)
    yield from [step.step for step in steps if step.action_id][:5]


def _status(step: Step) -> str:
    return step.action_status or step.status


def _box(steps: list[Step], keystone: int | None, stale: set[int], depths: dict[int | None, int]) -> Box:
    depth = min(depths[step.step] for step in steps)
    first, last = steps[0], steps[-1]
    marks = {
        "keystone": sum(step.step == keystone for step in steps),
        "reversed": sum(step.action_status == "compensated" for step in steps),
        "stale": sum(step.step in stale for step in steps),
    }
    troubled = Counter(_status(step) for step in steps if _status(step) not in FINE)
    tone = "trouble" if troubled else "action" if any(step.action_id for step in steps) else "plain"
    if first is last:
        detail = f"{'action' if first.action_id else first.kind}, {_status(first)}"
        title = f"{first.step}. {shortened(first.name)}"
        return Box(steps, title, detail, [mark for mark in marks if marks[mark]], tone, depth)
    names = Counter(step.name for step in steps)
    detail = ", ".join(f"{n:,} {shortened(name, 60)}" for name, n in names.most_common(3)) + ", ..." * (len(names) > 3)
    counted = {**marks, **{status: n for status, n in troubled.items() if status != "compensated"}}
    title = f"{first.step}-{last.step}: {len(steps):,} folded"
    return Box(steps, title, detail, [f"{n:,} {mark}" for mark, n in counted.items() if n], tone, depth)

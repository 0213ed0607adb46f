"""Fold a run's graph to a number of boxes that a person can read, and draw it as inline SVG. No I/O.

What matters most keeps a box of its own, and each stretch between becomes one box that says what it holds.

The picture has what ran when on the left, and what rested on what on the right. It has no style attribute, script or
id, so a page may hold several under a strict content policy. `STYLESHEET` styles it, light and dark. Every mark is a
word or a pattern as well as a colour.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from itertools import pairwise

from ..._recovery.statuses import FINE, UNSETTLED
from .model import RunGraph, Step
from .words import columns, count, printable, shortened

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


STYLESHEET = files(__package__).joinpath("picture.css").read_text(encoding="utf-8")

_TOP, _BOX, _GAP, _LINE, _INDENT = 26, 270, 18, 16, 10
_LANE, _GUTTER = 14, 112  # the space between lanes, which shrinks to keep them all within the gutter
_LEGEND = {"ran": "ran next, or inside", "rests": "rests on", "stale": "stale: it had moved", "reverses": "reverses"}

Lanes = dict[tuple[int, str], int]


def picture(
    graph: RunGraph,
    link: Callable[[str], str | None] | None = None,
    *,
    most: int = MOST_BOXES,
    focus: str | None = None,
) -> str:
    """One `<svg>` element, of at most `most` boxes: in a longer run, the unremarkable stretches are folded.

    link: gives the address for a step's id, or None. A folded box links to its first step.
    focus: the id of a step to outline, and to unfold along with the next few.
    """
    boxes, links = fold(graph, most, focus)
    layout = _Layout(boxes, links)
    legend = [kind for kind in _LEGEND if any(found.kind == kind for found in links)]
    height = layout.bottom + 8 + 20 * len(legend)
    label = f"Graph of {count(len(graph.steps), 'step')}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" class="run-graph" role="group" aria-label="{label}" '
        f'width="{layout.width}" height="{height}" viewBox="0 0 {layout.width} {height}">',
        '<text class="g-layer" x="2" y="14">Execution</text>',
        f'<text class="g-layer" x="{layout.width - 2}" y="14" text-anchor="end">Dependencies</text>',
        *(layout.edge(found) for found in sorted(links, key=lambda found: list(_LEGEND).index(found.kind))),
    ]
    for place, box in enumerate(boxes):
        shape = layout.box(place, focused=not box.folded and box.steps[0].step_id == focus)
        address = link(box.steps[0].step_id) if link else None
        parts.append(f'<a href="{escape(address)}">{shape}</a>' if address else shape)
    for row, kind in enumerate(legend):
        x, y = layout.left, layout.bottom + 10 + 20 * row
        parts.append(
            f'<g class="g-edge g-{kind}"><path d="M{x} {y}h32"/>{_head(x + 38, y, 1, 0)}</g>'
            f'<text class="g-detail" x="{x + 46}" y="{y + 4}">{_LEGEND[kind]}</text>'
        )
    return "\n".join([*parts, "</svg>"])


class _Layout:
    def __init__(self, boxes: list[Box], links: list[Link]) -> None:
        self.boxes = boxes
        self._lines = [list(_lines(place, boxes, links)) for place in range(len(boxes))]
        self._y = [_TOP]
        for lines in self._lines:
            self._y.append(self._y[-1] + 12 + _LINE * len(lines) + _GAP)
        self._ran = _lanes(
            [(k.source, k.kind, k.target) for k in links if k.kind == "ran" and k.target != k.source + 1]
        )
        self._rests = _lanes([(k.target, k.kind, k.source) for k in links if k.kind != "ran"])
        self.left = 2 + _gutter(self._ran, _GUTTER // 2)
        self.right = self.left + _BOX
        self.width = self.right + _gutter(self._rests, _GUTTER) + 2
        self.bottom = self._y[-1]

    def _x(self, place: int) -> int:
        return self.left + _INDENT * self.boxes[place].depth

    def box(self, place: int, focused: bool) -> str:
        box, x, y = self.boxes[place], self._x(place), self._y[place]
        flags = {"g-folded": box.folded, "g-keystone": "keystone" in box.marks, "g-focus": focused}
        classes = " ".join(["g-box", f"g-{box.tone}", *(name for name in flags if flags[name])])
        whole = "; ".join(text for _, text in self._lines[place])
        parts = [
            f'<g class="{classes}"><title>{_text(whole, 400)}</title>',
            f'<rect x="{x}" y="{y}" width="{self.right - x}" height="{self._y[place + 1] - y - _GAP}" rx="6"/>',
        ]
        for row, (name, text) in enumerate(self._lines[place]):
            room = int((self.right - x - 18) / (7.9 if name == "g-title" else 6.7))
            parts.append(f'<text class="{name}" x="{x + 10}" y="{y + 18 + _LINE * row}">{_text(text, room)}</text>')
        return "".join([*parts, "</g>"])

    def edge(self, link: Link) -> str:
        source, target = link.source, link.target
        start = self._y[source + 1] - _GAP - {"stale": 8, "reverses": 20}.get(link.kind, 14)
        end = self._y[target] + {"stale": 21, "reverses": 32}.get(link.kind, 10)
        if link.kind == "ran" and target == source + 1:
            x = max(self._x(source), self._x(target)) + 18
            shape = f'<path d="M{x} {self._y[target] - _GAP}v{_GAP - 6}"/>{_head(x, self._y[target], 0, 1)}'
        elif link.kind == "ran":
            lane = self.left - _offset(self._ran, (source, link.kind), _GUTTER // 2)
            shape = _around(self._x(source), start, lane, self._x(target), end, -1)
        else:
            lane = self.right + _offset(self._rests, (target, link.kind), _GUTTER)
            shape = _around(self.right, start, lane, self.right, end, 1)
        said = f"{self.boxes[source].title} {VERBS.get(link.kind, 'led to')} {self.boxes[target].title}"
        said += f" ({', '.join(link.resources[:5])})" * bool(link.resources) + ", inferred" * link.inferred
        return f'<g class="g-edge g-{link.kind}"><title>{_text(said, 400)}</title>{shape}</g>'


def _lines(place: int, boxes: list[Box], links: list[Link]) -> Iterator[tuple[str, str]]:
    box = boxes[place]
    yield "g-title", box.title
    yield "g-detail", box.detail
    yield from (("g-detail", line) for line in resting(place, boxes, links))
    if box.marks:
        yield "g-marks", box.marked


def _lanes(ends: list[tuple[int, str, int]]) -> Lanes:
    """Edges of one kind that share a hub share a lane. Short lanes lie nearest, and no two in one overlap."""
    spans: dict[tuple[int, str], list[int]] = defaultdict(list)
    for hub, kind, other in ends:
        spans[hub, kind] += hub, other
    taken: dict[int, set[int]] = defaultdict(set)
    lanes = {}
    for key, places in sorted(spans.items(), key=lambda item: max(item[1]) - min(item[1])):
        stretch = set(range(min(places), max(places) + 1))
        lanes[key] = next(lane for lane in range(len(spans)) if not taken[lane] & stretch)
        taken[lanes[key]] |= stretch
    return lanes


def _gutter(lanes: Lanes, widest: int) -> int:
    return 8 + min(widest, _LANE * (max(lanes.values()) + 1)) if lanes else 0


def _offset(lanes: Lanes, key: tuple[int, str], widest: int) -> int:
    most = max(lanes.values())
    return 8 + _LANE + (_gutter(lanes, widest) - 8 - _LANE) * lanes[key] // max(most, 1) - 2


def _around(x1: int, y1: int, lane: int, x2: int, y2: int, side: int) -> str:
    bend, down = 7 * side, 7 if y2 > y1 else -7
    path = f"M{x1} {y1}H{lane - bend}q{bend} 0 {bend} {down}V{y2 - down}q0 {down} {-bend} {down}H{x2 + 6 * side}"
    return f'<path d="{path}"/>{_head(x2, y2, -side, 0)}'


def _head(x: int, y: int, dx: int, dy: int) -> str:
    """An arrowhead with its tip at x, y. An SVG marker would need an id."""
    back_x, back_y = x - 8 * dx, y - 8 * dy
    return f'<polygon points="{x},{y} {back_x + 4 * dy},{back_y + 4 * dx} {back_x - 4 * dy},{back_y - 4 * dx}"/>'


def _text(text: str, room: int) -> str:
    """Escaped, and cut to `room` columns of a monospaced font."""
    shown = printable(text[: room + 1])
    used = 0
    for place, character in enumerate(shown):
        used += columns(character)
        if used > room:
            return escape(shown[: place - 1] + "\u2026")
    return escape(shown)

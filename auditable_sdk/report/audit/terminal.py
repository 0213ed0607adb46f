"""The report as lines for a terminal, with no control code of its own or from the ledger. No I/O."""

import textwrap
from collections.abc import Iterator

from ..tables import aligned
from .document import ELSEWHERE, Block, Card, Facts, Heading, Items, More, Room, Table, Verdict, blocks
from .model import AuditReport, RunGraph
from .picture import fold, resting
from .words import columns, printable

_MOST_BOXES = 24
_INDENT = "  "


def terminal(report: AuditReport, width: int = 100) -> str:
    lines: list[str] = []
    for block in blocks(report, Room()):
        lines += [*_block(block, width, ""), *[""] * (not isinstance(block, Heading))]
    return "\n".join(lines)


def _wrapped(text: str, width: int, first: str = "") -> list[str]:
    """An id or a key is never broken, so that it can be copied."""
    lines = textwrap.wrap(printable(text), max(width - len(first), 20), break_long_words=False, break_on_hyphens=False)
    return [(" " * len(first) if place else first) + line for place, line in enumerate(lines)]


def _block(block: Block, width: int, indent: str) -> Iterator[str]:
    match block:
        case str():
            yield from _wrapped(block, width, indent)
        case Heading():
            text = printable(block.text)
            yield f"[{block.badge}] {text}" if block.badge else text
            if block.level < 3:
                yield "=-"[block.level - 1] * min(columns(text), width)
        case Verdict():
            yield from _wrapped(f"{block.word}. {block.text}", width)
        case Items():
            for number, item in enumerate(block.items, 1):
                bullet = indent + (f"{number}. " if block.numbered else "- ")
                yield from _wrapped(item.text, width, bullet)
                if item.command:
                    yield f"{' ' * len(bullet)}$ {printable(item.command)}"
        case Facts():
            widest = max(map(len, block.values))
            for name, value in block.values.items():
                yield from _wrapped(value, width, f"{indent}{name:<{widest}}  ")
        case Table():
            yield from _table(block, width, indent)
        case Card():
            yield from _block(block.heading, width, indent)
            for place, inner in enumerate(block.blocks):
                if place and isinstance(inner, str):
                    yield ""
                yield from _block(inner, width, indent + _INDENT)
        case More():
            yield from _wrapped(f"{block.summary} {ELSEWHERE}", width, indent)
        case _:
            yield from _graph(block, width)


def _table(table: Table, width: int, indent: str) -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in table.rows]
    for place in table.marked:
        rows[place][0] += " (changed)"
    lines = [indent + line for line in aligned(table.head, rows).split("\n")]
    if max(map(len, lines)) <= width:
        yield from lines
        return
    for name, *values in rows:
        yield indent + name
        yield from _block(Facts(dict(zip(table.head[1:], values, strict=True))), width, indent + _INDENT)


def _graph(graph: RunGraph, width: int) -> Iterator[str]:
    boxes, links = fold(graph, _MOST_BOXES)
    for place, box in enumerate(boxes):
        indent = _INDENT * box.depth
        yield from _wrapped(f"{box.title} ({box.detail}){f' [{box.marked}]' * bool(box.marks)}", width, indent)
        for line in resting(place, boxes, links):
            yield from _wrapped(line, width, f"{indent}   -> ")

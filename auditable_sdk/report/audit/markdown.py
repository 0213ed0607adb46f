"""The report as Markdown that fits in a pull request, with its graph as a Mermaid flowchart. No I/O.

In the chart, recorded text stands only in quoted labels, with all but letters, digits and a few marks as entity codes.

Elsewhere, a word that could be markup goes in a code span. A backslash would not do: a forge still makes links,
mentions and emoji of escaped text.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from .document import ELSEWHERE, Block, Card, Facts, Heading, Items, More, Room, Table, Verdict, blocks
from .model import AuditReport, RunGraph
from .picture import Link, fold
from .words import pieces, printable, shortened

MOST_BOXES = 24
_MOST_LINKS = 80
_KINDS = "reverses", "stale", "ran", "rests"  # in the order in which they keep their place
# Mermaid acts on "direction LR" wherever it stands in a line.
_ENCODED = re.compile(r"[^\w ,/]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) ")
# Mermaid 11 finds maths, line breaks, icons and its own stand-ins for entity codes in a label after decoding it.
# A zero-width space parts their marks.
_PAIRS = re.compile(r"(?<=\$)(?=\$)|(?<=\\)(?=n)|(?<=:)(?=fa-)|(?<=[\ufb02\xb6])")


def mermaid(graph: RunGraph) -> str:
    boxes, links = fold(graph, MOST_BOXES)
    lines = ["flowchart TD"]
    for place, box in enumerate(boxes):
        rows = [box.title, box.detail, *[box.marked] * bool(box.marks)]
        label = "<br>".join(_label(row, 60) for row in rows)
        shape = '[["%s"]]' if box.folded else '{{"%s"}}' if box.steps[0].action_id else '["%s"]'
        lines.append(f"  s{place}{shape % label}")
    links.sort(key=lambda link: (_KINDS.index(link.kind), abs(link.source - link.target)))
    # The execution layer goes first, since Mermaid lays a graph out in the order of its edges.
    shown = sorted(links[:_MOST_LINKS], key=lambda link: (link.kind != "ran", link.source, link.target))
    lines += [f"  s{link.source} {_arrow(link)} s{link.target}" for link in shown]
    if left := len(links) - len(shown):
        lines.append(f'  more["{left} longer edges are not drawn"]')
    lines += [f"  style s{place} stroke-width:4px" for place, box in enumerate(boxes) if "keystone" in box.marks]
    return "\n".join(lines)


def _arrow(link: Link) -> str:
    if link.kind == "ran":
        return "-->"
    words = {"rests": "rests on", "stale": "STALE read of", "reverses": "REVERSES"}[link.kind]
    resources = "" if link.kind == "reverses" else ", ".join(link.resources[:3])
    label = _label(f"{words} {resources}".strip(), 50)
    return f'{"-.->" if link.kind == "rests" else "==>"}|"{label}"|'


def _label(text: str, longest: int) -> str:
    shown = _PAIRS.sub("\u200b", shortened(printable(text[: longest + 1]), longest))
    return _ENCODED.sub(lambda found: f"#{ord(found[0])};", shown)


MOST_CHARACTERS = 65_000  # GitHub takes 65,536 in a description or a comment

_ROOMS = Room(), Room(5, 6, 3, 300), Room(2, 3, 1, 120), Room(1, 1, 0, 60)
_HARMLESS = re.compile(r"[\w.,;:()'\"/%?!+=-]*")
_ACTIVE = re.compile(
    r"://|www\.|:(?!\d\d:)[\w+-]+:|(?<![^\W_])_|_(?![^\W_])|\bGH-\d|\b(?=\d*[a-f])[0-9a-f]{7,40}\b|^(?:mailto|xmpp):",
    re.I,
)
_OPENS_A_BLOCK = re.compile(r"\d+[.)]|[-+=]+")


def markdown(report: AuditReport) -> str:
    for room in _ROOMS:
        text = "\n\n".join(part for block in blocks(report, room) for part in _block(block)) + "\n"
        if len(text) <= MOST_CHARACTERS:
            break
    return text


def _block(block: Block) -> Iterator[str]:
    match block:
        case str():
            yield _text(block)
        case Heading():
            yield f"{'#' * block.level} {_text(block.text)}{f': {_code(block.badge)}' if block.badge else ''}"
        case Verdict():
            yield f"> **{block.word}.** {_text(block.text)}"
        case Items() if block.items:
            yield "\n".join(
                f"{f'{number}.' if block.numbered else '-'} {_text(item.text)}"
                + (f" {_code(item.command)}" if item.command else "")
                for number, item in enumerate(block.items, 1)
            )
        case Items():
            pass
        case Facts():
            shown = {name: (_code if name in block.literal else _text)(value) for name, value in block.values.items()}
            # A lone fact is a paragraph, or it would join the list above it.
            yield "\n".join(f"{'- ' * (len(shown) > 1)}**{name}:** {value}" for name, value in shown.items())
        case Table():
            rows = [
                [(_code if "  " in cell else _text)(cell).replace("|", "\\|") for cell in row] for row in block.rows
            ]
            for place in block.marked:
                rows[place][0] += " **(changed)**"
            yield "\n".join(f"| {' | '.join(row)} |" for row in [block.head, ["---"] * len(block.head), *rows])
        case Card():
            for inner in block.heading, *block.blocks:
                yield from _block(inner)
        case More():
            yield _text(f"{block.summary} {ELSEWHERE}")
        case _:
            yield f"```mermaid\n{mermaid(block)}\n```"
            yield "Thin arrows: what ran next, or inside. The others are dependencies, and say of which kind."


def _text(text: str) -> str:
    words = " ".join(printable(text).split())
    parts: list[str] = []
    for piece, is_command in pieces(words):
        marked = [(piece, True)] if is_command else [(word, _is_active(word)) for word in piece.split(" ")]
        if not parts and _OPENS_A_BLOCK.fullmatch(marked[0][0]):
            marked[0] = marked[0][0], True
        stretches = ((active, " ".join(word for word, _ in some)) for active, some in groupby(marked, lambda m: m[1]))
        part = " ".join(_code(stretch) if active else stretch for active, stretch in stretches)
        # Two spans that touched would read as one run of backticks.
        parts.append(" " + part if parts and parts[-1].endswith("`") and part.startswith("`") else part)
    return "".join(parts)


def _is_active(word: str) -> bool:
    return not _HARMLESS.fullmatch(word) or bool(_ACTIVE.search(word))


def _code(text: str) -> str:
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * ("`" in (text[:1], text[-1:]))
    return f"{fence}{pad}{text}{pad}{fence}"

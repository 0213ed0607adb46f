"""The report as one HTML file: no script, and nothing fetched. Its content policy holds it to that. No I/O."""

import base64
from collections.abc import Iterator
from hashlib import sha256
from html import escape
from importlib.resources import files

from ..._recovery.statuses import REPORT_TONES
from .document import Block, Card, Facts, Heading, Items, More, Room, Table, Verdict, blocks
from .model import AuditReport
from .picture import MOST_BOXES, STYLESHEET, picture
from .words import pieces, printable, shortened

_STYLE = files(__package__).joinpath("page.css").read_text(encoding="utf-8") + STYLESHEET
_DIGEST = base64.b64encode(sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_DIGEST}'; base-uri 'none'; form-action 'none'"
_ROOM = Room(rows=60, text=4000)


def page(report: AuditReport) -> str:
    parts = list(blocks(report, _ROOM))
    links = {report.graph.steps[a.step].step_id: f"#step-{a.step}" for a in report.actions if a.step is not None}
    sections = [part for part in parts if isinstance(part, Heading) and part.anchor]
    body = ["".join(_block(part, links)) for part in parts]
    contents = "".join(f'<a href="#{part.anchor}">{part.text}</a> ' for part in sections[1:])
    body.insert(parts.index(sections[1]), f'<nav aria-label="Sections">{contents}</nav>')
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{report.verdict}: audit of run {_plain(shortened(report.run_id))}</title>",
            f"<style>{_STYLE}</style>\n</head>\n<body>\n<main>",
            *body,
            "</main>\n</body>\n</html>\n",
        ]
    )


def _plain(text: str) -> str:
    return escape(printable(text))


def _text(text: str) -> str:
    return "".join(f"<code>{piece}</code>" if is_command else _plain(piece) for piece, is_command in pieces(text))


def _tone(word: str) -> str:
    return REPORT_TONES.get(word, "plain")


def _block(block: Block, links: dict[str, str]) -> Iterator[str]:
    match block:
        case str():
            yield f"<p>{_text(block)}</p>"
        case Heading():
            anchor = f' id="{block.anchor}"' if block.anchor else ""
            badge = f'<span class="badge {_tone(block.badge)}">{_plain(block.badge)}</span> ' if block.badge else ""
            yield f"<h{block.level}{anchor}>{badge}{_plain(block.text)}</h{block.level}>"
        case Verdict():
            yield f'<p class="verdict {_tone(block.word)}"><strong>{block.word}</strong> {_text(block.text)}</p>'
        case Items():
            tag = "ol" if block.numbered else "ul"
            yield f"<{tag}>"
            for item in block.items:
                command = f' <code class="command">{_plain(item.command)}</code>' if item.command else ""
                yield f"<li>{_text(item.text)}{command}</li>"
            yield f"</{tag}>"
        case Facts():
            yield "<dl>"
            for name, value in block.values.items():
                shown = f"<code>{_plain(value)}</code>" if name in block.literal else _text(value)
                yield f"<dt>{name}</dt><dd>{shown}</dd>"
            yield "</dl>"
        case Table():
            yield from _table(block)
        case Card():
            yield f'<details class="card"{" open" * block.open}><summary>'
            yield from _block(block.heading, links)
            yield "</summary>"
            yield from (part for inner in block.blocks for part in _block(inner, links))
            yield "</details>\n"
        case More():
            yield f'<details class="more"><summary>{_text(block.summary)}</summary>'
            yield from (part for inner in block.blocks for part in _block(inner, links))
            yield "</details>"
        case _:
            if len(block.steps) > MOST_BOXES:
                yield f"<p>The run has {len(block.steps):,} steps, so stretches of it are folded.</p>"
            yield f"<figure>{picture(block, links.get)}</figure>"


def _table(table: Table) -> Iterator[str]:
    """On a narrow screen each cell stands under its `data-name`."""
    head = "".join(f'<th scope="col">{name}</th>' for name in table.head)
    yield f"<table><thead><tr>{head}</tr></thead><tbody>"
    for place, (first, *cells) in enumerate(table.rows):
        if place in table.marked:
            yield f'<tr class="changed"><th scope="row">{_plain(first)} <span class="badge warn">changed</span></th>'
        else:
            yield f'<tr><th scope="row">{_plain(first)}</th>'
        for name, cell in zip(table.head[1:], cells, strict=True):
            yield f'<td data-name="{name}"><span>{_text(cell)}</span></td>'
        yield "</tr>"
    yield "</tbody></table>"

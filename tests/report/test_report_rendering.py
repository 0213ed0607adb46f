"""Recorded text stays text in every rendering, and a long run stays readable."""

import contextlib
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import auditable_sdk as audit
from auditable_sdk.report.audit import build
from auditable_sdk.report.audit.markdown import MOST_CHARACTERS, markdown, mermaid
from auditable_sdk.report.audit.model import Edge, RunGraph, Step, Todo
from auditable_sdk.report.audit.page import page
from auditable_sdk.report.audit.picture import MOST_BOXES, fold, picture
from auditable_sdk.report.audit.terminal import terminal
from auditable_sdk.testing import throwaway_ledger
from support import program

TAG = "<img src=x onerror=\"document.title='ran'\">"
MARKUP = TAG + "</style></svg><script>1</script> [a](b) ![a](b) **c** `d` ``` | _e_ @f #1 :x: www.a.invalid &amp; $g$"
CONTROLS = "\n# h\n```\r\x1b[31m\x9b\u202e\u2028"
GFM = MarkdownIt("gfm-like")
GFM.linkify.set({"fuzzy_link": False})  # a forge leaves a bare name such as audit.step alone
OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def recorded(name, text):
    """The report of a run with `name` and `text` in every place that takes text."""
    world = {text: text, "left": 1}

    def get(id):
        return dict(world)

    def do(id, note):
        return text

    def undo(action):
        return text

    get.__name__ = do.__name__ = undo.__name__ = name

    with throwaway_ledger():
        read = audit.source("thing/{id}")(get)
        act = audit.gate(
            name=name,
            reads={"it": "thing/{id}"},
            writes=["thing/{id}"],
            key="{id}",
            policy=lambda state, action: (state["it"]["left"] > 0, text),
            watch="1d",
            compensate=undo,
            rewind=lambda state, action: state,
        )(do)
        with audit.run(name, agent=name):
            read(name)
            with contextlib.suppress(ValueError), audit.step(text, kind="decision", model=name, basis=text):
                raise ValueError(text)
            act(name, text)
        world.update({text: text + "!", "left": 0})
        audit.sweep()
        report = build()
    assert report.verdict == "RECOVERED"
    return report


@pytest.fixture(scope="module")
def marked_up():
    return recorded(MARKUP, MARKUP + CONTROLS)


@pytest.fixture(scope="module")
def harmless():
    return recorded("name", "text")


def parsed(text):
    """The blocks, the kinds of inline markup, and the text outside code spans."""
    tokens = GFM.parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    prose = " ".join(child.content for child in inline if child.type == "text")
    return [token.type for token in tokens], {child.type for child in inline}, prose


def test_markup_adds_nothing_to_the_markdown(marked_up, harmless):
    blocks, inline, prose = parsed(markdown(marked_up))
    assert (blocks, inline) == parsed(markdown(harmless))[:2]
    assert not re.search(r"[@#$<\[]|www\.|:x:", prose), "a forge would act on these"
    assert "&lt;img src=x" in GFM.render(markdown(marked_up))


PIECES = [*"`*_|\\[]()<>!#-+=~&;: \n", "1.", "a", "    ", "`auditable verify`", "&lt;", "direction", "%%", '"']
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip)


@given(TEXTS)
def test_no_text_changes_the_markdowns_shape(harmless, text):
    def holding(text):
        auditors = [replace(harmless.auditors[0], summary=text)]
        changes = {"run_id": text, "why": [text], "todo": [Todo(text, text)], "auditors": auditors}
        return markdown(replace(harmless, actions=[], findings=[], recoveries=[], **changes))

    assert parsed(holding(text))[:2] == parsed(holding("a"))[:2]


@given(TEXTS | st.just(MARKUP + CONTROLS) | st.just("direction LR"))
def test_mermaid_holds_text_only_as_plain_labels(text):
    steps = [Step(0, "a", text, text, None, text), Step(1, "b", "tool_call", text, None, "ok")]
    label = r'"(?:[\w ,/]|#\d+;|<br>)*"'
    drawn = mermaid(RunGraph(steps, [Edge(1, "depends_on", 0, resource=text)]))
    assert re.fullmatch(rf"flowchart TD(\n  s\d\[{label}\]){{2}}\n  s1 -\.->\|{label}\| s0", drawn)
    assert "direction " not in drawn and drawn.count("<br>") == 2


@pytest.mark.parametrize("mark", ["$$", r"\n", "fa:fa-", "\ufb02\xb0", "\xb6\xdf"])
def test_mermaid_finds_none_of_its_own_marks_in_a_decoded_label(mark):
    drawn = mermaid(RunGraph([Step(0, "a", "tool_call", f"{mark}x{mark}", None, "ok")], []))
    decoded = re.sub(r"#(\d+);", lambda found: chr(int(found[1])), drawn)
    assert mark not in decoded and f"{mark}x{mark}" in decoded.replace("\u200b", "")


def test_the_terminal_gets_no_control_code(marked_up):
    lines = terminal(marked_up, 80).split("\n")
    assert all(line.isprintable() for line in lines) and r"\x1b[31m" in "".join(lines)


def test_the_terminal_fits_its_width(harmless):
    assert [line for line in terminal(harmless, 60).split("\n") if len(line) > 60 and line[:4] not in "Root Key "] == []


def test_the_picture_has_only_shapes_classes_and_the_links_asked_for(marked_up):
    root = ElementTree.fromstring(picture(marked_up.graph, lambda id: f'/step?id={id}&"'))
    assert {e.tag.partition("}")[2] for e in root.iter()} == {
        "svg",
        "g",
        "a",
        "title",
        "text",
        "rect",
        "path",
        "polygon",
    }
    assert not {"style", "id"} & {name for element in root.iter() for name in element.attrib}
    assert [a.get("href") for a in root.findall("{*}a")] == [f'/step?id={s.step_id}&"' for s in marked_up.graph.steps]


@pytest.mark.extended
def test_in_a_browser_markup_is_text_and_the_page_fits_and_fetches_nothing(marked_up, harmless, tmp_path):
    from playwright.sync_api import sync_playwright

    tags = "[...new Set([...document.querySelectorAll('*')].map(e => e.tagName))].sort()"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=[*OFFLINE.split(), "--disable-sync"]
        )
        tab, fetched, complaints, found = browser.new_page(viewport={"width": 360, "height": 700}), [], [], []
        tab.on("request", lambda request: fetched.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        files = [tmp_path / "harmless.html", tmp_path / "marked-up.html"]
        for file, report in zip(files, [harmless, marked_up], strict=True):
            file.write_text(page(report), encoding="utf-8")
            tab.goto(file.as_uri())
            found.append(tab.evaluate(tags))
        assert found[0] == found[1] and not {"SCRIPT", "IMG", "LINK"} & set(found[1])
        assert (fetched, complaints) == ([file.as_uri() for file in files], [])
        assert TAG in tab.inner_text("h1") and TAG in tab.title()
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        background = "getComputedStyle(document.body).backgroundColor"
        light = tab.evaluate(background)
        tab.emulate_media(color_scheme="dark")
        assert tab.evaluate(background) != light
        tab.focus("summary")
        tab.keyboard.press("Enter")
        assert not tab.is_visible(".card >> nth=0 >> table")
        browser.close()


def long_graph(size=5000):
    """Every other step is stale. One, far down, is reversed, and one is in doubt."""
    steps = [Step(n, f"s{n}", "tool_call", f"tool{n % 7}", None, "ok") for n in range(size)]
    steps[4000] = replace(steps[4000], action_id="a", action_status="compensated")
    steps[4500] = replace(steps[4500], action_id="b", action_status="in_doubt")
    edges = [Edge(n - 1, "handoff_to", n) for n in range(1, size)]
    edges += [Edge(n, "depends_on", n // 2, resource=f"r{n}", stale=n % 2 == 0) for n in range(1, size)]
    return RunGraph(steps, [*edges, Edge(size - 1, "depends_on", 4000, reverses=True)], keystone=1234)


def test_a_long_run_folds_without_losing_a_step_or_what_matters():
    graph = long_graph()
    boxes, links = fold(graph)
    assert len(boxes) <= MOST_BOXES and [step for box in boxes for step in box.steps] == graph.steps
    assert {box.steps[0].step for box in boxes if not box.folded} >= {1234, 4000, 4500, 4999}
    assert {link.kind for link in links} == {"ran", "rests", "stale", "reverses"}
    counted = [
        int(mark.split()[0].replace(",", "")) if box.folded else 1
        for box in boxes
        for mark in box.marks
        if "stale" in mark
    ]
    assert sum(counted) == 2499
    assert int(ElementTree.fromstring(picture(graph)).get("width")) < 480
    assert "3333. tool1" in picture(graph, focus="s3333") and "3333. tool1" not in picture(graph)


def test_a_long_report_fits_a_pull_request_with_the_urgent_first_and_the_html_has_it_all(marked_up):
    [action], finding = marked_up.actions, marked_up.findings[0]
    plain = replace(action, status="committed", standing="committed", verdict="ALLOW", comparisons=[], step=None)
    plain = replace(plain, args="x" * 999)
    wide = replace(action, comparisons=action.comparisons * 30)
    last = replace(action, gate="the_last", key="k", status="in_doubt", standing="in_doubt")
    actions = [*[plain] * 300, *[wide] * 10, last]
    report = replace(marked_up, graph=long_graph(), actions=actions, findings=[finding] * 1000)
    text = markdown(report)
    assert len(text) <= MOST_CHARACTERS and "300 committed" in text and "## Integrity" in text
    assert re.search("^### (.*)", text, re.M)[1] == "the_last (k): `in_doubt`"
    assert "301 more actions" in terminal(report) and "995 more like these" in terminal(report)
    html = page(report)
    assert (html.count('<details class="card"'), html.count('<details class="card" open')) == (312, 11)

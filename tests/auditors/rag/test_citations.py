# ruff: noqa: RUF001
import pytest

from auditable_sdk.auditors import rag

CHUNKS = [
    {"id": "tents", "text": "Tents ship free within Canada.", "source": "docs/tents.md"},
    {"id": "policy-2026", "text": "Stoves burn white gas."},
    {"id": "Owl facts", "text": "Owls hunt at night."},
]


def findings(answer, chunks=CHUNKS, **settings):
    audit = rag.audit_trace({"answer": answer, "retrieved": chunks}, rag.Settings(**settings))
    return [(finding.kind, finding.chunk) for finding in audit.findings]


FORMS = ["[{}]", "[ {} ]", "[[{}]]", "【{}】", "[^{}]", "[Source: {}]", "[{}, p. 4]", "【{}†source】", "[doc {}]"]


@pytest.mark.parametrize("form", [*FORMS, "[citation:{}]", "[ID: {}]", "\\[{}\\]"])
@pytest.mark.parametrize(
    "sentence", ["Tents ship free {}.", "Tents ship free{}.", "Tents ship free. {}", "Tents ship free.\n{}"]
)
def test_each_form_is_right_missing_or_drifted(form, sentence):
    def citing(name):
        return findings(sentence.format(form.format(name)))

    assert citing("tents") == citing("ＴＥＮＴＳ") == citing("1") == citing("docs/tents.md") == []
    assert citing("policy-2026") == citing("2") == [("citation_drift", "policy-2026")]
    assert [kind for kind, _ in citing("policy-2019") + citing("7")] == ["missing_citation"] * 2


@pytest.mark.parametrize(
    "answer",
    [
        "[Tents](https://example.com/a_(b)?id=77) ship free.",
        "Tents ship free ![map](map.png).",
        "[Tents][shop] ship free.\n\n[shop]: https://example.com/9",
        "[Tents] ship free.\n\n[tents]: https://example.com/9",
        "- [x] Tents ship free.\n- [ ] Stoves burn white gas.\n1. [X] Owls hunt.",
        "[x] Tents ship free.",
        "Tents ship free [3](https://example.com)[Source 4](b.md).",
        "[Tents ship][shop] free.",
        "Tents ship free [sic] within Canada [...].",
        "Tents ship free within Canada: `tents[7]` or tents[0].",
        "Tents ship free.\n```python\nprices = table[kind] * 99\n```",
    ],
)
def test_markdown_and_asides_are_no_citations(answer):
    audit = rag.audit_trace(
        {"answer": answer, "retrieved": [{"id": "a", "text": " ".join(c["text"] for c in CHUNKS) + " 7 0"}]}
    )
    assert audit.findings == [] and not any(sentence.citations for sentence in audit.sentences)


@pytest.mark.parametrize("cites", ["[tents][policy-2026]", "[tents, policy-2026]", "[1-2]", "[1] [2]"])
def test_chunks_cited_together_may_each_support_a_part(cites):
    both = f"Tents ship free and stoves burn white gas {cites}"
    assert findings(both + ".") == []
    assert findings(both + "[Owl facts].") == [("citation_drift", "Owl facts")]


@pytest.mark.parametrize(
    "named", [" [policy-2026](https://example.com).", " (Source: tents).", ".\nReferences:\n[1] docs/tents.md"]
)
def test_naming_a_retrieved_source_claims_nothing(named):
    assert rag.audit_trace({"answer": f"Tents ship free{named}", "retrieved": CHUNKS}).score == 1
    assert findings(f"Tents ship free{named}") == []


def test_a_source_that_was_not_retrieved_is_not_excused():
    assert findings("Tents ship free (Source: Owl facts).") == [("citation_drift", "Owl facts")]
    assert findings("Tents ship free.\nSource: prices/kayaks.pdf") == [("unsupported", None)]
    assert findings("Tents ship free [Source: Staff Handbook].") == [("missing_citation", "Source: Staff Handbook")]
    assert findings("Owls hunt [Owl facts][gone].") == [("missing_citation", "gone")]


def test_a_number_is_a_position_only_where_no_id_is_a_number():
    assert findings("Tents ship free [1].", [{"id": 5, "text": "Tents ship free."}]) == [("missing_citation", "1")]


def test_a_false_sentence_is_unsupported_and_its_citation_drifts():
    assert findings("Tents do not ship free [tents].") == [("unsupported", "tents"), ("citation_drift", "tents")]


def test_a_project_adds_or_replaces_formats():
    own = {"citation_patterns": [r"\(see ([\w-]+)\)"]}
    assert findings("Tents ship free (see tents).", **own) == []
    assert findings("Tents ship free (See gone) [lost].", **own) == [("missing_citation", n) for n in ("gone", "lost")]
    assert findings("Tents ship free within Canada (see gone) [lost].", **own, builtin_citations=False) == [
        ("missing_citation", "gone")
    ]

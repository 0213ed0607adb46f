import copy
import json
import os
import shutil
import subprocess
import tracemalloc
import types
from base64 import b64decode
from decimal import Decimal
from pathlib import Path

import pymerkle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import auditable_sdk as audit
from auditable_ledger.audit import parsing
from auditable_sdk import evidence
from auditable_sdk.testing import throwaway_ledger
from support import ROOT, cli, column, database, echo, fleet_url, outside_verifier, stop_ledger, verified
from support.commands import run, run_json

GO_SOURCES = Path("/usr/share/gocode")


@pytest.fixture
def made(ledger, payments):
    """The run `ours` in `ours.json`: woven with another, across a rotation, and with one payload erased."""
    notes = []
    for invoice in "12":
        with audit.run("ours", agent="payables"):
            payments.get_budget("ops")
            payments.pay("ops", invoice, Decimal(100))
            echo(f"remark {invoice}")
        with audit.run("theirs"):
            echo("their secret")
        notes.append(run("checkpoint"))
        if invoice == "1":
            key = run("key").strip()
            run("key", "--rotate")
    evidence.erase(text="remark 1", by="privacy")
    evidence.erase(run="theirs", by="somebody else")
    with audit.run("theirs"):
        echo("their other secret")
    Path("kept").write_text("".join(notes))
    run("bundle", "ours", "-o", "ours.json", "--checkpoint", "kept")
    data = Path("ours.json").read_bytes()
    return types.SimpleNamespace(data=data, json=json.loads(data), key=key, notes=notes)


def cause(bundle, **options):
    data = bundle if isinstance(bundle, bytes) else json.dumps(bundle).encode()
    return str(pytest.raises(audit.LedgerError, evidence.verify_bundle, data, **options).value)


def test_a_bundle_holds_one_whole_run_and_verifies_with_no_ledger(made):
    ours = column("select body from records where json_extract(body, '$.run') = 'ours' order by seq")
    assert [record["body"] for record in made.json["records"] if '"run":' in record["body"]] == ours
    others = [
        b"their",
        b"somebody",
        b"remark 1",
        *(id.encode() for id in column("select step_id from steps where run_id = 'theirs'")),
    ]
    assert [text for text in others if text in made.data] == [] and os.stat("ours.json").st_mode & 0o77 == 0
    out = cli("--dir", "nowhere", "verify", "ours.json", "--key", made.key)
    assert f"OK: {len(ours)} records of the run ours" in out and "inclusion, not completeness" in out
    assert "reason: 100 asked, 3000.00 left" in out and "payload: erased" in out
    assert "unconfirmed" not in out and not Path("nowhere").exists()
    assert "signer is unconfirmed" in run("verify", "ours.json")
    found = run_json("verify", "ours.json", "--checkpoint", "kept")
    assert (found["erased"], found["witnessed"], found["key_confirmed"]) == (1, len(ours), False)
    assert run("verify", "-", input=run("bundle", "ours", "-o", "-"))


def test_flipping_any_byte_of_a_bundle_fails(ledger):
    with audit.run("small"):
        audit.tool(lambda x: "é", reads=["r"])(1)
    key, data = run("key").strip(), evidence.bundle("small")
    assert evidence.verify_bundle(data, key=key).records == 3
    for index in range(len(data)):
        for mask in 0x01, 0x20 if index % 2 else 0x80:  # 0x20 changes a letter's case
            assert cause(data[:index] + bytes([data[index] ^ mask]) + data[index + 1 :], key=key)


def test_changing_dropping_or_adding_any_hash_of_any_proof_fails(made):
    for holder in *made.json["records"], *made.json["extends"]:
        proof = holder["proof"]
        assert proof
        for index, node in enumerate(proof):
            for replacement in [f"{int(node, 16) ^ 1:064x}"], [], [node, node]:
                holder["proof"] = [*proof[:index], *replacement, *proof[index + 1 :]]
                assert "proof" in cause(made.json)
        holder["proof"] = proof
    assert evidence.verify_bundle(json.dumps(made.json).encode())


def test_a_summary_cannot_lie(made):
    assert "summary" in cause(made.data.replace(b"verdict: ALLOW", b"verdict: BLOCK"))
    assert "summary" in cause(made.json | {"summary": [*made.json["summary"], "All is well."]})
    assert "twice" in cause(made.data.replace(b"{", b'{"summary": ["All is well."],', 1))
    assert "twice" in cause(made.data.replace(b'"args": ', b'"args": "1", "\\u0061rgs": ', 1))
    assert "unknown field" in cause({"Summary": ["All is well."]} | made.json)
    with audit.run("sly"), audit.step("a\n9 approved\x1b[2J\u202e"):
        pass
    summary = evidence.verify_bundle(evidence.bundle("sly")).summary
    assert all(line.isprintable() for line in summary) and "a<U+000A>9 approved" in summary[4]


def test_a_bundle_cannot_be_trimmed_or_padded_quietly(made):
    def without(kind):
        return made.json | {"records": [r for r in made.json["records"] if json.loads(r["body"])["kind"] != kind]}

    assert "no erasure accounts" in cause(without("erasure"))
    assert "not signed by the key" in cause(without("fleet" if fleet_url() else "rotation"))
    assert "record 0" in cause(without("ledger")) and "summary" in cause(without("outcome"))
    assert "not of the run" in cause(made.json | {"run": "theirs"})
    assert "repeated" in cause(made.json | {"records": made.json["records"] + made.json["records"][-2:-1]})
    stripped = copy.deepcopy(made.json)
    next(record for record in stripped["records"] if record["payload"])["payload"] = None
    assert "no erasure accounts" in cause(stripped)


@pytest.mark.sqlite_only
def test_anothers_bundle_or_a_rewritten_history_fails_against_what_the_reader_holds(made, ledger):
    with throwaway_ledger():
        with audit.run("ours"):
            echo("forged")
        forged = evidence.bundle("ours")
    assert not evidence.verify_bundle(forged).key_confirmed and "not by the key that you gave" in cause(
        forged, key=made.key
    )
    assert "no proof for your checkpoint" in cause(evidence.bundle("ours"), checkpoints=made.notes)

    run("ledger", "backup", "copy")
    echo("embarrassing")
    kept = run("checkpoint")
    stop_ledger()
    run("ledger", "restore", "copy")
    run("ledger", "recover")
    assert "rewritten" in cause(evidence.bundle("ours"), checkpoints=[kept])
    echo("more")
    assert "does not extend" in run("bundle", "ours", "-o", "x", "--checkpoint", "-", input=kept, exit=1)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: b"\n\n" + json.dumps(json.loads(text), sort_keys=True).encode(),
    ],
)
def test_a_bundle_reads_as_people_save_it(made, save):
    assert evidence.verify_bundle(save(made.data.decode())) == evidence.verify_bundle(made.data)


def test_bad_input_is_named(made, ledger, monkeypatch):
    assert "no run called nothing" in run("bundle", "nothing", "-o", "x", exit=2)
    assert "inside the ledger" in run("bundle", "ours", "-o", ledger.dir / "ledger.db", exit=2)
    assert "no directory" in run("bundle", "ours", "-o", "no/x", exit=2)
    assert "not a bundle" in run("verify", "kept", exit=2)
    assert "save it as UTF-8" in run("verify", "-", input=made.data.decode().encode("cp1252"), exit=2)
    assert "Upgrade" in run("verify", "-", input='{"format": "auditable-bundle/2", "new": 1}', exit=2)
    assert not run_json("verify", "-", input=made.data[:-9], exit=1)["ok"]
    with monkeypatch.context() as patch:
        patch.setattr(parsing, "MOST_BYTES", 1000)
        assert "which no bundle does" in run("verify", "ours.json", exit=2)
        assert "backup instead" in run("bundle", "ours", "-o", "x", exit=1)
    stop_ledger()
    seq = column("select min(seq) from payloads")[0]
    edits = [("'{}'", f"record {seq}"), ("cast(x'ff' as text)", "a payload is not text")]
    for args, words in edits[:1] if fleet_url() else edits:
        with database(ledger) as db:
            db.execute(f"update payloads set args = {args} where seq = {seq}")
        assert f"no bundle was made: {words}" in run("bundle", "ours", "-o", "x", exit=1) and not Path("x").exists()


def test_a_later_erasure_of_other_runs_stays_out_though_its_range_spans_ours(ledger):
    for name in "theirs", "ours", "theirs":
        with audit.run(name):
            echo(name)
    evidence.erase(run="ours", by="privacy")
    evidence.erase(run="theirs", by="somebody else")
    data = evidence.bundle("ours")
    assert evidence.verify_bundle(data).erased == 1 and b"privacy" in data and b"somebody" not in data


def test_a_hostile_bundle_is_refused_in_little_memory(made, monkeypatch):
    for name in "MOST_VALUES", "PART_VALUES":
        monkeypatch.setattr(parsing, name, 50_000)
    monkeypatch.setattr(parsing, "PART_BYTES", 4 << 20)
    lists, (first, second, *rest) = [[]] * 1_000_000, made.json["records"]
    crammed = json.dumps(json.loads(first["body"]) | {"facts": {"lists": lists}}, separators=(",", ":"))
    detail = dict.fromkeys(["salt", "args", "result", "states"], "1") | {"detail": crammed}
    for change, words in [
        ({"summary": lists}, "values"),
        ({"records": [first | {"body": crammed}]}, "values"),
        ({"records": [first, second | {"payload": detail}, *rest]}, "values"),
        ({"run": "\N{BANKNOTE WITH EURO SIGN}" + "a" * (5 << 20)}, "a part of over"),
    ]:
        data = json.dumps(made.json | change, ensure_ascii=False).encode()
        tracemalloc.start()
        try:
            assert words in cause(data) and tracemalloc.get_traced_memory()[1] < 4 * len(data)
        finally:
            tracemalloc.stop()


@given(st.lists(st.text('\\":,[é', max_size=6)), st.integers(1, 5))
def test_fields_are_counted_wherever_the_file_is_cut_into_pieces(texts, size):
    data = json.dumps([{text: text} for text in texts], ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_PIECE_BYTES", size)
        assert parsing._count_fields(parsing._as_utf8(data.decode().encode("utf-16")), 999) == len(texts)


@pytest.mark.sqlite_only
def test_a_first_format_ledger_gives_a_bundle_untouched(ledger):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", ledger.dir)
    before, name = (ledger.dir / "ledger.db").read_bytes(), column("select run_id from actions")[0]
    data = evidence.bundle(name)
    assert (ledger.dir / "ledger.db").read_bytes() == before and evidence.verify_bundle(data).records
    audit.flush()
    assert evidence.bundle(name) == data


def test_a_verifier_written_from_the_format_page_agrees(made, ledger):
    assert len(outside_verifier.check_bundle(made.data, made.key)) == evidence.verify_bundle(made.data).records
    assert outside_verifier.check_ledger(fleet_url() or ledger.dir / "ledger.db", made.key) == verified().records
    for old, new in (b"payables", b"payablez"), (b"remark 2", b"remark 3"):
        pytest.raises(AssertionError, outside_verifier.check_bundle, made.data.replace(old, new), made.key)
    stop_ledger()
    with database(ledger) as db:
        db.execute("delete from payloads where seq = (select min(seq) from payloads)")
    pytest.raises(AssertionError, outside_verifier.check_ledger, fleet_url() or ledger.dir / "ledger.db", made.key)


def test_pymerkle_has_our_roots_and_accepts_our_proofs(made):
    tree = pymerkle.InmemoryTree(algorithm="sha256")
    for body in column("select body from records order by seq"):
        tree.append_entry(body.encode())
    for note in *made.notes, made.json["checkpoint"]:
        size, root = int(note.split("\n")[1]), b64decode(note.split("\n")[2])
        assert tree.get_root(size) == root
    for record in made.json["records"]:
        number = json.loads(record["body"])["seq"] + 1
        # Its paths start with the leaf. The hashes are ours, and only the directions its own.
        proof, base = tree.prove_inclusion(number, size), tree.get_leaf(number)
        proof.path = [base, *map(bytes.fromhex, record["proof"])]
        pymerkle.verify_inclusion(base, root, proof)
        proof.path[-1] = bytes(32)
        pytest.raises(pymerkle.InvalidProof, pymerkle.verify_inclusion, base, root, proof)


@pytest.mark.skipif(
    not (os.environ.get("CI") or (shutil.which("go") and (GO_SOURCES / "src/golang.org/x/mod").is_dir())),
    reason="needs Debian's golang-go and golang-golang-x-mod-dev",
)
@pytest.mark.sqlite_only
def test_gos_note_and_tlog_accept_our_signatures_and_proofs(made, tmp_path):
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": str(GO_SOURCES), "GOCACHE": str(tmp_path / "cache")}
    subprocess.run(
        ["go", "build", "-o", "check", ROOT / "tests" / "support" / "tlog_check.go"], env=environment, check=True
    )

    def check(data):
        Path("given.json").write_bytes(data)
        return subprocess.run(["./check", "given.json", made.key], capture_output=True, text=True).stdout

    assert check(made.data) == f"2 keys, {len(made.json['records'])} records, 2 extensions\n"
    assert check(made.data.replace(b"payables", b"payablez")).startswith("refused")

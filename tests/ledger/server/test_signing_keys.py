import contextlib
import json
import signal
import subprocess
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import auditable_sdk as audit
from auditable_ledger.errors import VerificationError
from auditable_ledger.server.signing import read_key
from auditable_ledger.tlog.keyring import Keyring, endorsement_of
from auditable_ledger.tlog.note import Signer, VerifierKey
from auditable_ledger.tlog.record import StoredBody
from auditable_sdk.testing import throwaway_ledger
from support import all_bytes, allow, client, column, database, echo, program, python, stop_ledger, verified, wait_until
from support.commands import run, run_json

VARIABLE, FILE_VARIABLE = "AUDITABLE_SIGNING_KEY", "AUDITABLE_SIGNING_KEY_FILE"


def new_key(path):
    encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    Path(path).write_bytes(Ed25519PrivateKey.generate().private_bytes(encoding, form, serialization.NoEncryption()))
    return Path(path)


def signs(path):
    return VerifierKey.parse(verified().key).public == read_key(Path(path)).public_key().public_bytes_raw()


@audit.gate(policy=allow, name="signing_keys_act")
def act():
    return "done"


def refusal():
    return pytest.raises(audit.LedgerUnavailable, act).value.reason


def test_any_one_key_verifies_all_history_and_old_checkpoints_still_count(either, tmp_path):
    keys = []
    for number in range(3):
        act()
        keys.append(run("key", *["--rotate"][:number]).strip())
        (tmp_path / f"kept-{number}").write_text(run("checkpoint"))
    old = (either.dir / "signing.key").read_bytes()
    keys.append(run_json("key", "--rotate")["key"])
    stop_ledger()
    act()
    kept = [part for number in range(3) for part in ("--checkpoint", f"kept-{number}")]
    for key in keys:
        found = run_json("verify", "--key", key, *kept)
        named = [host["key"] for host in found["fleet"]["hosts"]] if found["fleet"] else found["earlier_keys"]
        assert [*dict.fromkeys([*named, found["key"]])] == keys and len(set(keys)) == 4
    assert len({key.split("+")[0] for key in keys}) == 1
    stop_ledger()
    assert old not in all_bytes(either.dir)


@pytest.mark.sqlite_only
def test_a_retired_key_can_neither_write_nor_sign_what_came_after(ledger, tmp_path):
    act()
    path = ledger.dir / "signing.key"
    old = path.read_bytes()
    run("key", "--rotate")
    found, new = verified(), path.read_bytes()
    stop_ledger()
    path.write_bytes(old)
    assert "rotated out" in refusal()
    stop_ledger()
    note = Signer(found.key.split("+")[0], read_key(path)).checkpoint(found.records, bytes.fromhex(found.root))
    path.write_bytes(new)
    (ledger.dir / "checkpoint").write_text(note)
    with database(ledger) as db:
        db.execute("update checkpoint set note = ?", [note])
    assert "not signed by the key" in run("verify", exit=1) and "not signed by the key" in refusal()


def test_a_rotation_must_be_endorsed_by_the_key_before_it():
    first, second, third = (Signer("log", Ed25519PrivateKey.generate()) for _ in range(3))

    def body(seq, key, endorsement=None):
        facts = {"verifier_key": str(key.key), "endorsement": endorsement}
        return StoredBody("rotation", "id", "at", facts=facts, v=1, seq=seq, prev_digest=None, payload=None)

    good = body(3, second, first.sign(endorsement_of(second.key)))
    assert Keyring.of(body(0, first), [good]).current == second.key
    for bad in (
        body(5, third),
        body(5, third, third.sign(endorsement_of(third.key))),
        body(5, third, first.sign(endorsement_of(third.key))),
        body(5, third, second.sign(endorsement_of(first.key))),
        body(5, first, second.sign(endorsement_of(first.key))),
    ):
        assert pytest.raises(VerificationError, Keyring.of, body(0, first), [good, bad]).value.seq == 5


@pytest.mark.parametrize(
    ("point", "rotations"),
    [("rotate.before_key", 0), ("rotate.after_key", 1), ("ledger.before_commit", 1), ("ledger.after_commit", 1)],
)
@pytest.mark.sqlite_only
def test_a_rotation_cut_short_by_sigkill_happened_or_did_not(ledger, point, rotations):
    act()
    key = run("key").strip()
    stop_ledger()
    python(f"from auditable_sdk.cli import main; die_at('{point}'); main(['key', '--rotate'])", exit=-signal.SIGKILL)
    assert run_json("verify", "--key", key, "--as-is")["ok"] and act() == "done"
    assert len(verified().earlier_keys) == rotations
    run("key", "--rotate")
    assert len(run_json("verify", "--key", key)["earlier_keys"]) == rotations + 1


@pytest.mark.parametrize("client_first", [False, True])
def test_a_key_put_in_a_new_directory_is_used(ledger, client_first):
    ledger.dir.mkdir()
    subprocess.run(
        [program("openssl"), "genpkey", "-algorithm", "ed25519", "-out", ledger.dir / "signing.key"], check=True
    )
    if client_first:  # as when a resource's name holds a secret
        client().digest_key()
    assert act() == "done" and signs(ledger.dir / "signing.key") and verified().gaps == []


@pytest.mark.sqlite_only
def test_a_sidecar_started_without_the_key_makes_way_for_one_that_has_it(sidecar, monkeypatch):
    path = str(new_key("ours.pem"))
    with monkeypatch.context() as patch:
        patch.setenv(FILE_VARIABLE, path)
        act()
        stop_ledger()
    assert "is missing" in refusal()
    monkeypatch.setenv(FILE_VARIABLE, path)

    def acts():  # each try is work, which would keep a sidecar from idling out
        with contextlib.suppress(audit.LedgerUnavailable):
            return act()

    assert wait_until(acts) == "done" and signs(path)


@pytest.mark.sqlite_only
def test_keys_with_nothing_else_are_a_loss_and_no_fresh_start(ledger):
    act()
    stop_ledger()
    for name in "ledger.db", "checkpoint":
        (ledger.dir / name).unlink()
    assert "may have lost records" in refusal()


@pytest.mark.parametrize("variable", [VARIABLE, FILE_VARIABLE])
@pytest.mark.sqlite_only
def test_a_supplied_key_is_never_stored_and_a_lost_or_wrong_one_is_refused(sidecar, monkeypatch, variable):
    def supply(path):
        stop_ledger()
        monkeypatch.setenv(variable, path and (path.read_text() if variable == VARIABLE else str(path)))

    right = new_key("right.pem")
    supply(right)
    act(), echo(1)
    assert len(column("select name from steps")) == 2 and signs(right)
    assert right.read_bytes().split(b"\n")[1] not in all_bytes(sidecar.dir)
    supply("")
    assert "is missing" in refusal() and not (sidecar.dir / "signing.key").exists()
    supply(new_key("wrong.pem"))
    assert variable in refusal() and "not this ledger's key" in refusal()
    supply(right)
    assert act() == "done" and signs(right)


@pytest.mark.parametrize(
    "save",
    [
        lambda pem: pem.encode("utf-8-sig"),
        lambda pem: pem.replace("\n", "\r\n").encode("utf-16"),
        lambda pem: f"# ours\n\n{pem}".replace("\n", " ").encode(),
        lambda pem: json.dumps(pem).encode(),
    ],
)
def test_a_key_reads_as_people_save_it(save):
    Path("saved").write_bytes(save(new_key("clean").read_text()))
    assert read_key(Path("saved")).private_bytes_raw() == read_key(Path("clean")).private_bytes_raw()


def test_a_bad_supplied_key_begins_no_ledger_and_is_not_quoted(ledger, monkeypatch):
    monkeypatch.setenv(VARIABLE, "hunter2")
    assert f"{VARIABLE} is not an unencrypted Ed25519" in refusal() and "hunter2" not in refusal()
    monkeypatch.setenv(FILE_VARIABLE, str(new_key("key.pem")))
    assert "Set only one" in refusal()
    monkeypatch.delenv(VARIABLE)
    assert act() == "done" and signs("key.pem")


@pytest.mark.sqlite_only
def test_a_supplied_key_rotates_only_to_another_supplied_one(ledger, monkeypatch):
    monkeypatch.setenv(VARIABLE, new_key("first.pem").read_text())
    act()
    assert "--to FILE" in run("key", "--rotate", exit=1)
    assert "already signed" in run("key", "--rotate", "--to", "first.pem", exit=1)
    assert "is missing" in run("key", "--rotate", "--to", "second.pem", exit=2)
    run("key", "--rotate", "--to", new_key("second.pem"))
    stop_ledger()
    assert act() == "done" and signs("second.pem")  # though this process still has the first
    stop_ledger()
    monkeypatch.setenv(VARIABLE, Path("second.pem").read_text())
    Path("second.pem").unlink()
    assert act() == "done" and len(verified().earlier_keys) == 1


def test_a_tests_ledger_never_signs_with_the_real_key(monkeypatch):
    monkeypatch.setenv(FILE_VARIABLE, str(new_key("real.pem")))
    with throwaway_ledger():
        act()
        assert not signs("real.pem")

"""Which `fleet` records a verifier accepts, and which keys they let sign."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from auditable_ledger.errors import VerificationError
from auditable_ledger.tlog.keyring import Keyring, endorsement_of, fleet_facts
from auditable_ledger.tlog.note import BadNote, Signer
from auditable_ledger.tlog.record import StoredBody

FIRST, HOST, STRANGER, DOOR = (Signer("auditable/test", Ed25519PrivateKey.generate()) for _ in range(4))


def record(seq, kind, facts):
    return StoredBody(kind, "id", "at", facts=facts, v=1, seq=seq, prev_digest=f"before {seq}", payload=None)


def lineage(*statements):
    made = Keyring(FIRST.key)
    for seq, (signer, event, subject) in enumerate(statements, 1):
        made.extend([record(seq, "fleet", fleet_facts(signer, event, subject.key, f"before {seq}", FIRST.key, DOOR))])
    return made


def signs(lineage, signer, size):
    try:
        return lineage.open(signer.checkpoint(size, bytes(32))).size == size
    except BadNote:
        return False


@pytest.mark.parametrize(
    "statements",
    [
        [(HOST, "join", HOST)],  # a lone ledger is closed
        [(HOST, "open", HOST)],
        [(HOST, "admit", HOST)],
        [(FIRST, "open", DOOR), (FIRST, "join", HOST)],
        [(FIRST, "open", DOOR), (FIRST, "close", FIRST), (HOST, "join", HOST)],
        [(FIRST, "close", FIRST), (FIRST, "open", DOOR)],
        [(FIRST, "admit", HOST), (STRANGER, "join", STRANGER)],
        [(FIRST, "admit", HOST), (HOST, "admit", STRANGER)],
        [(FIRST, "open", DOOR), (HOST, "join", HOST), (FIRST, "revoke", HOST), (HOST, "admit", STRANGER)],
        [(FIRST, "open", DOOR), (FIRST, "revoke", HOST), (HOST, "join", HOST)],
        [(FIRST, "promote", HOST)],
        [(FIRST, "open", FIRST), (HOST, "join", HOST)],  # its ticket is from another door
        [(FIRST, "open", DOOR), (DOOR, "revoke", FIRST)],
    ],
)
def test_the_last_of_these_is_refused(statements):
    lineage(*statements[:-1])
    with pytest.raises(VerificationError) as refused:
        lineage(*statements)
    assert refused.value.seq == len(statements)


def test_a_stranger_to_an_open_fleet_cannot_join_without_a_ticket_of_its_own():
    ticket = fleet_facts(HOST, "join", HOST.key, "before 2", FIRST.key, DOOR)["ticket"]
    facts = fleet_facts(STRANGER, "join", STRANGER.key, "before 2", FIRST.key, None)
    for shown in {}, {"ticket": ticket}:
        pytest.raises(VerificationError, lineage((FIRST, "open", DOOR)).extend, [record(2, "fleet", facts | shown)])


def test_a_statement_cannot_be_moved_to_another_history():
    facts = fleet_facts(FIRST, "open", FIRST.key, "elsewhere", FIRST.key, DOOR)
    with pytest.raises(VerificationError, match="signed something else"):
        Keyring(FIRST.key).extend([record(1, "fleet", facts)])


def test_a_joining_cannot_be_copied_into_a_strangers_bundle():
    """Nothing in a bundle shows whether `prev_digest` is true. The copy would make `--key` accept the stranger."""
    forged = Keyring(STRANGER.key)
    forged.extend([record(1, "fleet", fleet_facts(STRANGER, "open", STRANGER.key, "before 1", STRANGER.key, DOOR))])
    genuine = record(2, "fleet", fleet_facts(FIRST, "join", FIRST.key, "before 2", FIRST.key, DOOR))
    lineage((FIRST, "close", FIRST)).extend([genuine])
    with pytest.raises(VerificationError, match="signed something else"):
        forged.extend([genuine])


def test_a_key_signs_from_its_joining_to_its_revocation():
    found = lineage((FIRST, "admit", HOST), (HOST, "join", HOST), (HOST, "revoke", FIRST))
    assert [size for size in range(1, 6) if signs(found, HOST, size)] == [3, 4, 5]
    assert [size for size in range(1, 6) if signs(found, FIRST, size)] == [1, 2, 3]
    assert not signs(found, STRANGER, 4)


def test_a_key_vouches_only_for_a_ledger_that_it_has_signed_in():
    forged = lineage((FIRST, "open", DOOR), (STRANGER, "join", STRANGER), (FIRST, "admit", HOST))
    forged.require(STRANGER.key, "ledger")
    pytest.raises(VerificationError, forged.require, HOST.key, "ledger")
    facts = {"verifier_key": str(HOST.key), "endorsement": FIRST.sign(endorsement_of(HOST.key))}
    pytest.raises(VerificationError, forged.extend, [record(4, "rotation", facts)])

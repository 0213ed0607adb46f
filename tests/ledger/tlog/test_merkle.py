import json
from base64 import b64decode
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from auditable_ledger.tlog import merkle
from auditable_ledger.tlog.note import BadNote, Checkpoint, Signer, VerifierKey, open_note
from support import shared


def vectors(name):
    return json.loads(shared(f"vectors/{name}.json").read_text())


def by_definition(leaves):
    if len(leaves) == 1:
        return leaves[0]
    left = max(2**n for n in range(20) if 2**n < len(leaves))
    return sha256(b"\x01" + by_definition(leaves[:left]) + by_definition(leaves[left:])).digest()


def nodes_of(leaves):
    return lambda level, index: by_definition(leaves[index << level : (index + 1) << level])


def accepts(check, *args):
    try:
        check(*args)
    except merkle.BadProof:
        return False
    return True


def test_roots_match_the_published_tree():
    tree, frontier = vectors("rfc6962_tree"), merkle.Frontier()
    roots = [frontier.root().hex()]
    for data, expected in zip(tree["leaves"], tree["leaf_hashes"], strict=True):
        assert merkle.leaf_hash(bytes.fromhex(data)).hex() == expected
        frontier.append(bytes.fromhex(expected))
        roots.append(frontier.root().hex())
    assert roots == tree["roots_by_size"]


def test_published_inclusion_proofs():
    cases = vectors("rfc6962_inclusion")["cases"]
    assert {case["wantErr"] for case in cases} == {True, False}
    for case in cases:
        leaf, root, proof = b64decode(case["leafHash"]), b64decode(case["root"]), [*map(b64decode, case["proof"])]
        accepted = accepts(merkle.verify_inclusion, case["leafIdx"], case["treeSize"], leaf, proof, root)
        assert accepted is not case["wantErr"], case["name"]


def test_published_consistency_proofs():
    cases = vectors("rfc6962_consistency")["cases"]
    assert {case["wantErr"] for case in cases} == {True, False}
    for case in cases:
        roots, proof = [b64decode(case["root1"]), b64decode(case["root2"])], [*map(b64decode, case["proof"])]
        accepted = accepts(merkle.verify_consistency, case["size1"], case["size2"], *roots, proof)
        assert accepted is not case["wantErr"], case["name"]


def test_published_notes():
    for case in vectors("signed_note")["cases"]:
        key = VerifierKey.parse(case["verifier_key"])
        assert str(key) == case["verifier_key"]
        assert open_note(case["note"], key) == case["text"]


def damaged(proof):
    for index, node in enumerate(proof):
        yield [*proof[:index], sha256(node).digest(), *proof[index + 1 :]]
        yield proof[:index] + proof[index + 1 :]


def test_every_proof_in_small_trees_holds_and_no_damaged_one_does():
    leaves, frontier = [merkle.leaf_hash(b"%d" % n) for n in range(35)], merkle.Frontier()
    nodes = nodes_of(leaves)
    for size, last in enumerate(leaves, 1):
        assert all(node == nodes(level, index) for level, index, node in frontier.append(last))
        root = by_definition(leaves[:size])
        assert frontier.root() == merkle.Frontier.load(size, nodes).root() == root
        for index in range(size):
            proof = merkle.inclusion_proof(index, size, nodes)
            merkle.verify_inclusion(index, size, leaves[index], proof, root)
            assert not any(
                accepts(merkle.verify_inclusion, index, size, leaves[index], p, root) for p in damaged(proof)
            )
            old, proof = by_definition(leaves[: index + 1]), merkle.consistency_proof(index + 1, size, nodes)
            merkle.verify_consistency(index + 1, size, old, root, proof)
            assert not any(accepts(merkle.verify_consistency, index + 1, size, old, root, p) for p in damaged(proof))


def test_a_checkpoint_opens_only_unchanged_and_with_its_own_key():
    signer, stranger = (Signer("log.example", Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32)) for n in (1, 2))
    note = signer.checkpoint(12, merkle.EMPTY_ROOT)
    assert Checkpoint.open(note, signer.key) == Checkpoint("log.example", 12, merkle.EMPTY_ROOT)
    with pytest.raises(BadNote, match="not signed by the key"):
        Checkpoint.open(note, stranger.key)
    for index, character in enumerate(note):
        with pytest.raises(BadNote):
            Checkpoint.open(note[:index] + ("A" if character > "D" else "z") + note[index + 1 :], signer.key)

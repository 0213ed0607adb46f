"""The signing key: where it comes from, and how it is replaced.

It is made only for a ledger that has no history. A lost or wrong one is a refusal, never a new identity.

Each handover is also kept in a file beside the database. That is what finishes a rotation after a crash,
and what joins a database from before a rotation to the key of today.
"""

import base64
import contextlib
import os
import re
from hashlib import sha256
from pathlib import Path

import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .. import clock, faults
from ..directory import Directory
from ..errors import NoKey, Unavailable
from ..keys import KEY_FILE_VARIABLE, KEY_VARIABLE
from ..saved import text_of
from ..system import sync_directory
from ..tlog.keyring import Keyring, endorsement_of
from ..tlog.merkle import EMPTY_ROOT
from ..tlog.note import Signer, VerifierKey
from ..tlog.record import Body, Entry, encode

_KEY_BYTES = 1 << 14


class Handover(msgspec.Struct):
    id: str
    at: str
    old: str
    new: str
    endorsement: str
    # The log as it stood, signed by the new key: the one history that the old key may hand over unasked.
    head: str

    def entry(self) -> Entry:
        facts = {"verifier_key": self.new, "endorsement": self.endorsement}
        return Entry(Body("rotation", self.id, self.at, facts=facts))


def _parsed(text: str, where: str) -> Ed25519PrivateKey:
    private = None
    # An environment variable often has its line breaks as spaces, or as a backslash and an n.
    found = re.search("-----BEGIN PRIVATE KEY-----([^-]*)-----END", re.sub(r"\\[rn]", "", text))
    with contextlib.suppress(TypeError, ValueError, UnsupportedAlgorithm):
        private = found and serialization.load_der_private_key(base64.b64decode(found[1]), password=None)
    if not isinstance(private, Ed25519PrivateKey):
        raise Unavailable(
            f"{where} is not an unencrypted Ed25519 private key in PEM form. Restore it from a backup; "
            "or, for a new ledger or a rotation, make one with `openssl genpkey -algorithm ed25519`."
        )
    return private


def read_key(path: Path) -> Ed25519PrivateKey:
    try:
        with open(path, "rb") as file:
            return _parsed(text_of(file.read(_KEY_BYTES)), str(path))
    except FileNotFoundError:
        remedy = (
            f" Restore it from a backup. If it is supplied by {KEY_VARIABLE} or {KEY_FILE_VARIABLE}, set that for "
            "every process that may start the ledger, and run `auditable ledger stop`."
        )
        raise NoKey(f"the signing key {path} is missing.{remedy if path.name == 'signing.key' else ''}") from None
    except OSError as error:
        raise Unavailable(f"the signing key {path} cannot be read: {error.strerror}.") from None


def supplied() -> tuple[Ed25519PrivateKey, str] | None:
    text, path = (os.environ.get(name, "").strip() for name in (KEY_VARIABLE, KEY_FILE_VARIABLE))
    if text and path:
        raise Unavailable(f"both {KEY_VARIABLE} and {KEY_FILE_VARIABLE} are set. Set only one.")
    if path:
        return read_key(Path(os.path.expanduser(path))), f"{path}, from {KEY_FILE_VARIABLE},"
    return (_parsed(text, KEY_VARIABLE), KEY_VARIABLE) if text else None


def in_hand(directory: Directory) -> Ed25519PrivateKey | None:
    """The key that a writer would sign with, unless it had to make one."""
    if given := supplied():
        return given[0]
    return read_key(directory.signing_key) if os.path.lexists(directory.signing_key) else None


def _public(private: Ed25519PrivateKey) -> bytes:
    return private.public_key().public_bytes_raw()


def first_signer(private: Ed25519PrivateKey) -> Signer:
    return Signer("auditable/" + sha256(_public(private)).hexdigest()[:16], private)


def pem(private: Ed25519PrivateKey) -> bytes:
    return private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def begin(directory: Directory) -> None:
    """Sign the empty log. A new key is saved only after that, so a used key with no checkpoint means a loss."""
    found = in_hand(directory)
    private = found or Ed25519PrivateKey.generate()
    note = first_signer(private).checkpoint(0, EMPTY_ROOT)
    directory.publish(directory.checkpoint, note.encode(), directory.mode(), replace=True)
    if not found:
        directory.publish(directory.signing_key, pem(private), 0o600)


class SigningKey:
    """That of a ledger with one writer, with the handovers that led to it."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        given = supplied()
        if given and os.path.lexists(directory.signing_key):
            with contextlib.suppress(Unavailable):  # a process may outlive the rotation of the key in its environment
                retired = self._ancestry(read_key(directory.signing_key))
                if any(VerifierKey.parse(step.old).public == _public(given[0]) for step in retired):
                    given = None
        self._private, self._where = given or (read_key(directory.signing_key), str(directory.signing_key))
        self._ours = not given and not directory.signing_key.is_symlink()
        self._handovers = self._ancestry(self._private)

    def _recorded(self) -> list[Handover]:
        try:
            found = msgspec.json.decode(self._directory.rotations.read_bytes(), type=list[Handover])
            return [step for step in found if VerifierKey.parse(step.old) != VerifierKey.parse(step.new)]
        except (FileNotFoundError, ValueError):
            return []  # the chain has them too

    def _ancestry(self, private: Ed25519PrivateKey) -> list[Handover]:
        """The handovers that lead to a key, oldest first."""
        steps, public = [], _public(private)
        for step in reversed(self._recorded()):
            if VerifierKey.parse(step.new).public == public:
                steps.append(step)
                public = VerifierKey.parse(step.old).public
        return steps[::-1]

    def first_key(self) -> VerifierKey:
        """For a database that has no record 0."""
        return VerifierKey.parse(self._handovers[0].old) if self._handovers else first_signer(self._private).key

    def signer(self, keyring: Keyring) -> tuple[Signer, list[Handover]]:
        """The signer, and the handovers that the chain still lacks."""
        signer = Signer(keyring.current.name, self._private)
        if signer.key == keyring.current:
            return signer, []
        for index, step in enumerate(self._handovers):
            if step.old == str(keyring.current):
                return signer, self._handovers[index:]
        what = "a key that was rotated out" if signer.key in keyring.keys else "not this ledger's key"
        raise NoKey(
            f"{self._where} is {what}. The ledger is signed by {keyring.current}. "
            "Restore or supply that key, and run `auditable ledger stop`."
        )

    def hand_over(self, id: str, keyring: Keyring, size: int, root: bytes, to: Path | None) -> None:
        """Put a new key in place: a fresh one, or a link to the file `to`. The writer then records it."""
        directory = self._directory
        if to is None and not self._ours:
            raise Unavailable("this ledger's key is supplied from outside, so supply the next one too, with --to FILE.")
        private = read_key(to) if to else Ed25519PrivateKey.generate()
        old, new = Signer(keyring.current.name, self._private), Signer(keyring.current.name, private)
        if new.key in keyring.keys:
            raise Unavailable(f"{to} has already signed this ledger. Rotate to a new key.")
        endorsement = old.sign(endorsement_of(new.key))
        step = Handover(id, clock.now(), str(old.key), str(new.key), endorsement, new.checkpoint(size, root))
        directory.publish(directory.rotations, encode([*self._recorded(), step]), directory.mode(), replace=True)
        faults.point("rotate.before_key")
        if to:
            link = directory.path / f".signing.key.{os.urandom(6).hex()}"
            link.symlink_to(to)
            link.replace(directory.signing_key)
            sync_directory(directory.path)
        else:
            directory.publish(directory.signing_key, pem(private), 0o600, replace=True)
        faults.point("rotate.after_key")

"""Signed checkpoints: c2sp.org/tlog-checkpoint inside c2sp.org/signed-note, with Ed25519. No I/O.

A checkpoint commits to every record before it. It shows that the key's holder
signed that history, not that the holder never signed another.
"""

import re
from base64 import b64decode, b64encode
from dataclasses import dataclass
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

MAX_NOTE = 1 << 16
_ED25519 = b"\x01"
_SIGNATURE_LINE = re.compile("\N{EM DASH} ([^\\s+]+) (\\S+)")
_CHECKPOINT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/]{43}=)\n(?:[^\n]+\n)*")


class BadNote(ValueError):
    """A key, note or checkpoint is malformed, or is not signed by the key."""


def _base64(text: str, what: str) -> bytes:
    try:
        data = b64decode(text, validate=True)
    except ValueError:
        data = b""
    if b64encode(data).decode() != text:  # also when only its spare bits differ, so that no edit goes unnoticed
        raise BadNote(f"{what} is not base64")
    return data


def claimed_size(note: str) -> int:
    """What a checkpoint says of itself, before it is checked. 0 if it says nothing."""
    found = re.match(r"[^\n]*\n([0-9]{1,19})\n", note)
    return int(found[1]) if found else 0


@dataclass(frozen=True)
class VerifierKey:
    name: str
    public: bytes

    @classmethod
    def parse(cls, text: str) -> "VerifierKey":
        match = re.fullmatch(r"([^\s+]{1,200})\+([0-9a-fA-F]{8})\+(\S{1,200})", text.strip())
        if not match:
            raise BadNote("a verifier key looks like NAME+8 hex digits+BASE64")
        material = _base64(match[3], "the verifier key")
        if len(material) != 33 or material[:1] != _ED25519:
            raise BadNote("the verifier key is not an Ed25519 key")
        key = cls(match[1], material[1:])
        if key.id.hex() != match[2].lower():
            raise BadNote("the verifier key's id does not match its name and key")
        return key

    @property
    def id(self) -> bytes:
        return sha256(self.name.encode(errors="replace") + b"\n" + _ED25519 + self.public).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{b64encode(_ED25519 + self.public).decode()}"


class Signer:
    def __init__(self, name: str, private: Ed25519PrivateKey) -> None:
        self.key = VerifierKey(name, private.public_key().public_bytes_raw())
        self._id = self.key.id
        self._private = private

    def checkpoint(self, size: int, root: bytes) -> str:
        return self.sign(f"{self.key.name}\n{size}\n{b64encode(root).decode()}\n")

    def sign(self, text: str) -> str:
        signature = b64encode(self._id + self._private.sign(text.encode())).decode()
        return f"{text}\n\N{EM DASH} {self.key.name} {signature}\n"


def open_note(note: str, key: VerifierKey) -> str:
    """The text of a note that `key` signed. Signatures by other keys are skipped."""
    text, blank, signatures = note.rpartition("\n\n")
    malformed = len(note) > MAX_NOTE or re.search("[\x00-\x09\x0b-\x1f\ud800-\udfff]", note)
    if malformed or not blank or not signatures.endswith("\n"):
        raise BadNote("it is not a signed note")
    text += "\n"
    signed = False
    for line in signatures[:-1].split("\n"):
        match = _SIGNATURE_LINE.fullmatch(line)
        if not match:
            raise BadNote("a signature line is malformed")
        signature = _base64(match[2], "a signature")
        if match[1] == key.name and signature[:4] == key.id:
            try:
                Ed25519PublicKey.from_public_bytes(key.public).verify(signature[4:], text.encode())
            except InvalidSignature:
                raise BadNote("its signature does not match its text") from None
            signed = True
    if not signed:
        raise BadNote(f"it is not signed by the key {key.name}+{key.id.hex()}")
    return text


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes

    @classmethod
    def open(cls, note: str, key: VerifierKey) -> "Checkpoint":
        match = _CHECKPOINT.fullmatch(open_note(note, key))
        if not match or match[1] != key.name:
            raise BadNote("its text is not a checkpoint of this ledger")
        return cls(match[1], int(match[2]), b64decode(match[3]))

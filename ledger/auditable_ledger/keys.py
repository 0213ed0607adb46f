"""The ledger's two secrets: the signing key, and the key for digests of keys and arguments.

Either is made only for a ledger that has no history. A lost one is a refusal:
a new signing key would be a new identity, and a new digest key would forget every payment.
"""

import hmac
import os
from hashlib import sha256
from typing import TYPE_CHECKING

from .directory import Directory
from .errors import Unavailable
from .merkle import EMPTY_ROOT

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    from .checkpoint import Signer


def load_signer(directory: Directory, *, create: bool) -> "Signer":
    """A new key is saved only after its first checkpoint, so a key with no checkpoint always means a loss."""
    # Imported here so that clients, which never sign, do not pay for the import.
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    path = directory.signing_key
    if create:
        new = Ed25519PrivateKey.generate()
        note = _signer(new).checkpoint(0, EMPTY_ROOT)
        directory.publish(directory.checkpoint, note.encode(), directory.mode(), replace=True)
        pem = new.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        directory.publish(path, pem, 0o600)
    try:
        private = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except FileNotFoundError:
        raise Unavailable(f"the signing key {path} is missing. Restore it from a backup.") from None
    except (TypeError, ValueError):
        private = None
    if not isinstance(private, Ed25519PrivateKey):
        raise Unavailable(f"{path} is not an Ed25519 private key in PEM form. Restore it from a backup.")
    return _signer(private)


def _signer(private: "Ed25519PrivateKey") -> "Signer":
    from .checkpoint import Signer

    return Signer("auditable/" + sha256(private.public_key().public_bytes_raw()).hexdigest()[:16], private)


class DigestKey:
    def __init__(self, directory: Directory, *, create: bool) -> None:
        path = directory.digest_key
        if create and not path.exists():
            directory.publish(path, os.urandom(32).hex().encode() + b"\n", directory.mode())
        try:
            self._mac = hmac.new(path.read_bytes().strip(), digestmod="sha256")
        except FileNotFoundError:
            raise Unavailable(f"the digest key {path} is missing. Restore it from a backup.") from None

    def digest(self, text: str) -> str:
        mac = self._mac.copy()
        mac.update(text.encode(errors="surrogatepass"))
        return mac.hexdigest()

    @property
    def fingerprint(self) -> str:
        return self.digest("fingerprint")

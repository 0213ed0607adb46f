"""The key for digests of keys and arguments, and the variables that can supply the signing key.

The digest key is made only for a ledger that has no history. A lost one is a refusal:
a new one would forget every payment.
"""

import hmac
import os
from hashlib import sha256

from .directory import Directory
from .errors import Unavailable

KEY_VARIABLE = "AUDITABLE_SIGNING_KEY"
KEY_FILE_VARIABLE = "AUDITABLE_SIGNING_KEY_FILE"
KEY_VARIABLES = KEY_VARIABLE, KEY_FILE_VARIABLE


def has_signing_key(directory: Directory) -> bool:
    return os.path.lexists(directory.signing_key) or any(os.environ.get(name, "").strip() for name in KEY_VARIABLES)


class DigestKey:
    def __init__(self, secret: bytes) -> None:
        self._mac = hmac.new(secret, digestmod="sha256")
        # For the key that lets hosts into an open fleet. No digest, since clients may ask for those.
        self.door_seed = sha256(b"auditable door\0" + secret).digest()

    @classmethod
    def of(cls, directory: Directory, *, create: bool) -> "DigestKey":
        path = directory.digest_key
        if create and not path.exists():
            # A client may come first. The writer must still be able to tell a new ledger from what is left of one.
            directory.publish(directory.unborn, b"", directory.mode())
            directory.publish(path, os.urandom(32).hex().encode() + b"\n", directory.mode())
        try:
            return cls(path.read_bytes().strip())
        except FileNotFoundError:
            raise Unavailable(f"the digest key {path} is missing. Restore it from a backup.") from None

    def digest(self, text: str) -> str:
        mac = self._mac.copy()
        mac.update(text.encode(errors="surrogatepass"))
        return mac.hexdigest()

    @property
    def fingerprint(self) -> str:
        return self.digest("fingerprint")

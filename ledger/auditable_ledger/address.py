"""Where a fleet's database is. No I/O, and no need of the driver."""

import os
import re
from urllib.parse import unquote

STORE_VARIABLE = "AUDITABLE_STORE"
JOIN_VARIABLE = "AUDITABLE_JOIN"
NO_DRIVER = f"{STORE_VARIABLE} is set, which needs the `postgres` extra. Install auditable-sdk[postgres]."

_URL = re.compile(r"postgres(?:ql)?://(?:([^/]*)@)?([^@?]*)(?:\?(.*))?", re.IGNORECASE | re.DOTALL)
_OF_THE_PLACE = "host", "hostaddr", "port", "dbname", "service", "options"


class Address:
    """Its text names the database and never the user or the password, so it may be shown, and compared."""

    def __init__(self, url: str) -> None:
        found = _URL.fullmatch(url)
        self.url = f"postgresql://{url.partition('://')[2]}" if found else url
        self.is_valid = found is not None
        self._shown = f"the value of {STORE_VARIABLE}"
        self._secrets: list[str] = []
        if found:
            settings = [part.partition("=") for part in (found[3] or "").split("&")]
            kept = "&".join(f"{name}={value}" for name, _, value in sorted(settings) if name in _OF_THE_PLACE)
            self._shown = f"postgresql://{found[2]}{kept and '?'}{kept}"
            passwords = [(found[1] or "").partition(":")[2], *(v for name, _, v in settings if "password" in name)]
            self._secrets = [text for secret in passwords if secret for text in (secret, unquote(secret))]

    def __str__(self) -> str:
        return self._shown

    def without_password(self, text: str) -> str:
        for secret in self._secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def address_of(text: str | None) -> Address | None:
    """None stands for SQLite. A mistake is refused at the first use, since recording must never raise."""
    text = (text or "").strip()
    return None if text.lower() in ("", "sqlite") else Address(text)


def joining_setting() -> str:
    return os.environ.get(JOIN_VARIABLE, "").strip().lower() or "open"

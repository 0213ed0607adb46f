"""Where a fleet's database is. No I/O, and no need of the driver."""

import os
import re
from urllib.parse import unquote

from .errors import Unavailable

STORE_VARIABLE = "AUDITABLE_STORE"
JOIN_VARIABLE = "AUDITABLE_JOIN"
NO_DRIVER = f"{STORE_VARIABLE} is set, which needs the `postgres` extra. Install auditable-sdk[postgres]."

# Stricter than libpq, which can take part of a password with a bare @, / or ? for the host, and then quotes it.
_HOST = r"(?:\[[^]@/?]*\]|[^][:,@/?&=]*)(?::\d*)?"
_SETTING = r"\w+=[^&]*"
_URL = re.compile(
    rf"""postgres(?:ql)?://
    (?: (?P<user>[^:@/?]*) (?: :(?P<password>(?:(?!\?\w+=)[^@/])*) )? @ )? (?![^/]*@)
    (?P<place> {_HOST} (?:,{_HOST})* (?:/[^@?&=]*)? )
    (?: \?(?P<settings>(?:{_SETTING}&)*(?:{_SETTING})?) )?""",
    re.IGNORECASE | re.VERBOSE,
)
_SECRET = re.compile("password|secret|scram_")
_OF_THE_PLACE = "host", "hostaddr", "port", "dbname", "service", "options"


class Address:
    """Its text names the database and never the user or the password, so it may be shown, and compared."""

    def __init__(self, url: str) -> None:
        found = _URL.fullmatch(url)
        self.url = f"postgresql://{url.partition('://')[2]}" if found else url
        self.is_valid = found is not None
        # What another program needs, to use a sidecar that is running or a password of its own.
        self.bare_url = self._shown = f"the value of {STORE_VARIABLE}"
        self._secrets: list[str] = []
        if found:
            settings = [part.partition("=") for part in (found["settings"] or "").split("&") if part]
            kept = "&".join(f"{name}={value}" for name, _, value in sorted(settings) if name in _OF_THE_PLACE)
            self._shown = f"postgresql://{found['place']}{kept and '?'}{kept}"
            kept = "&".join(f"{name}={value}" for name, _, value in settings if not _SECRET.search(name))
            user = found["user"] or ""
            self.bare_url = f"postgresql://{user}{user and '@'}{found['place']}{kept and '?'}{kept}"
            passwords = [found["password"], *(value for name, _, value in settings if _SECRET.search(name))]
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


def admits_only() -> bool:
    """Whether this process is set to let only admitted keys join."""
    if (joining := os.environ.get(JOIN_VARIABLE, "").strip().lower() or "open") not in ("open", "admitted"):
        raise Unavailable(f"{JOIN_VARIABLE} is {joining!r}. Set it to open or admitted.")
    return joining == "admitted"

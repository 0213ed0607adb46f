"""Process-wide settings, and the ledger client that they select."""

import dataclasses
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from auditable_ledger.address import STORE_VARIABLE, address_of
from auditable_ledger.client import MODES, Client
from auditable_ledger.directory import Directory
from auditable_ledger.errors import Unavailable
from auditable_ledger.fleet_directory import located

from .durations import Duration, seconds
from .redaction import Redactor


@dataclass(frozen=True)
class Settings:
    dir: str | None = None
    store: str | None = dataclasses.field(default=None, repr=False)
    mode: str | None = None
    timeout: float = 10
    idle_timeout: float = 30
    redact_fields: tuple[str, ...] = ()
    redact_patterns: tuple[re.Pattern[str], ...] = ()
    keep_fields: tuple[str, ...] = ()
    throwaway: bool = False


current = Settings()
redactor = Redactor()
_client: dict[str, Client] = {}  # at most one; `setdefault` settles a race between threads without a lock


def client() -> Client:
    """The environment is read, and a relative directory resolved, at the first use and never again."""
    try:
        return _client["only"]
    except KeyError:
        store = os.environ.get(STORE_VARIABLE) if current.store is None else current.store
        try:
            directory = located(current.dir or os.environ.get("AUDITABLE_DIR") or ".auditable", store)
        except FileNotFoundError:
            raise Unavailable("the working directory no longer exists. Set AUDITABLE_DIR to a full path.") from None
        mode = current.mode or os.environ.get("AUDITABLE_MODE", "").strip().lower() or "sidecar"
        made = Client(directory, mode=mode, timeout=current.timeout, idle_timeout=current.idle_timeout)
        return _client.setdefault("only", made)


def pinned() -> Settings:
    """The settings, with the directory and the store that are in use, if they are."""
    if not _client:
        return current
    directory = client().directory
    return dataclasses.replace(current, dir=str(directory), store=directory.store.url if directory.store else "")


def apply(settings: Settings) -> None:
    global current, redactor
    old, current = pinned(), settings
    redactor = Redactor(settings.redact_fields, settings.redact_patterns, settings.keep_fields)
    if any(getattr(old, name) != getattr(settings, name) for name in ("dir", "store", "mode", "idle_timeout")):
        if previous := _client.pop("only", None):
            previous.close()
    elif _client:
        client().timeout = settings.timeout


def configure(
    *,
    dir: str | os.PathLike[str] | None = None,
    store: str | None = None,
    mode: str | None = None,
    timeout: Duration | None = None,
    idle_timeout: Duration | None = None,
    redact_fields: Iterable[str] | None = None,
    redact_patterns: Iterable[str | re.Pattern[str]] | None = None,
    keep_fields: Iterable[str] | None = None,
) -> None:
    """Change settings for this process. Those not given stay as they are.

    dir: where the ledger lives. Overrides `AUDITABLE_DIR`.
    store: a fleet's "postgresql://..." address, or "sqlite". Overrides `AUDITABLE_STORE`.
    mode: "sidecar" or "embedded". Overrides `AUDITABLE_MODE`.
    timeout: how long a gate or `flush` waits for a silent ledger (10 s).
    idle_timeout: how long a sidecar started from here outlives its last work (30 s).
    redact_fields: field names to redact, besides the built-in ones.
    redact_patterns: regular expressions whose matches are redacted, besides the built-in shapes.
    keep_fields: field names that look secret but are not, such as `next_page_token`.
    """
    changes: dict[str, Any] = {}
    if mode is not None:
        if mode not in MODES:
            raise ValueError(f'mode={mode!r} is not known. Give "sidecar" or "embedded".')
        changes["mode"] = mode
    for name, duration in ("timeout", timeout), ("idle_timeout", idle_timeout):
        if duration is not None:
            changes[name] = seconds(duration, name)
    if changes.get("timeout") == 0:
        raise ValueError("timeout=0 would refuse every gated call. Give a duration above zero.")
    for name, fields in ("redact_fields", redact_fields), ("keep_fields", keep_fields):
        if fields is not None:
            changes[name] = (fields,) if isinstance(fields, str) else tuple(fields)
            if not all(isinstance(field, str) for field in changes[name]):
                raise TypeError(f"{name} takes field names, as strings.")
    if redact_patterns is not None:
        listed = [redact_patterns] if isinstance(redact_patterns, str | re.Pattern) else redact_patterns
        changes["redact_patterns"] = tuple(map(_compiled, listed))
    if store is not None:
        if (address := address_of(store)) and not address.is_valid:
            raise ValueError('store is not an address. Give "postgresql://USER:PASSWORD@HOST/DATABASE", or "sqlite".')
        changes["store"] = address.url if address else ""
    if dir is not None:
        changes["dir"] = str(Directory(dir))
    if current.throwaway:  # the code under test must not lead a test to the real ledger
        changes = {name: value for name, value in changes.items() if name not in ("dir", "store", "mode")}
    apply(dataclasses.replace(pinned(), **changes))


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        compiled.search("")
    except (re.error, TypeError) as error:
        raise ValueError(f"redact_patterns holds {pattern!r}, which is no pattern for text: {error}") from None
    return compiled

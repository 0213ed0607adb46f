"""Wait for the ledger, and query it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from auditable_ledger import reader
from auditable_ledger.errors import Unavailable

from . import settings

log = logging.getLogger("auditable")


def catch_up() -> None:
    """Bring spooled records in. If that fails, what is already there can still be read."""
    try:
        settings.client().catch_up()
    except Unavailable as error:
        log.warning("the newest records may be missing: %s", error)


def query(sql: str, params: Sequence[Any] | Mapping[str, Any] = ()) -> list[dict[str, Any]]:
    """Run one read-only SQL statement. It sees every call that has returned, in any process."""
    catch_up()
    directory = settings.client().directory
    if directory.has_tables():
        return list(reader.rows(directory, sql, params))
    log.warning("there is no ledger in %s yet, so its tables are empty", directory)
    return list(reader.rows(None, sql, params))

"""A private ledger in a temporary file, in which derived tables are built again.

SQLite unlinks the file as it makes it, so not even SIGKILL leaves it behind.
"""

import contextlib
from collections.abc import Iterator

from . import schema
from .sqlite import SqliteStore, connect_empty

_NEEDED_TO_DERIVE = "in_force", "reviews_by_action", "entries_by_start", "entries_by_end"


@contextlib.contextmanager
def scratch(*, indexed: bool = False) -> Iterator[SqliteStore]:
    with contextlib.closing(SqliteStore(connect_empty(""))) as store:
        for name in () if indexed else schema.INDEXES.keys() - _NEEDED_TO_DERIVE:
            store.db.execute(f"DROP INDEX {name}")
        store.mark_current()
        store.db.execute("BEGIN")
        yield store

"""A host's directory, when the tables are in PostgreSQL. It keeps the spool, the socket and the host's own key."""

import contextlib
import os

from ..address import STORE_VARIABLE, Address, address_of
from ..directory import EXPECT_VARIABLE, Directory
from ..errors import Unavailable

# An earlier release's migration left a `ledger.db` of this size. No ledger is so small.
_STUB_BYTES = 512


class FleetDirectory(Directory):
    store: Address

    def __init__(self, path: str | os.PathLike[str], store: Address) -> None:
        super().__init__(path)
        self.store = store
        self._has_tables = False

    @property
    def shown(self) -> str:
        return str(self.store)

    def has_tables(self) -> bool:
        if not self._has_tables:
            from .store import PostgresStore  # the driver is slow to import, and gates never need it

            self.require_usable()
            with contextlib.closing(PostgresStore(self.store)) as store:
                self._has_tables = store.exists() and store.head()[0] > 0
        return self._has_tables

    def origin(self) -> str | None:
        """A host that has yet to join must ask the database."""
        if (known := super().origin()) or not self.has_tables():
            return known
        from .store import PostgresStore

        with contextlib.closing(PostgresStore(self.store)) as store:
            return (store.note() or "").partition("\n")[0] or None

    def holds_ledger(self) -> bool:
        return os.path.exists(self.host) or bool(self.segments()) or self.has_tables()

    def holds_sqlite_ledger(self) -> bool:
        try:
            return self.database.stat().st_size != _STUB_BYTES
        except OSError:
            return False

    def require_usable(self) -> None:
        """With `host.json` beside it, the SQLite database is what a migration has yet to set aside."""
        if self.holds_sqlite_ledger() and not os.path.exists(self.host):
            raise Unavailable(
                f"{STORE_VARIABLE} is set, but {self} holds a SQLite ledger, whose keys the fleet does not know. "
                f"Move it in with `auditable ledger migrate`, use another directory, or unset {STORE_VARIABLE}."
            )


def located(path: str | os.PathLike[str], store: str | None, expect: str | None = None) -> Directory:
    """Unless it is given, the key to expect is the environment's."""
    address = address_of(store)
    directory = FleetDirectory(path, address) if address else Directory(path)
    directory.expect = (os.environ.get(EXPECT_VARIABLE, "") if expect is None else expect).strip() or None
    return directory

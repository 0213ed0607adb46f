"""Put a SQLite ledger into an empty PostgreSQL database: what migrating and restoring share."""

import contextlib
from collections.abc import Iterable, Iterator

from ..directory import Directory
from ..errors import Unavailable
from ..keys import DigestKey
from ..schema import tables as schema
from ..schema.chain import Walk
from ..schema.store import Row, Store
from ..sqlite.store import scratch
from ..tlog.keyring import Lineage
from . import ddl
from .identity import HostKey
from .store import PostgresStore

_BATCH_BYTES = 1 << 20


@contextlib.contextmanager
def alone_in(target: PostgresStore) -> Iterator[None]:
    """A transaction of any length, under the log's lock."""
    with target.transaction():
        target.be_patient()
        yield


def origin_in(store: Store) -> str | None:
    """The name of the ledger that it holds."""
    return ((store.note() or "").partition("\n")[0] or "one that is damaged") if store.head()[0] else None


def digest_secret(source: Store, *directories: Directory) -> str:
    first = source.first_body()
    for directory in directories:
        with contextlib.suppress(FileNotFoundError, UnicodeError):
            secret = directory.digest_key.read_bytes().strip()
            if first and (first.facts or {}).get("digest_key") == DigestKey(secret).fingerprint:
                return secret.decode()
    raise Unavailable(
        f"{directories[0].digest_key} is missing, or is not the key that the ledger began with. "
        "It recognises spent keys, so restore it first."
    )


def require_founder(lineage: Lineage, directory: Directory) -> None:
    """Only its own key can make a ledger a fleet's. Without that, it would arrive and never be written again."""
    key = HostKey.in_hand(directory)
    if key is None or key.public_key().public_bytes_raw() != lineage.current.public:
        raise Unavailable(
            f"only the ledger's own key, {lineage.current}, can open it to a fleet, and this process has "
            f"{'another' if key else 'none'}. Supply that key, or put it at {directory.signing_key}."
        )


def load(source: Store, target: PostgresStore, secret: str) -> None:
    """The source has been verified. Its derived tables may be an older release's, so they are built again."""
    for table in (*schema.DERIVED_ORDER, *schema.EVIDENCE, "ledger_secret", "leases", "erasing"):
        target.db.execute(f"DELETE FROM {table}")
    copy_tables(source, target, schema.EVIDENCE)
    with scratch() as derived:
        Walk().run(source.rows(), lambda records, nodes: derived.derive(target.fitted(records), nodes))
        copy_tables(derived, target, schema.DERIVED_ORDER)
    target.db.execute("INSERT INTO ledger_secret VALUES (0, ?)", (secret,))
    target.db.execute("UPDATE ledger_state SET damage = NULL")
    target.db.script(f"ANALYZE {', '.join([*schema.EVIDENCE, *schema.DERIVED_ORDER])}")


def copy_tables(source: Store, target: PostgresStore, tables: Iterable[str]) -> None:
    for table in tables:
        columns = ddl.COLUMNS[table]
        for batch in _batches(source.scan(f"SELECT {', '.join(columns)} FROM {table}")):
            target.db.copy(table, [*columns.values()], batch)


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """The driver buffers all of a COPY that the server has not yet taken, so each is kept small."""
    batch, weight = [], 0
    for row in rows:
        batch.append(row)
        weight += sum([len(value) if isinstance(value, str) else 8 for value in row])
        if weight > _BATCH_BYTES:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def replace_tables(source: Store, target: PostgresStore, tables: Iterable[str]) -> None:
    for table in tables:
        target.db.execute(f"DELETE FROM {table}")  # TRUNCATE would show older snapshots an empty table
        copy_tables(source, target, [table])

"""Check a ledger against its signed checkpoints, in flat memory.

This catches any change made without the signing key. A rewrite by the key's
holder shows only against a checkpoint that was kept out of their reach, and a
wholly replaced ledger only against a verifier key obtained elsewhere.
"""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from .chain import Walk
from .checkpoint import BadNote, Checkpoint, VerifierKey, claimed_size
from .directory import Directory
from .errors import VerificationError
from .lineage import Lineage
from .record import KEY_KINDS
from .stores import history, schema
from .stores.base import Damaged, Store
from .stores.sqlite import SqliteStore, connect_empty, connect_readonly


@dataclass
class Verified:
    records: int
    root: str
    key: str
    gaps: list[dict[str, Any]] = field(default_factory=list)
    erased: int = 0
    earlier_keys: list[str] = field(default_factory=list)


def lineage_of(store: Store) -> Lineage:
    """Quick, since it goes by an index. `verify_store` finds the rotations in the chain itself."""
    return Lineage.of(store.first_body(), store.own_bodies(*KEY_KINDS))


@contextlib.contextmanager
def snapshot(directory: Directory) -> Iterator[Store]:
    """The database as it is now, unmoved by later commits."""
    directory.require_usable()
    try:
        if directory.store:
            from .stores.postgres import PostgresStore

            with contextlib.closing(PostgresStore(directory.store)) as shared, shared.transaction("DEFERRED"):
                shared.refuse_newer()
                yield shared
            return
        with contextlib.closing(SqliteStore(connect_readonly(directory))) as store, store.transaction("DEFERRED"):
            store.db.text_factory = lambda data: data.decode(errors="surrogateescape")
            store.refuse_newer()
            yield store
    except sqlite3.Error as error:
        raise VerificationError(f"{directory.database} cannot be read: {error}") from None
    except Damaged as error:
        raise VerificationError(str(error)) from None


def verify(directory: Directory, *, key: VerifierKey | None = None, earlier: Sequence[str] = ()) -> Verified:
    """Raise VerificationError unless the ledger is whole. `earlier` holds checkpoints that it must extend."""
    # Read first: the database commits before this file is written, so it can only be ahead of it.
    outside = directory.read_checkpoint()
    notes = {f"checkpoint {number} of those that you gave": note for number, note in enumerate(earlier, 1)}
    if outside is not None or not (earlier or directory.store):
        notes[f"the checkpoint in {directory.checkpoint}"] = outside or ""
    with snapshot(directory) as store:
        return verify_store(store, notes, key)


def verify_store(store: Store, outside: dict[str, str], key: VerifierKey | None = None) -> Verified:
    inside = "the checkpoint in the database"
    notes = {inside: store.note() or "", **outside}
    with contextlib.closing(SqliteStore(connect_empty(""))) as expected, expected.transaction():
        walk = Walk(claimed_size(note) for note in notes.values())
        walk.run(store.rows(), lambda records, nodes: expected.derive(store.fitted(records), nodes))
        size, first = walk.frontier.size, store.first_body()
        lineage = Lineage.of(first, walk.key_records)
        lineage.require(key, "ledger")
        for name, note in notes.items():
            checkpoint = _open(name, note, lineage)
            if checkpoint.size > size:
                cause = f"it is missing: {name} covers {checkpoint.size} records, and the database has {size}"
                raise VerificationError(cause, size)
            if walk.roots[checkpoint.size] != checkpoint.root:
                raise _rewritten(name, checkpoint, store, expected)
            if name == inside and checkpoint.size < size:
                raise VerificationError("it is not covered by the signed checkpoint", checkpoint.size)
        if (stray := store.first_stray_payload(size)) is not None:
            raise VerificationError("it has a payload, but does not exist", stray)
        if store.version() < 2 and first and "schema" in (first.facts or {}):
            raise VerificationError("the database claims an older schema than it began with")
        _compare(store, expected)
    *earlier, signer = map(str, lineage.keys)
    return Verified(size, walk.frontier.root().hex(), signer, walk.gaps, walk.erased, earlier)


def _open(name: str, note: str, lineage: Lineage) -> Checkpoint:
    if not note:
        raise VerificationError(f"{name} is missing, so a loss of the newest records would not show")
    try:
        return lineage.open(note)
    except BadNote as error:
        raise VerificationError(f"{name} is not valid: {error}") from None


def _rewritten(name: str, checkpoint: Checkpoint, store: Store, expected: Store) -> VerificationError:
    """A root says that something changed, not what. Derived rows left as they were can narrow it down."""
    cause = f"the first {checkpoint.size} records do not have the root that {name} signed"
    suspects = []
    with contextlib.suppress(sqlite3.Error):
        for table in schema.DERIVED_ORDER:
            if store.columns(table) and (found := _first_difference(store, expected, table)) and found.seq is not None:
                suspects.append((table == "tree", found.seq))
    if not suspects:
        return VerificationError(f"{cause}: history was rewritten and its hashes recomputed")
    seq = min(suspects)[1]
    return VerificationError(f"{cause}: history was rewritten, probably here or soon after", seq)


def _compare(store: Store, expected: Store) -> None:
    repair = "`auditable ledger recover` rebuilds derived tables"
    if fault := store.redefined():
        raise VerificationError(f"{fault}; {repair}")
    wanted = history.definitions(store.version())
    for table in schema.DERIVED_ORDER:
        if table in wanted and (difference := _first_difference(store, expected, table)):
            raise VerificationError(f"{difference.cause}; {repair}", difference.seq)
    if fault := store.physical_fault():
        raise VerificationError(f"the database file is corrupt: {fault}")


def _first_difference(store: Store, expected: Store, table: str) -> VerificationError | None:
    stored = store.columns(table)  # an older schema has fewer
    columns = [name for name in expected.columns(table) if name in stored or not stored]
    wanted = expected.derived_rows(table, columns)
    key = [index for index, name in enumerate(columns) if name in schema.DERIVED_ORDER[table].split(", ")]
    for have, want in zip_longest(store.derived_rows(table, columns), wanted):
        if have == want:
            continue
        if have and want and all(have[index] == want[index] for index in key):
            changed = ", ".join(name for name, a, b in zip(columns, have, want, strict=False) if a != b)
            cause = f"its row in the derived table {table} was edited ({changed})"
        else:
            cause = f"the derived table {table} has gained or lost a row near the one for this record"
        return VerificationError(cause, _seq_of(columns, want or have))
    return None


def _seq_of(columns: list[str], row: Sequence[Any]) -> int | None:
    values = dict(zip(columns, row, strict=False))
    try:
        return int(values["seq"] if "seq" in values else values["position"] << values["level"])
    except (KeyError, TypeError, ValueError):
        return None

"""Check a ledger against its signed checkpoints, in flat memory.

This catches any change made without the signing key. A rewrite by the key's
holder shows only against a checkpoint that was kept out of their reach, and a
wholly replaced ledger only against a verifier key obtained elsewhere.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from .checkpoint import BadNote, Checkpoint, VerifierKey
from .directory import Directory
from .errors import VerificationError
from .merkle import Frontier, Node, leaf_hash
from .record import FORMAT_VERSION, Payload, Record, decode_body, decode_detail
from .stores import schema
from .stores.sqlite import Store, connect_empty, connect_readonly

_BATCH_BYTES = 2 << 20


@dataclass
class Verified:
    records: int
    root: str
    key: str
    gaps: list[dict[str, Any]] = field(default_factory=list)


class Walk:
    """One pass over the chain. It checks each record and derives the query tables into `into`."""

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        self.frontier = Frontier()
        self.last_id: str | None = None
        self.gaps: list[dict[str, Any]] = []
        self.roots: dict[int, bytes | None] = dict.fromkeys(sizes)
        self.roots[0] = self.frontier.root()

    def run(self, rows: Iterable[tuple[Any, ...]], into: Store) -> None:
        records: list[Record] = []
        nodes: list[Node] = []
        weight = 0
        for row in rows:
            record, leaf = self._check(row)
            records.append(record)
            nodes += self.frontier.append(leaf)
            self.last_id = record.record_id
            if self.frontier.size in self.roots:
                self.roots[self.frontier.size] = self.frontier.root()
            if record.body.kind == "gap":
                self.gaps.append({"seq": record.seq, "at": record.body.at, **(record.body.facts or {})})
            weight += sum(len(part) for part in row[4:] if part)
            if weight > _BATCH_BYTES:
                _derive(into, records, nodes)
                records, nodes, weight = [], [], 0
        _derive(into, records, nodes)

    def _check(self, row: tuple[Any, ...]) -> tuple[Record, bytes]:
        seq, record_id, prev_digest, kind, data, *parts = row
        expected = self.frontier.size
        if seq > expected:
            raise VerificationError(f"it is missing; the next record is {seq}", expected)
        if seq < expected:
            raise VerificationError("it lies before the start of the chain", seq)
        leaf = leaf_hash(data or b"")
        if leaf.hex() != record_id:
            raise VerificationError("its body does not hash to its record_id, so one was edited", seq)
        try:
            body, text = decode_body(data), data.decode()
        except (ValueError, RecursionError) as error:
            raise VerificationError(f"its body is not a record ({error})", seq) from None
        if body.v > FORMAT_VERSION:
            raise VerificationError(f"it has format version {body.v}. Upgrade auditable-sdk to read it", seq)
        if body.seq != seq:
            raise VerificationError(f"it was written as record {body.seq}, so records were moved or removed", seq)
        if body.prev_digest != self.last_id:
            cause = f"it no longer has the hash that record {seq} holds for it, so one of the two was rewritten"
            raise VerificationError(cause if seq else "it has a predecessor", max(seq - 1, 0))
        if (prev_digest, kind) != (body.prev_digest, body.kind):
            raise VerificationError("its prev_digest or kind column differs from its body", seq)
        payload = None if parts[0] is None else Payload(*parts)
        if payload is None and body.payload:
            raise VerificationError("its payload is missing", seq)
        try:
            # An empty text would hash like an absent one.
            intact = payload is None or (payload.digest() == body.payload and "" not in parts)
            detail = decode_detail(payload.detail) if payload and intact else None
        except (TypeError, ValueError):
            intact = False
        if not intact:
            raise VerificationError("its payload does not match the digest in its body", seq)
        return Record(seq, record_id, prev_digest, text, body, detail, payload), leaf


def _derive(into: Store, records: list[Record], nodes: list[Node]) -> None:
    try:
        into.derive(records, nodes)
    except (sqlite3.IntegrityError, ValueError) as error:
        where = f"records {records[0].seq} to {records[-1].seq}"
        raise VerificationError(f"{where} contradict each other, so they were rewritten ({error})") from None


def signer_of(store: Store) -> VerifierKey:
    """The key that the ledger's first record names."""
    try:
        return VerifierKey.parse(str((decode_body(store.body(0) or b"").facts or {})["verifier_key"]))
    except (ValueError, KeyError):
        raise VerificationError("it is missing, or does not name the ledger's key", 0) from None


@contextlib.contextmanager
def snapshot(directory: Directory) -> Iterator[Store]:
    """The database as it is now, unmoved by later commits."""
    try:
        with contextlib.closing(Store(connect_readonly(directory))) as store, store.transaction("DEFERRED"):
            store.db.text_factory = lambda data: data.decode(errors="surrogateescape")
            store.refuse_newer()
            yield store
    except sqlite3.Error as error:
        raise VerificationError(f"{directory.database} cannot be read: {error}") from None


def verify(directory: Directory, *, key: VerifierKey | None = None, earlier: Sequence[str] = ()) -> Verified:
    """Raise VerificationError unless the ledger is whole. `earlier` holds checkpoints that it must extend."""
    # Read first: the database commits before this file is written, so it can only be ahead of it.
    outside = directory.read_checkpoint()
    notes = {f"checkpoint {number} of those that you gave": note for number, note in enumerate(earlier, 1)}
    if outside is not None or not earlier:
        notes[f"the checkpoint in {directory.checkpoint}"] = outside or ""
    with snapshot(directory) as store:
        return verify_store(store, notes, key)


def verify_store(store: Store, outside: dict[str, str], key: VerifierKey | None = None) -> Verified:
    inside = "the checkpoint in the database"
    notes = {inside: store.note() or "", **outside}
    with contextlib.closing(Store(connect_empty(""))) as expected, expected.transaction():
        walk = Walk(_claimed_size(note) for note in notes.values())
        walk.run(store.rows(), expected)
        size, signer = walk.frontier.size, signer_of(store)
        if key is not None and key != signer:
            raise VerificationError(f"this ledger is signed by {signer}, not by the key that you gave")
        for name, note in notes.items():
            checkpoint = _open(name, note, signer)
            if checkpoint.size > size:
                cause = f"it is missing: {name} covers {checkpoint.size} records, and the database has {size}"
                raise VerificationError(cause, size)
            if walk.roots[checkpoint.size] != checkpoint.root:
                raise _rewritten(name, checkpoint, store, expected)
            if name == inside and checkpoint.size < size:
                raise VerificationError("it is not covered by the signed checkpoint", checkpoint.size)
        if (stray := store.first_stray_payload(size)) is not None:
            raise VerificationError("it has a payload, but does not exist", stray)
        _compare(store, expected)
    return Verified(size, walk.frontier.root().hex(), str(signer), walk.gaps)


def _claimed_size(note: str) -> int:
    try:
        return int(note.split("\n", 2)[1])
    except (IndexError, ValueError):
        return 0


def _open(name: str, note: str, key: VerifierKey) -> Checkpoint:
    if not note:
        raise VerificationError(f"{name} is missing, so a loss of the newest records would not show")
    try:
        return Checkpoint.open(note, key)
    except BadNote as error:
        raise VerificationError(f"{name} is not valid: {error}") from None


def _rewritten(name: str, checkpoint: Checkpoint, store: Store, expected: Store) -> VerificationError:
    """A root says that something changed, not what. Derived rows left as they were can narrow it down."""
    cause = f"the first {checkpoint.size} records do not have the root that {name} signed"
    suspects = []
    with contextlib.suppress(sqlite3.Error):
        for table in schema.DERIVED_ORDER:
            if (found := _first_difference(store, expected, table)) and found.seq is not None:
                suspects.append((table == "tree", found.seq))
    if not suspects:
        return VerificationError(f"{cause}: history was rewritten and its hashes recomputed")
    seq = min(suspects)[1]
    return VerificationError(f"{cause}: history was rewritten, probably here or soon after", seq)


def _compare(store: Store, expected: Store) -> None:
    repair = "`auditable ledger recover` rebuilds derived tables"
    found = store.definitions()
    for name, definition in expected.definitions().items():
        if found.get(name) != definition:
            raise VerificationError(f"the {definition[0]} {name} is missing or was redefined; {repair}")
    for name in store.meddlers():
        raise VerificationError(f"the {found[name][0]} {name} could alter what is written; {repair}")
    for table in schema.DERIVED_ORDER:
        if difference := _first_difference(store, expected, table):
            raise VerificationError(f"{difference.cause}; {repair}", difference.seq)
    if fault := store.physical_fault():
        raise VerificationError(f"the database file is corrupt: {fault}")


def _first_difference(store: Store, expected: Store, table: str) -> VerificationError | None:
    wanted = expected.derived_rows(table)
    columns = [column[0] for column in wanted.description]
    key = [columns.index(name) for name in schema.DERIVED_ORDER[table].split(", ")]
    for have, want in zip_longest(store.derived_rows(table), wanted):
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

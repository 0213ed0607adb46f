"""One pass over the stored chain, in flat memory: what verifying, recovering, upgrading and erasing share."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from .errors import VerificationError
from .merkle import Frontier, Node, leaf_hash
from .record import FORMAT_VERSION, KEY_KINDS, Detail, Payload, Record, StoredBody, decode_body, decode_detail

_BATCH_BYTES = 2 << 20

Derive = Callable[[Sequence[Record], Iterable[Node]], None]


class _Versioned(msgspec.Struct):
    v: int


def checked_body(data: bytes, seq: int | None) -> StoredBody:
    try:
        try:
            body = decode_body(data)
            version = body.v
        except msgspec.ValidationError:  # a newer format may have any shape
            if (version := msgspec.json.decode(data, type=_Versioned).v) <= FORMAT_VERSION:
                raise
    except (ValueError, RecursionError) as error:
        raise VerificationError(f"its body is not a record ({str(error)[:200]})", seq) from None
    if version > FORMAT_VERSION:
        raise VerificationError(f"it has format version {version}. Upgrade auditable-sdk to read it", seq)
    return body


def checked_payload(body: StoredBody, parts: Sequence[Any]) -> tuple[Payload | None, Detail | None]:
    """Whether an absent payload was erased is for the caller to find out."""
    if parts[0] is None:
        return None, None
    payload = Payload(*parts)
    try:
        # An empty text would hash like an absent one, and one with a NUL like two.
        if payload.digest() == body.payload and "" not in parts and not any("\0" in part for part in parts if part):
            return payload, decode_detail(payload.detail)
    except (TypeError, ValueError, RecursionError):
        pass
    raise VerificationError("its payload does not match the digest in its body", body.seq)


def erased_by(erasure: StoredBody) -> list[tuple[int, int]]:
    try:
        ranges = msgspec.convert((erasure.facts or {}).get("records"), list[tuple[int, int]])
        if all(0 <= first <= last < erasure.seq for first, last in ranges):
            return ranges
    except ValueError:
        pass
    raise VerificationError("it is an erasure that does not name earlier records", erasure.seq)


class _Bits:
    """A set of positions in the chain, at one bit each."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def put(self, first: int, last: int, value: bool) -> None:
        self._bytes.extend(bytes(max((last >> 3) + 1 - len(self._bytes), 0)))
        span = slice(first >> 3, (last >> 3) + 1)
        mask = (1 << last - first + 1) - 1 << (first & 7)
        bits = int.from_bytes(self._bytes[span], "little")
        self._bytes[span] = (bits | mask if value else bits & ~mask).to_bytes(span.stop - span.start, "little")

    def __contains__(self, seq: int) -> bool:
        return seq >> 3 < len(self._bytes) and bool(self._bytes[seq >> 3] >> (seq & 7) & 1)

    def first(self) -> int | None:
        bits = int.from_bytes(self._bytes, "little")
        return (bits & -bits).bit_length() - 1 if bits else None


class Walk:
    """It checks each record, and hands it to `derive`. Payloads in the ranges `erasing` are checked and held back."""

    def __init__(self, sizes: Iterable[int] = (), erasing: Iterable[Sequence[int]] = ()) -> None:
        self.frontier = Frontier()
        self.last_id: str | None = None
        self.gaps: list[dict[str, Any]] = []
        self.key_records: list[StoredBody] = []
        self.erased = 0
        self.roots: dict[int, bytes | None] = dict.fromkeys(sizes)
        self.roots[0] = self.frontier.root()
        self._unaccounted, self._erasing = _Bits(), _Bits()
        for first, last in erasing:
            self._erasing.put(first, last, True)

    def run(self, rows: Iterable[tuple[Any, ...]], derive: Derive) -> None:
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
            weight += sum(len(part) for part in row[4:] if part)
            if weight > _BATCH_BYTES:
                _derive(derive, records, nodes)
                records, nodes, weight = [], [], 0
        _derive(derive, records, nodes)
        if (seq := self._unaccounted.first()) is not None:
            raise VerificationError("its payload is missing, and no erasure accounts for that", seq)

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
        body = checked_body(data, seq)
        if body.seq != seq:
            raise VerificationError(f"it was written as record {body.seq}, so records were moved or removed", seq)
        if body.prev_digest != self.last_id:
            cause = f"it no longer has the hash that record {seq} holds for it, so one of the two was rewritten"
            raise VerificationError(cause if seq else "it has a predecessor", max(seq - 1, 0))
        if (prev_digest, kind) != (body.prev_digest, body.kind):
            raise VerificationError("its prev_digest or kind column differs from its body", seq)
        payload, detail = checked_payload(body, parts)
        if payload is None and body.payload:
            self._unaccounted.put(seq, seq, True)
            self.erased += 1
        elif seq in self._erasing:
            payload = detail = None
        if kind == "gap":
            self.gaps.append({"seq": seq, "at": body.at, **(body.facts or {})})
        elif kind in KEY_KINDS:
            self.key_records.append(body)
        elif kind == "erasure":
            for first, last in erased_by(body):
                self._unaccounted.put(first, last, False)
        return Record(seq, record_id, prev_digest, data.decode(errors="replace"), body, detail, payload), leaf


def _derive(derive: Derive, records: list[Record], nodes: list[Node]) -> None:
    try:
        derive(records, nodes)
    except (sqlite3.IntegrityError, ValueError) as error:
        where = f"records {records[0].seq} to {records[-1].seq}"
        raise VerificationError(f"{where} contradict each other, so they were rewritten ({error})") from None

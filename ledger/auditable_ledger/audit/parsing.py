"""A bundle's JSON, read in bounded memory, since a stranger may have made it. No I/O.

Decoded, JSON can be twenty times its size. So values are counted first, and one record is decoded at a time.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from ..errors import LedgerError, VerificationError

T = TypeVar("T")

FORMAT = "auditable-bundle/1"
_PIECE_BYTES = 1 << 18
MOST_BYTES = 256 << 20
MOST_VALUES = 6_000_000
PART_BYTES = 64 << 20
PART_VALUES = 2_000_000

Proof = Annotated[list[Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]], Meta(max_length=128)]


class NotABundle(LedgerError):
    """The file cannot be read as a bundle, so nothing was checked."""


class TooLarge(NotABundle):
    def __init__(self, excess: str) -> None:
        super().__init__(f"{excess}, which no bundle does")
        self.excess = excess


class Parts(Struct, forbid_unknown_fields=True):
    salt: str
    detail: str
    args: str | None
    result: str | None
    states: str | None


class Proven(Struct, forbid_unknown_fields=True):
    body: str
    payload: Parts | None
    proof: Proof


class Extension(Struct, forbid_unknown_fields=True):
    """Shows that the bundle's checkpoint extends an earlier one."""

    checkpoint: str
    proof: Proof


class Bundle(Struct, forbid_unknown_fields=True):
    """Its parts are still JSON: see `part`."""

    format: Raw
    run: Raw
    summary: list[Raw]
    checkpoint: Raw
    extends: list[Raw]
    records: list[Raw]


def part(raw: Raw, shape: type[T]) -> T:
    if len(raw) > PART_BYTES:
        raise TooLarge(f"it has a part of over {PART_BYTES >> 20} MiB")
    return msgspec.json.decode(raw, type=shape)


def pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


def _as_utf8(data: bytes) -> bytes:
    """Cut soon after the limit. Decoded whole, it could take four times the memory."""
    encoding, recoded = json.detect_encoding(data), io.BytesIO()
    try:
        for text in codecs.iterdecode(pieces(data), encoding):
            if encoding != "utf-8" and recoded.tell() <= MOST_BYTES:
                recoded.write(text.encode())
    except UnicodeError:
        raise NotABundle("it is not UTF-8 text. Use the file as it was made, or save it as UTF-8") from None
    return recoded.getvalue() or data


def parsed(data: bytes) -> Bundle:
    """Each part of the result has the right shape."""
    if len(data) > MOST_BYTES or len(data := _as_utf8(data)) > MOST_BYTES:
        raise TooLarge(f"it takes over {MOST_BYTES >> 20} MiB")
    version = re.search(rb'"format"\s*:\s*"auditable-bundle/([0-9]{1,9})"', data)
    if version and int(version[1]) > 1:
        raise NotABundle(f"it has bundle format {int(version[1])}. Upgrade auditable-sdk to read it")
    fields = _count_fields(data, MOST_VALUES)
    try:
        bundle = msgspec.json.decode(data, type=Bundle)
        if part(bundle.format, str) != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        # A person would read the first of two summaries, and the check the last.
        if fields != _check_shapes(bundle):
            raise ValueError("a field appears twice")
    except (ValueError, RecursionError) as error:
        problem = str(error)[:200]
        if version:
            raise VerificationError(f"the bundle was damaged or edited: {problem}") from None
        raise NotABundle(f"it is not a bundle ({problem}). `auditable bundle` makes one") from None
    return bundle


def _check_shapes(bundle: Bundle) -> int:
    """Returns how many fields it has, counting each once."""
    for raw in itertools.chain([bundle.run, bundle.checkpoint], bundle.summary):
        part(raw, str)
    fields = len(bundle.__struct_fields__)
    fields += sum(len(part(raw, Extension).__struct_fields__) for raw in bundle.extends)
    for raw in bundle.records:
        proven = part(raw, Proven)
        fields += len(Proven.__struct_fields__) + (len(Parts.__struct_fields__) if proven.payload else 0)
        for text in proven.body, proven.payload.detail if proven.payload else "":  # JSON too, and decoded later
            if len(text) > PART_VALUES:
                _count_fields(text.encode(), PART_VALUES)
    return fields


def _count_fields(data: bytes, most_values: int) -> int:
    fields = values = 0
    for text in _outside_strings(data):
        fields += text.count(b":")
        values += text.count(b",") + text.count(b"[") + text.count(b"{")
        if values > most_values:
            raise TooLarge(f"it holds over {most_values:,} values in one JSON text")
    return fields


def _outside_strings(data: bytes) -> Iterator[bytes]:
    inside, escape = 0, b""
    for piece in pieces(data):
        piece = (escape + piece).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        stretches = piece.replace(b'\\"', b"").split(b'"')
        yield b"".join(stretches[inside::2])
        inside = (inside + len(stretches) - 1) % 2

"""Read files as an editor, a shell or a mail program may have saved them. No I/O."""

import codecs
import contextlib
import io
import itertools
import json
from collections.abc import Iterator

NOTES_BYTES = 64 << 20
_PIECE_BYTES = 1 << 18


def text_of(data: bytes) -> str:
    return data.decode(_encoding(data), errors="replace")


def utf8_of(data: bytes, most: int) -> bytes:
    """The same text as UTF-8, cut soon after `most` bytes. Decoded whole, it could take four times the memory."""
    if (encoding := _encoding(data)) == "utf-8":
        return data
    recoded = io.BytesIO()
    for text in codecs.iterdecode(pieces(data), encoding, errors="replace"):
        if recoded.tell() > most:
            break
        recoded.write(text.encode())
    return recoded.getvalue()


def pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


def _encoding(data: bytes) -> str:
    """As JSON would have it. Failing that, as Windows saves text by default."""
    encoding = json.detect_encoding(data)
    try:
        for _ in codecs.iterdecode(pieces(data), encoding):
            pass
    except UnicodeError:
        return "cp1252"
    return encoding


def notes_in(data: bytes) -> list[str]:
    """The signed checkpoints in a file, not yet checked. Empty if it holds anything else."""
    if len(data) > NOTES_BYTES:
        return []
    text = text_of(data)
    if len(text) < 1 << 16:
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            text = str(json.loads(text)["note"])  # from `checkpoint --json`
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > len(text) // 8 + 1000:  # its lines are far too short, and would fill the memory
        return []
    lines = filter(None, map(str.strip, text.split("\n")))
    parts = [list(part) for _, part in itertools.groupby(lines, lambda line: line.startswith("\N{EM DASH} "))]
    if len(parts) % 2 or any(len(part) < 3 for part in parts[::2]):
        return []
    return ["\n".join([*body, "", *signatures, ""]) for body, signatures in zip(parts[::2], parts[1::2], strict=True)]

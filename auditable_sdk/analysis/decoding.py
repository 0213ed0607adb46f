"""Read a text file, which may be gzipped."""

import gzip
import io
import json
import zlib
from typing import IO


def decoded(file: IO[bytes], most_bytes: int = 64 << 20) -> str:
    """Unpacked if it is gzipped, and with plain line ends. Raises `ValueError` with the cause and the remedy."""
    data = file.read(most_bytes + 1)
    if data.startswith(b"\x1f\x8b") and len(data) <= most_bytes:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(most_bytes + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"the gzip data is damaged or cut short ({error}). Copy the file again.") from None
    if len(data) > most_bytes:
        raise ValueError(f"the file holds more than {most_bytes >> 20} MB. Split it.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8.") from None

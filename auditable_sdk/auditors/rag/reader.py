"""Read a file of traces. A bad line is reported with its cause, and the lines after it are still read."""

import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from .shapes import trace_of
from .traces import BadLine, RagError, Trace

_LONGEST = 16_000_000  # characters in one line, or in a file that is a single JSON document
_UNDECODED = re.compile("[\udc80-\udcff]")
_VALUE = re.compile(r"[^\s,]")


def read_traces(file: str | os.PathLike[str] | IO[bytes]) -> Iterator[Trace | BadLine]:
    """Read JSON Lines, which may be gzipped. A JSON list of traces, or indented objects, are read too."""
    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(open(file, "rb")) if isinstance(file, str | os.PathLike) else file
        if not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
        if stream.peek(2)[:2] == b"\x1f\x8b":
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        number = 0
        try:
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape")
            stack.callback(text.detach)
            opening = True
            while line := text.readline(_LONGEST + 1):
                number += 1
                if len(line) > _LONGEST:
                    yield BadLine(number, f"it is longer than {_LONGEST:,} characters, so reading stopped")
                    return
                if not (bare := line.lstrip("\ufeff").strip()):
                    continue
                if opening and (bare in ("{", "[", "[]") or re.match(r"\[\s*\{", bare)):
                    yield from _document(bare + "\n" + text.read(_LONGEST), number)
                    return
                opening = False
                yield _line(bare, number)
        except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            yield BadLine(number + 1, f"the file is damaged or cut short from about here ({error}). Copy it again")


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise RagError(f'"{key[:50]}" is given twice')
        found[key] = value
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_once_each, strict=False)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _line(line: str, number: int) -> Trace | BadLine:
    if _UNDECODED.search(line) or "\0" in line:
        return BadLine(number, "it is not UTF-8 text. Save the file as UTF-8")
    try:
        return trace_of(_DECODER.decode(line), f"line-{number}")
    except (ValueError, RecursionError) as error:
        return BadLine(number, _cause(error))


def _document(text: str, number: int) -> Iterator[Trace | BadLine]:
    if len(text) > _LONGEST:
        yield BadLine(number, f"a JSON document may have {_LONGEST:,} characters. Write one trace a line instead")
        return
    in_list = text[0] == "["
    counted, place = 0, int(in_list)
    while start := _VALUE.search(text, place):
        place = start.start()
        number, counted = number + text.count("\n", counted, place), place
        if text[place] == "]" and in_list:
            in_list, place = False, place + 1
            continue
        try:
            end = json.JSONDecoder(strict=False).raw_decode(text, place)[1]
        except (ValueError, RecursionError) as error:
            further = text.count("\n", place, getattr(error, "pos", place))
            yield BadLine(number + further, f"{_cause(error)}, so reading stopped")
            return
        yield _line(text[place:end], number)
        place = end
    if in_list:
        yield BadLine(number, "the list is never closed: the file may be cut short")

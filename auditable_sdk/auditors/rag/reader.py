"""Read traces: our own format, or what LangChain and LlamaIndex return and export. Neither is imported.

In a file, a bad line is reported with its cause, and the lines after it are still read.
"""

import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from .traces import BadLine, Chunk, RagError, Trace

_QUESTIONS = "question", "input", "query", "query_str"
_ANSWERS = "answer", "result", "response", "output", "output_text"
_RETRIEVALS = "retrieved", "source_documents", "source_nodes", "context", "contexts", "documents", "docs"
_TEXTS = "text", "page_content", "content"
_ATTRIBUTES = (
    *("id", "id_", "source", "metadata", "node", "type", "messages", "artifact"),
    *(_QUESTIONS + _ANSWERS + _RETRIEVALS + _TEXTS),
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_ANSWER = 200_000


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a mapping or an object, by their names in lower case."""
    if isinstance(value, Mapping):
        if "lc" in value and isinstance(value.get("kwargs"), Mapping):  # LangChain's dumpd
            value = value["kwargs"]
        fields = {str(key).strip().lower(): item for key, item in value.items()}
        for name in _ATTRIBUTES if len(fields) < len(value) else ():
            if sum(str(key).strip().lower() == name for key in value) > 1:
                raise RagError(f'"{name}" is given twice')
        return fields
    if value is None or isinstance(value, str | bytes | int | float | Sequence):
        return {}
    return {name: getattr(value, name) for name in _ATTRIBUTES if hasattr(value, name)}


def _first(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _described(value: Any) -> str:
    names = {str: "text", list: "a list", dict: "an object", bool: "true or false", int: "a number", float: "a number"}
    return "null" if value is None else names.get(type(value), type(value).__name__)


def _label(value: Any, name: str) -> str | None:
    if isinstance(value, bool | Mapping | list):
        raise RagError(f"{name} must be text or a number, and is {_described(value)}")
    return None if value is None else _SURROGATE.sub("\ufffd", str(value)).strip() or None


def text_of(value: Any) -> str | None:
    """Of a string, a message or a message's blocks."""
    if not isinstance(value, str | list):
        value = _first(fields_of(value), ("content", "text"))
    if isinstance(value, list) and all(isinstance(block, Mapping) and "type" in block for block in value):
        value = "".join(str(block.get("text", "")) for block in value if block["type"] == "text")
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else None


def question_of(value: Any) -> str | None:
    return text_of(_first(fields_of(value), _QUESTIONS))


def answer_of(value: Any) -> str | None:
    inner = _first(fields_of(value), _ANSWERS)
    return text_of(value if inner is None else inner)


def chunk_of(value: Any, default_id: str) -> Chunk:
    if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], float):  # with its score
        value = value[0]
    fields = {"text": value} if isinstance(value, str) else fields_of(value)
    if not fields and not isinstance(value, Mapping):
        raise RagError(f'it must be an object with "id" and "text", and is {_described(value)}')
    fields = fields_of(fields.get("node")) or fields
    text = _first(fields, ("page_content", "text", "content", "text_resource"))
    if (readable := text_of(text)) is None:
        raise RagError('it has no "text"' if text is None else f'"text" must be text, and is {_described(text)}')
    metadata = fields_of(_first(fields, ("metadata", "extra_info")))
    id = _first(fields, ("id", "id_"))
    source = fields.get("source") or _first(metadata, ("source", "url", "file_path", "file_name"))
    name = _label(metadata.get("id") if id is None else id, '"id"')
    return Chunk(
        name or default_id, readable, None if isinstance(source, Mapping | list) else _label(source, '"source"')
    )


def chunks_of(value: Any, prefix: str = "") -> list[Chunk]:
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple):
        raise RagError(f'"retrieved" must be a list of chunks, and is {_described(value)}')
    chunks = []
    for number, item in enumerate(value, 1):
        try:
            chunks.append(item if isinstance(item, Chunk) else chunk_of(item, f"{prefix}{number}"))
        except RagError as error:
            raise RagError(f'chunk {number} of "retrieved": {error}') from None
    return chunks


def retrieved_of(value: Any) -> Any:
    return _first(fields_of(value), _RETRIEVALS)


def trace_of(value: Any, default_id: str = "trace") -> Trace:
    fields = fields_of(value)
    if not fields and not isinstance(value, Mapping):
        raise RagError(f"a trace must be an object, and this is {_described(value)}")
    if isinstance(fields.get("messages"), list):
        fields = _conversation(fields["messages"]) | fields
    answer, retrieved = _first(fields, _ANSWERS), _first(fields, _RETRIEVALS)
    if retrieved is None:  # {"question": ..., "response": <LlamaIndex's response>}
        retrieved = retrieved_of(answer)
    for name, found in ("answer", answer), ("retrieved", retrieved):
        if found is None:
            raise RagError(f'"{name}" is {"null" if name in fields else "missing"}')
    if (text := answer_of(answer)) is None or answer == []:
        raise RagError(f'"answer" must be text, and is {_described(answer)}')
    if len(text) > _LONGEST_ANSWER:
        raise RagError(f'"answer" is longer than {_LONGEST_ANSWER:,} characters')
    if isinstance(fields.get("retrieved"), str):
        raise RagError('"retrieved" must be a list of chunks, and is text')
    question = _first(fields, _QUESTIONS)
    if (asked := "" if question is None else text_of(question)) is None:
        raise RagError(f'"question" must be text, and is {_described(question)}')
    return Trace(_label(fields.get("id"), '"id"') or default_id, asked, text, chunks_of(retrieved))


def _conversation(messages: list[Any]) -> dict[str, Any]:
    """A LangChain agent's messages: the last question and answer, and what its tools returned."""
    found: dict[str, Any] = {"context": []}
    for message in map(fields_of, messages):
        role = message.get("type") or message.get("role")
        message = fields_of(message.get("data")) or message  # messages_to_dict
        if role in ("human", "user"):
            found |= {"input": message.get("content"), "output": None}
        elif role in ("ai", "assistant"):
            found["output"] = message.get("content") or ""
        elif role == "tool":
            documents = message.get("artifact")
            found["context"] += documents if isinstance(documents, list) else [text_of(message) or ""]
    return found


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

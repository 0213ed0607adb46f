"""Read recorded runs from a file of JSON or JSON Lines, which may be gzipped."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_BYTES = 128 << 20  # a file, after decompression
MAX_RUN_CHARACTERS = 2_000_000
MAX_MESSAGES = 1000  # in one run, and as many tool calls
MAX_DEPTH = 50

ROLES = "system", "developer", "user", "assistant", "tool"
FORMAT = 'Give JSON Lines or a JSON list of runs, each an object whose "traj" lists its chat messages.'
TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} deep. Remove the deeply nested field."
SPACE = re.compile(r"[\s\ufeff]*")  # joining files with `cat` leaves their BOMs between the runs


class BadInput(Exception):
    """The file cannot be read. The message says where, why, and what to do."""


@dataclass(frozen=True)
class Said:
    role: str
    text: str


@dataclass
class Call:
    name: str
    args: Any  # a dict, unless the model wrote something malformed
    alone: bool = True  # its message held no other call, and no text
    reply: str | None = None  # None if the recording ends first

    @property
    def succeeded(self) -> bool:
        return self.reply is not None and not self.reply.lstrip().startswith("Error")


@dataclass(frozen=True)
class Recording:
    """Only `events` is judged. The rest labels the report."""

    events: list[Said | Call]
    task_id: Any
    trial: Any
    reward: float | None


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def read(path: Path) -> list[Recording]:
    recordings = []
    for number, (line, value) in enumerate(_values(_decoded(_contents(path))), 1):
        try:
            recordings.append(_recording(value))
        except BadInput as error:
            raise BadInput(f"line {line}, run {number}: {error}") from None
    if not recordings:
        raise BadInput(f"it holds no runs. {FORMAT}")
    return recordings


def embedded(text: str | None) -> Any:
    """The JSON inside a tool's arguments or reply, or else the text as it is."""
    try:
        value = DECODER.decode(text or "")
    except (ValueError, RecursionError):
        return text
    return text if _too_deep(value) else value


def _contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"the gzip data is damaged ({error}). Copy or compress the file again.") from None
    except OSError as error:
        raise BadInput(f"{error.strerror}. Give the path of a readable file of runs.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"it holds more than {MAX_BYTES >> 20} MiB. Split it into smaller files.")
    if data.startswith((b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x1f\x8b")):
        raise BadInput("it is an archive other than plain gzip. Unpack it first.")
    return data


def _decoded(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line, encoding = error.object.count(b"\n", 0, error.start) + 1, error.encoding.upper()
        raise BadInput(f"line {line}: the text is not valid {encoding}. Save the file as UTF-8.") from None


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value at the top level, or in a list at the top level, with the line that it starts on."""
    at, line, counted = _skip(text, 0), 1, 0
    in_list = False
    while at < len(text):
        if text[at] == ("]" if in_list else "["):
            in_list, at = not in_list, _skip(text, at + 1)
            continue
        line, counted = line + text.count("\n", counted, at), at
        value, end = _value(text, at, line)
        yield line, value
        at = _skip(text, end)
        if text.startswith(",", at):
            at = _skip(text, at + 1)
    if in_list:
        raise BadInput(f"line {line}: the file ends before its list does, so runs may be missing. Copy it again.")


def _skip(text: str, at: int) -> int:
    return match.end() if (match := SPACE.match(text, at)) else at


def _value(text: str, at: int, line: int) -> tuple[Any, int]:
    try:
        value, end = DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        if error.lineno != line:
            where += f", in the run that starts on line {line}"
        raise BadInput(f"{where}: not JSON ({error.msg}). Repair or remove that run. {FORMAT}") from None
    except RecursionError:
        raise BadInput(f"line {line}: {TOO_DEEP}") from None
    except ValueError:
        raise BadInput(f"line {line}: a number has thousands of digits. Shorten it, or put it in quotes.") from None
    if end - at > MAX_RUN_CHARACTERS:
        raise BadInput(f"line {line}: one run is over {MAX_RUN_CHARACTERS:,} characters. Remove it. {FORMAT}")
    if _too_deep(value):
        raise BadInput(f"line {line}: {TOO_DEEP}")
    return value, end


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        lists = [list(item.values()) if isinstance(item, dict) else item for item in level]
        level = [inner for item in lists if isinstance(item, list) for inner in item]
    return any(isinstance(item, dict | list) for item in level)


def _recording(value: Any) -> Recording:
    if not (isinstance(value, dict) and isinstance(value.get("traj"), list)):
        raise BadInput(f'there is no "traj" list. {FORMAT}')
    events = _events(value["traj"])
    if max(len(value["traj"]), sum(isinstance(event, Call) for event in events)) > MAX_MESSAGES:
        raise BadInput(f"it has more than {MAX_MESSAGES:,} messages or tool calls. Shorten or remove that run.")
    return Recording(events, value.get("task_id"), value.get("trial"), _reward(value.get("reward")))


def _reward(value: Any) -> float | None:
    try:
        return _finite(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _events(traj: list[Any]) -> list[Said | Call]:
    events: list[Said | Call] = []
    waiting: list[tuple[Any, Call]] = []
    for number, message in enumerate(traj, 1):
        if not (isinstance(message, dict) and message.get("role") in ROLES):
            raise BadInput(f'message {number} has no known "role". Make it one of {", ".join(ROLES)}.')
        text, calls = _text(message.get("content")), message.get("tool_calls") or []
        if not isinstance(calls, list):
            raise BadInput(f'in message {number}, "tool_calls" is not a list. Put the calls in a list.')
        if message["role"] == "tool":
            if waiting:  # ids recur within a run, so they only tell apart the calls of one message
                index = next((i for i, (id, _) in enumerate(waiting) if id == message.get("tool_call_id")), 0)
                waiting.pop(index)[1].reply = text
            continue
        if text.strip():
            events.append(Said(message["role"], text))
        if calls:
            waiting = [_call(call, alone=len(calls) == 1 and not text.strip()) for call in calls[: MAX_MESSAGES + 1]]
            events += [call for _, call in waiting]
    return events


def _call(call: Any, alone: bool) -> tuple[Any, Call]:
    if not (isinstance(call, dict) and isinstance(call.get("function"), dict)):
        return None, Call("", None)
    name, args = call["function"].get("name"), call["function"].get("arguments") or {}
    return call.get("id"), Call(str(name), embedded(args) if isinstance(args, str) else args, alone)


def _text(content: Any) -> str:
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        return "\n".join(str(part.get("text", "")) for part in content)
    return content if isinstance(content, str) else "" if content is None else json.dumps(content)

"""Read files as an editor, a shell or a mail program may have saved them. No I/O."""

import contextlib
import itertools
import json

NOTES_BYTES = 64 << 20


def text_of(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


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

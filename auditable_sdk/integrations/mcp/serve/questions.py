"""Answer one question about the ledger, in a process of its own: see `confined`."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from auditable_ledger import clock
from auditable_ledger.audit import verify
from auditable_ledger.directory import Directory
from auditable_ledger.errors import VerificationError
from auditable_ledger.queries.runs import LISTING
from auditable_ledger.tlog.note import BadNote, VerifierKey

from ...._config import settings
from ...._tracing.resources import storable
from ....analysis.blame import blame
from ....analysis.run import analyze_run
from ....auditors.nine import audit_run
from ... import confined
from . import tools

MOST_CHARACTERS = 100_000
LONGEST_TEXT = 4000


class _Trimmer:
    """Makes an answer plain JSON, small enough for an assistant's context."""

    def __init__(self, limit: int) -> None:
        self._limit, self._truncated = limit, False

    def answer(self, parts: dict[str, Any]) -> dict[str, Any]:
        lists = [name for name, part in parts.items() if isinstance(part, list | Iterator)]
        found = {name: None if name in lists else self._plain(part) for name, part in parts.items()}
        for done, name in enumerate(lists):
            room = (MOST_CHARACTERS - _size(found)) // (len(lists) - done)
            found[name] = list(self._items(parts[name], room))
        return found | {"truncated": self._truncated}

    def _items(self, items: Iterable[Any], room: int) -> Iterator[Any]:
        for count, item in enumerate(map(self._plain, islice(items, self._limit + 1))):
            room -= _size(item) + 2
            if room < 0 or count == self._limit:
                self._truncated = True
                return
            yield item

    def _plain(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._plain(name): self._plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._plain, value)]
        if isinstance(value, bytes):
            value = value[:LONGEST_TEXT].hex()
        if isinstance(value, str):
            if len(value) > LONGEST_TEXT:
                value, self._truncated = value[:LONGEST_TEXT] + "...[cut]", True
            return value.encode(errors="backslashreplace").decode()
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False))


def _moment(name: str, text: str) -> str:
    try:
        return clock.stamp(datetime.fromisoformat(text.strip()))
    except (ValueError, OverflowError):
        raise ValueError(f"{name} is no time. Give ISO 8601, such as 2026-03-03T09:00Z.") from None


def _verified(directory: Directory, key: str | None) -> dict[str, Any]:
    try:
        found = verify.verify(directory, key=None if key is None else VerifierKey.parse(key))
    except BadNote as error:
        raise ValueError(f"key is not usable: {error}. `auditable key` prints one.") from None
    except VerificationError as error:
        return {"ok": False, "seq": error.seq, "cause": error.cause}
    return {"ok": True, **dataclasses.asdict(found), "key_confirmed": key is not None}


def _answer(tool: tools.Tool, directory: Directory) -> dict[str, Any]:
    trim = _Trimmer(getattr(tool, "limit", 100)).answer
    if isinstance(tool, tools.VerifyLedger):
        return trim(_verified(directory, tool.key))
    if isinstance(tool, tools.AuditRun):
        return trim(audit_run(tool.run_id))
    if isinstance(tool, tools.AnalyzeRun):
        return trim({name: part for name, part in analyze_run(tool.run_id).to_dict().items() if name != "graph"})
    settings.client().close()  # from here on, this process holds nothing that can write
    with confined.reading(directory, is_users_sql=isinstance(tool, tools.QueryLedger)) as query:
        if isinstance(tool, tools.ListRuns):
            return trim({"runs": list(query(LISTING, [tool.agent, tool.limit + 1]))})
        if isinstance(tool, tools.QueryLedger):
            return trim({"rows": query(tool.sql, tool.params)})
        assert isinstance(tool, tools.BlameResource)
        window = {name: _moment(name, text) for name in ("since", "until") if (text := getattr(tool, name))}
        found = blame(query, storable(tool.resource), **window, inferred=tool.inferred)
    return trim({"total": len(found), "steps": map(dataclasses.asdict, found)})


def _reply(request: dict[str, Any], directory: Directory) -> dict[str, Any]:
    if not directory.holds_ledger():
        remedy = "Check AUDITABLE_STORE" if directory.store else "Start the server as `auditable --dir DIR mcp serve`"
        raise LookupError(f"there is no ledger in {directory.shown}. {remedy}.")
    (tool,) = (tool for tool in tools.QUESTIONS if tool.name == request["tool"])
    return _answer(tools.parse(tool, request["arguments"]), directory)


if __name__ == "__main__":
    confined.answer(_reply)

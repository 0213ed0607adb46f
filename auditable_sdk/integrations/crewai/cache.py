"""CrewAI's cache of tool results, which skips the function and so every decorator on it.

An entry is served only if its origin is known, no gate had a part in it, and the run has read nothing newer. A hit
then repeats the origin's reads, with the time at which they were really made.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Raw

from auditable_ledger.directory import Directory
from auditable_ledger.errors import LedgerError
from auditable_ledger.queries import reads as queries
from auditable_ledger.tlog.record import Detail, Grade, Touch, Value, decode_detail

from ..._config import settings
from ..._context import RUN_SCOPE
from ..._tracing.hosted import Hosted
from .places import Beside


class Read(NamedTuple):
    resource: str
    grade: Grade
    at: str
    state: Value | None
    is_the_result: bool


class Origin(NamedTuple):
    """The call that put a value in the cache."""

    value: Any
    step_id: str
    reads: list[Read]

    def is_superseded_in(self, run: str) -> bool:
        """A gate's snapshot is its run's newest read, so the model must not be shown an older one after it."""
        try:
            return any(
                queries.has_newer(_up_to_date(), run, read.resource, read.grade, read.at, RUN_SCOPE)
                for read in self.reads
            )
        except LedgerError:
            return True

    def repeat_in(self, step: Hosted) -> None:
        step.depends_on(self.step_id)
        outer = step.outer
        for read in self.reads:
            # The cache holds the object itself, which may have changed since. The model is shown it as it is now.
            state = step.capture(self.value) if read.is_the_result else read.state
            touch = Touch(step.id, read.resource, "read", read.grade, read.at, outer.scope)
            step.note(Detail([touch]), state)


def _up_to_date() -> Directory:
    client = settings.client()
    client.flush()
    return client.directory


_origins: Beside[dict[tuple[str, str], Origin]] = Beside()


class Slot:
    """Where one call's result is, or would be, in an agent's cache."""

    def __init__(self, cache: Any, tool: str, arguments: Mapping[str, Any]) -> None:
        self._cache, self._origins = cache, _origins.setdefault(cache, {})
        self._key = tool, json.dumps(arguments) if arguments else ""

    def origin_of(self, value: Any) -> Origin | None:
        origin = self._origins.get(self._key)
        return origin if origin and value is not None and origin.value is value else None

    def vet(self, run: str) -> None:
        held = self._cache.read(*self._key)
        origin = self.origin_of(held)
        if held is not None and (origin is None or origin.is_superseded_in(run)):
            self._origins.pop(self._key, None)
            self._cache.add(*self._key, None)  # which CrewAI takes for a miss

    def admit(self, step: Hosted, value: Any, *, is_source: bool) -> bool:
        """Whether the result of this finished step may be served again."""
        rows = queries.inside(_up_to_date(), step.outer.run, step.id, step.started_at, RUN_SCOPE)
        if not rows or any(row["action_id"] for row in rows):
            return False
        reads = []
        for row in rows:
            if row["resource"] is not None:
                state = Value(Raw(row["result"]), decode_detail(row["detail"]).result_marks) if row["result"] else None
                own = is_source and state is not None and row["step_id"] == step.id
                reads.append(Read(row["resource"], row["grade"], row["at"], state, own))
        self._origins[self._key] = Origin(value, step.id, reads)
        return True

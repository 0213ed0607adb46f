"""The tools, each as the arguments that it takes. A docstring here is what the assistant reads."""

import contextlib
import inspect
import json
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from ....auditors import nine
from ....auditors.nine.signals import INTENTS, SIGNALS

MOST_STEPS = 10_000

_TYPES: dict[str, dict[str, Any]] = {
    "count": {"type": ["number", "null"], "minimum": 0},
    "intent": {"type": "string", "examples": list(INTENTS)},
    "flag": {"type": ["boolean", "null"]},
    "share": {"type": ["number", "null"], "minimum": 0, "maximum": 1},
    "ratio": {"type": ["number", "null"], "exclusiveMinimum": 0},
}
_PROPERTIES = {name: _TYPES[signal.type] | {"description": signal.meaning} for name, signal in SIGNALS.items()}

Signals = Annotated[dict[str, Any], Meta(extra_json_schema={"properties": _PROPERTIES})]
Limit = Annotated[int, Meta(ge=1, le=1000, description="The most items in each list of the answer.")]


class Tool(Struct, forbid_unknown_fields=True):
    name: ClassVar[str]

    @classmethod
    def listing(cls) -> dict[str, Any]:
        schema = msgspec.json.schema(cls)["$defs"][cls.__name__]
        return {
            "name": cls.name,
            "description": " ".join(inspect.cleandoc(cls.__doc__ or "").split()),
            "inputSchema": {key: value for key, value in schema.items() if key not in ("title", "description")},
            "annotations": {"readOnlyHint": True, "idempotentHint": True, "openWorldHint": False},
        }


class Auditor(Tool):
    """Needs no ledger."""

    def answer(self) -> dict[str, Any]:
        raise NotImplementedError


class AuditStep(Auditor):
    """Map one step of an agent to nine digits (structure, function, relation, attribute, time, situation, cause,
    value, evolution) and flag the red lines that it crosses. `tool_calls` and `intent` (retrieve, reason, produce,
    execute or confirm) are required. Signals may also be in camelCase. Send null for one that you do not know."""

    name = "audit_agent_step"
    signals: Signals

    def answer(self) -> dict[str, Any]:
        return nine.audit_step(self.signals)


class AuditSession(Auditor):
    """Judge an agent's steps, in order: BLOCK if one is unauthorized, ALERT if one cites nothing or is high-risk,
    WATCH if the state jumps between two, or else OK. Each step is signals as for audit_agent_step, and may have a
    `text` that describes it."""

    name = "audit_agent_session"
    steps: Annotated[list[Signals], Meta(max_length=MOST_STEPS)]
    session_id: str | None = None

    def answer(self) -> dict[str, Any]:
        return nine.audit_session(self.steps, self.session_id)


class EncodeState(Auditor):
    """Convert a nine-digit state between `vector` (such as "0-00+0000" or "0⊖00⊕0000") and `idx` (0 to 19682; the
    centre is 9841). With `other_vector`, also give the Hamming distance between the two."""

    name = "encode_state"
    vector: str | list[int] | None = None
    idx: int | None = None
    other_vector: str | list[int] | None = None

    def answer(self) -> dict[str, Any]:
        return nine.encode_state(self.vector, self.idx, self.other_vector)


class ListRuns(Tool):
    """List the ledger's runs, newest first, with the number of steps and gated actions in each."""

    name = "list_runs"
    agent: str | None = None
    limit: Limit = 50


class AnalyzeRun(Tool):
    """Say where to look in a recorded run: findings such as stale reads and refusals, and the steps ranked by how
    much depends on them."""

    name = "analyze_run"
    run_id: str
    limit: Limit = 50


class AuditRun(Tool):
    """Give a recorded run's nine-dimension verdict, as audit_agent_session does, with signals from the ledger."""

    name = "audit_run"
    run_id: str
    limit: Limit = 50


class BlameResource(Tool):
    """List the steps and actions that rested on a resource such as budget/ops, across runs. A final * matches any
    ending. `since` and `until` bound the reads, in ISO 8601. `inferred` adds all that came later in those runs."""

    name = "blame_resource"
    resource: str
    since: str | None = None
    until: str | None = None
    inferred: bool = False
    limit: Limit = 100


class VerifyLedger(Tool):
    """Check the ledger's hash chain, signatures and derived tables. `key` is the verifier key that must have signed
    it. Without one, the signer is not confirmed."""

    name = "verify_ledger"
    key: str | None = None


class QueryLedger(Tool):
    """Run one read-only SELECT on the ledger, in SQLite or, for a fleet, in PostgreSQL. `params` fills each :name.
    Tables: runs(run_id, agent, started_at);
    steps(step_id, run_id, parent_id, kind, name, model, status, args, result, error, started_at, ended_at);
    touches(step_id, run_id, resource, mode, grade); dependencies(step_id, depends_on, resource, grade);
    actions(action_id, step_id, run_id, gate, key, status, verdict, reason, blind, cost, args, result);
    reviews(action_id, reason, opened_at, decided_by, decision); records(seq, record_id, kind, body). `args` and
    `result` are JSON: read them with json_extract(args, '$.amount')."""

    name = "query_ledger"
    sql: Annotated[str, Meta(max_length=100_000)]
    params: dict[str, str | int | float | None] = {}
    limit: Limit = 100


AUDITORS: list[type[Tool]] = [AuditStep, AuditSession, EncodeState]
QUESTIONS: list[type[Tool]] = [ListRuns, AnalyzeRun, AuditRun, BlameResource, VerifyLedger, QueryLedger]

_ALIASES = {"sessionId": "session_id", "otherVector": "other_vector", "runId": "run_id"}


def parse(tool: type[Tool], arguments: dict[str, Any]) -> Tool:
    given = {_ALIASES.get(name, name): value for name, value in arguments.items() if value is not None}
    for name in given.keys() & {"signals", "steps", "params"}:
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            given[name] = json.loads(given[name])  # some hosts send an object as its JSON text
    try:
        return msgspec.convert(given, tool, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}. {tool.name} takes {', '.join(tool.__struct_fields__)}.") from None

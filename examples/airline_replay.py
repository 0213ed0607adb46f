"""Drive one recording through the tools, and collect what their gates refused."""

import contextlib
import inspect
import uuid
from dataclasses import dataclass, field

import msgspec

import airline_rules as rules
import airline_tools as tools
import auditable_sdk as audit
from airline_desk import Desk, Json
from airline_reader import Call, Said


@dataclass(frozen=True)
class Refusal:
    tool: str
    rules: list[str]


@dataclass
class Outcome:
    run_id: str
    blocked: list[Refusal] = field(default_factory=list)  # only writes that had succeeded in the recording
    unjudged: int = 0  # calls of unknown tools, or with malformed arguments


def replay(events: list[Said | Call], *, strict: bool = False) -> Outcome:
    outcome = Outcome(f"airline-{uuid.uuid4().hex[:16]}")  # a new id, since entering an old one continues that run
    desk = tools.desks[outcome.run_id] = Desk(strict)
    try:
        with audit.run(outcome.run_id, agent="airline"):
            for event in events:
                if isinstance(event, Said):
                    desk.hear(event)
                else:
                    desk.call = event
                    with contextlib.suppress(tools.AirlineError):
                        _drive(event, desk, outcome)
    finally:
        del tools.desks[outcome.run_id]
    return outcome


def _drive(call: Call, desk: Desk, outcome: Outcome) -> None:
    case, args = outcome.run_id, _arguments(call)
    if args is None:
        outcome.unjudged += 1
        desk.learn(call)
        tools.unrecognised_call(case, call.name, call.args)
    elif call.name in tools.READS:
        desk.learn(call)
        tools.READS[call.name](case, **args)
    else:
        # The agent had these before it, so they belong in the action's snapshot.
        tools.get_conversation(case)
        tools.get_notes(case)
        try:
            tools.WRITES[call.name](case, **args)
        except audit.ActionBlocked as refusal:
            if call.succeeded:
                outcome.blocked.append(Refusal(call.name, rules.named_in(refusal.reason)))
        finally:
            desk.learn(call)  # only now: a gate must not see the reply to the write that it judges


def _arguments(call: Call) -> Json | None:
    """The arguments, as the tool's annotations want them. None if there is no such tool, or they do not fit."""
    tool = tools.READS.get(call.name) or tools.WRITES.get(call.name)
    if tool is None or not isinstance(call.args, dict):
        return None
    _case, *parameters = inspect.signature(tool).parameters.values()
    try:
        return {p.name: msgspec.convert(call.args[p.name], p.annotation, strict=False) for p in parameters}
    except (KeyError, msgspec.ValidationError, UnicodeError):
        return None

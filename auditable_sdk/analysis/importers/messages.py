"""Read message lists: OpenAI's, Anthropic's, and the logs of two public benchmarks.

One reader serves the first two, since logs often mix their shapes. A benchmark's labels, rewards and answers are
never read.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..files import parsed
from ..trace import INPUT, OUTPUT, Record, Step, Trace, TraceError

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


def kind_of(value: Any) -> str:
    return "a number" if type(value) in (int, float) else _KINDS.get(type(value), f"a {type(value).__name__}")


def fields(value: Any) -> dict[str, Any]:
    """An object's fields, whatever their letter case and whether `spanId` or `span_id`. Of anything else, none."""
    if not isinstance(value, Mapping):
        # The OpenAI and Anthropic clients return pydantic models, which users append to their lists as they are.
        value = value.model_dump() if hasattr(value, "model_dump") else {}
    return {str(key).strip().lower().replace("_", ""): item for key, item in value.items()}


def an_object(value: Any, where: str, what: str) -> dict[str, Any]:
    if not (isinstance(value, Mapping) or hasattr(value, "model_dump")):
        raise TraceError(f"{where}: {what} must be an object, not {kind_of(value)}.")
    return fields(value)


def a_list(holder: dict[str, Any], name: str, where: str, *, required: bool = True) -> list[Any]:
    key = name.lower().replace("_", "")
    value = holder.get(key)
    if value is None and not required:
        return []
    if key not in holder:
        raise TraceError(f"{where}: `{name}` is missing. It must be a list.")
    if not isinstance(value, list | tuple):
        raise TraceError(f"{where}: `{name}` must be a list, not {kind_of(value)}.")
    return list(value)


def a_name(value: Any, where: str, what: str) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise TraceError(f"{where}: {what} is missing.")
    if not isinstance(value, str):
        raise TraceError(f"{where}: {what} must be a string, not {kind_of(value)}.")
    return value.strip()


def label(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (str(value).strip() or None) if isinstance(value, str | int) else None


def text_of(content: Any) -> str:
    """The words in a message's content: a string, or a list of blocks of which some are text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        return json.dumps(content, default=str, ensure_ascii=False)
    parts = []
    for block in content:
        found = fields(block)
        words = block if isinstance(block, str) else found.get("text") or found.get("refusal")
        if words is None and found.get("type") == "text":
            words = found.get("content")
        if isinstance(words, str):
            parts.append(words)
    return "\n".join(parts)


_INPUT_ROLES = {"user": "user", "human": "user", "system": "system", "developer": "system"}
_AGENT_ROLES = {"assistant", "ai", "model"}
_RESULT_ROLES = {"tool", "function"}
_CALL_ITEMS = {"function_call", "custom_tool_call"}  # of the Responses API, which gives these no role
_CALL_BLOCKS = {"tool_use", "server_tool_use", "mcp_tool_use"}
_ERROR = re.compile(r"\s*(?:\w*(?:error|exception)\s*[:!]|error\b (?:executing|calling|in|while)|traceback \()", re.I)


def error_in(result: Any) -> str | None:
    """Most formats have no flag for a failed call, so its result has to say so."""
    if isinstance(result, dict):
        found = fields(result)
        if found.get("error"):
            return text_of(found["error"]) or "error"
        return text_of(result) if found.get("iserror") is True or found.get("status") == "error" else None
    return result.strip() if isinstance(result, str) and _ERROR.match(result[:200]) else None


def conversation(messages: Iterable[Record], id: str | None = None) -> Trace:
    reader = _Reader(Trace([], id, messages=0))
    for message in messages:
        reader.add(message)
    return reader.finish()


def numbered(messages: list[Any], where: str) -> Iterator[Record]:
    return (Record(f"{where}, message {number}", message) for number, message in enumerate(messages))


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._steps, self._number = trace, trace.steps, 0
        # Ids are reused, so a result answers the oldest open call of the latest turn that has its id.
        self._open: dict[str | None, deque[Step]] = defaultdict(deque)
        self._latest: deque[Step] = deque()  # for results with no id
        self._orphans: list[int] = []

    def add(self, record: Record) -> None:
        where, message = record.where, an_object(record.value, record.where, "a message")
        kind, content = message.get("type"), message.get("content")
        if "role" not in message and isinstance(kind, str) and _is_item(kind):
            if kind in _CALL_ITEMS:
                self._call(message.get("callid"), message, where, None, None)
            elif kind.removesuffix("_output") in _CALL_ITEMS:
                self._result(message.get("callid"), message.get("output"))
        elif (role := a_name(message.get("role"), where, "the message's `role`").lower()) in _RESULT_ROLES:
            self._result(message.get("toolcallid"), content, failed=message.get("status") == "error")
        elif role not in _AGENT_ROLES and role not in _INPUT_ROLES:
            raise TraceError(
                f"{where}: the role {role[:40]!r} is none of system, developer, user, assistant and tool. "
                "If roles name the agents of a group chat, give the format who-and-when."
            )
        elif not isinstance(content, str | list | tuple | dict | None):
            raise TraceError(f"{where}: `content` must be a string or a list of blocks, not {kind_of(content)}.")
        else:
            self._speech(role, message, where)
        self._number += 1

    def _speech(self, role: str, message: dict[str, Any], where: str) -> None:
        content, agent, speaker = message.get("content"), label(message.get("name")), None
        if (text := text_of(content)).strip():
            speaker = len(self._steps)
            if role in _INPUT_ROLES:
                self._steps.append(Step(INPUT, _INPUT_ROLES[role], agent, text=text, message=self._number))
            else:
                self._steps.append(Step("decision", agent or "assistant", agent, text=text, message=self._number))
        for block in map(fields, content if isinstance(content, list | tuple) else ()):
            if (kind := str(block.get("type"))) in _CALL_BLOCKS:
                self._call(block.get("id"), block, where, agent, speaker)
            elif kind.endswith("tool_result"):
                self._result(block.get("tooluseid"), block.get("content"), failed=block.get("iserror") is True)
        calls = a_list(message, "tool_calls", where, required=False)
        for entry in calls or filter(None, [message.get("functioncall")]):
            call = an_object(entry, where, "a tool call")
            inner = call.get("function") or call.get("custom")
            details = an_object(inner, where, "a tool call's `function`") if inner else call
            self._call(call.get("id"), details, where, agent, speaker)

    def _call(self, id: Any, call: dict[str, Any], where: str, agent: str | None, speaker: int | None) -> None:
        name = a_name(call.get("name"), where, "a tool call's `name`")
        args = next((call[key] for key in ("arguments", "input", "args") if key in call), None)
        step = Step("tool_call", name, agent, "running", args=parsed(args), asked_by=speaker, message=self._number)
        if self._latest and self._latest[-1].message != self._number:
            self._latest.clear()
        waiting = self._open[label(id)]
        if waiting and waiting[-1].message != self._number:
            waiting.clear()
        waiting.append(step)
        self._latest.append(step)
        self._steps.append(step)

    def _result(self, id: Any, content: Any, *, failed: bool = False) -> None:
        waiting = self._open[label(id)] if label(id) else self._latest
        while waiting and waiting[0].status != "running":
            waiting.popleft()
        if not waiting:
            self._orphans.append(self._number)
            return
        step = waiting.popleft()
        blocks = isinstance(content, list) and all("type" in fields(block) for block in content)
        step.result = parsed(text_of(content) or content if blocks else content)
        step.error = (text_of(content) or "error") if failed else error_in(step.result)
        step.status = "error" if step.error else "ok"

    def finish(self) -> Trace:
        last = self._steps[-1].message if self._steps else None
        for step in self._steps:
            if step.status == "running" and step.message != last:
                step.status = "unanswered"
        self._trace.messages = self._number
        if self._orphans:
            self._trace.notes.append(
                f"Tool results that answer no call were left out: {len(self._orphans)}, "
                f"the first in message {self._orphans[0]}."
            )
        return self._trace


def _is_item(kind: str) -> bool:
    return kind == "reasoning" or kind.endswith(("_call", "_call_output"))


def _is_message(value: Any) -> bool:
    found = fields(value)
    return "role" in found or _is_item(str(found.get("type")))


def _messages_in(value: Any) -> list[Any]:
    """Those of a record that is a message, a list of them, or a request."""
    found = fields(value)
    inner = found.get("messages", found.get("input")) if found and not _is_message(value) else value
    return list(inner) if isinstance(inner, list | tuple) else [inner]


def _block_types(message: Any) -> set[str]:
    content = fields(message).get("content")
    return {str(fields(block).get("type")) for block in content} if isinstance(content, list | tuple) else set()


def has_calls(messages: list[Any]) -> bool:
    """Whether some message calls a tool, and each has a role that `conversation` knows."""
    found = [*map(fields, messages)]
    roles = {str(message["role"]).lower() for message in found if "role" in message}
    return roles <= {*_INPUT_ROLES, *_AGENT_ROLES, *_RESULT_ROLES} and any(
        m.get("toolcalls")
        or m.get("functioncall")
        or str(m.get("type")) in _CALL_ITEMS
        or _block_types(m) & _CALL_BLOCKS
        for m in found
    )


class OpenAI:
    """Chat Completions messages, or the items of the Responses API."""

    name = "openai"

    def detect(self, value: Any) -> bool:
        return "messages" in fields(value) or any(map(_is_message, _messages_in(value)))

    def read(self, records: Iterable[Record]) -> Iterator[Trace]:
        records = list(records)
        runs = [r for r in records if isinstance(r.value, list | tuple) or {"messages", "input"} & {*fields(r.value)}]
        if not runs or _is_message(records[0].value):
            yield conversation(records)
            return
        for where, value in records:
            if isinstance(value, list | tuple):
                yield conversation(numbered(list(value), where))
                continue
            run = an_object(value, where, "a run")
            messages = a_list(run, "input" if "input" in run and "messages" not in run else "messages", where)
            trace = conversation(numbered(messages, where), label(run.get("runid", run.get("id"))))
            trace.task = text_of(run.get("system", run.get("instructions")))
            yield trace


class Anthropic(OpenAI):
    name = "anthropic"

    def detect(self, value: Any) -> bool:
        if {"system", "messages"} <= fields(value).keys():
            return True
        own = {*_CALL_BLOCKS, "tool_result", "thinking"}
        return any(_block_types(message) & own for message in _messages_in(value))


_EXIT_CODE = re.compile(r"exit ?code:? (\d+)", re.I)


class TauBench:
    name = "tau-bench"

    def detect(self, value: Any) -> bool:
        return "traj" in fields(value)

    def read(self, records: Iterable[Record]) -> Iterator[Trace]:
        for where, value in records:
            run = an_object(value, where, "a run")
            id = "/".join(filter(None, (label(run.get("taskid")), label(run.get("trial")))))
            yield conversation(numbered(a_list(run, "traj", where), where), id or None)


class WhoAndWhen:
    """A group chat: each message is one step, by the agent in its `name` or else its `role`."""

    name = "who-and-when"

    def detect(self, value: Any) -> bool:
        found = fields(value)
        return "history" in found and not {"messages", "role"} & {*found}

    def read(self, records: Iterable[Record]) -> Iterator[Trace]:
        records = list(records)
        if records and "content" in (first := fields(records[0].value)) and "history" not in first:
            yield _chat(records)
            return
        for where, value in records:
            run = an_object(value, where, "a run")
            history, id = a_list(run, "history", where), label(run.get("questionid"))
            # Other programs call a list of messages a history too, and a group chat's reader would drop its calls.
            trace = (conversation if has_calls(history) else _chat)(numbered(history, where), id)
            trace.task = text_of(run.get("question"))
            yield trace


def _chat(messages: Iterable[Record], id: str | None = None) -> Trace:
    steps: list[Step] = []
    for message in messages:
        steps.append(_turn(message, steps))
    return Trace(steps, id, messages=len(steps))


def _turn(record: Record, earlier: list[Step]) -> Step:
    message, number = an_object(record.value, record.where, "a message"), len(earlier)
    name = a_name(message.get("name") or message.get("role"), record.where, "the message's `name` or `role`")
    if "content" not in message:
        raise TraceError(f"{record.where}: the message's `content` is missing.")
    text, agent = text_of(message["content"]), name.partition(" (")[0]
    if agent.lower() in ("human", "user", "system"):
        return Step(INPUT, name, text=text, message=number)
    if "terminal" not in agent.lower():
        return Step("handoff" if "(->" in name else "decision", name, agent, text=text, message=number)
    step = Step(OUTPUT, name, agent, result=text, message=number)
    if exit_code := _EXIT_CODE.search(text[:200]):
        step.asked_by = next(
            (at for at in range(number - 1, max(number - 6, -1), -1) if "```" in earlier[at].text), None
        )
        step.args = None if step.asked_by is None else "".join(earlier[step.asked_by].text.split("```")[1::2])
        if exit_code[1] != "0":
            step.status, step.error = "error", text.strip().rpartition("\n")[2]
    return step

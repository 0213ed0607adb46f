"""One invocation of a graph: its turn, the resources that its channels are, and when each superstep saw them.

The ledger derives dependencies from the times of reads and writes. Every read in a superstep is dated to its start, so
siblings never depend on each other, in whatever order or process they ran.
"""

import dataclasses
import datetime as dt
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast
from urllib.parse import quote

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import AnyValue, BaseChannel, EphemeralValue, LastValue, UntrackedValue
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.runtime import get_runtime
from langgraph.types import Command, Overwrite, Send, StateSnapshot
from pydantic import BaseModel

from auditable_ledger import clock
from auditable_ledger.tlog.record import Grade, Touch

from ..._tracing.hosted import Hosted
from ..._tracing.resources import storable
from ..langchain.runs import RecordedGraph
from ..langchain.tool_node import checkpointer_of, is_hold

ROOT = "__root__"  # the one channel of a state that has no fields
_KEY = "auditable_turn"
_COORDINATES = "thread_id", "checkpoint_id", "checkpoint_ns"
_MOST_EDITS = 100
MERGE = "merge"  # the scope of a write that adds to the earlier ones
_UUID_EPOCH = dt.datetime(1582, 10, 15, tzinfo=dt.UTC)


def commands_in(output: Any) -> list[Command[Any]]:
    parts = output if isinstance(output, list | tuple) else [output]
    return [part for part in parts if isinstance(part, Command) and part.graph != Command.PARENT]


def updates_in(output: Any) -> Iterator[tuple[Any, Any]]:
    """Channel names and values, before any reducer. LangGraph drops those that name no channel."""
    if isinstance(output, dict):
        yield from output.items()
    elif isinstance(output, Command):
        update = output.update if output.graph != Command.PARENT else None
        is_pairs = isinstance(update, list | tuple) and all(type(p) is tuple and len(p) == 2 for p in update)
        yield from update if is_pairs else updates_in(update)  # type: ignore[misc]
    elif isinstance(output, list | tuple):
        if any(isinstance(part, Command) for part in output):
            for part in output:
                yield from updates_in(part)
    elif isinstance(output, BaseModel):
        fields = type(output).model_fields
        for name, value in output:  # a field that is left at a default of None is not written
            if value is not None or name in output.model_fields_set or fields[name].default is not None:
                yield name, value
    elif dataclasses.is_dataclass(output):
        yield from ((field.name, getattr(output, field.name)) for field in dataclasses.fields(output))


def sends_in(output: Any) -> Iterator[str]:
    for command in commands_in(output):
        targets = command.goto if isinstance(command.goto, list | tuple) else [command.goto]
        yield from (target.node for target in targets if isinstance(target, Send))


def overwrites(value: Any) -> bool:
    """Whether the value replaces a reducer channel's content."""
    if type(value) is dict:
        return "__overwrite__" in value or value.get("type") == "__overwrite__"
    return isinstance(value, Overwrite)


class Turn:
    """A top-level invocation with new input, and all its resumes. Its id is kept in the checkpoints' metadata.

    A node's execution is known by its turn and superstep. Task ids would not do, since a crash or a fork changes them,
    and superstep numbers recur whenever a thread begins afresh.
    """

    def __init__(self, graph: Any, input: Any, config: RunnableConfig | None) -> None:
        self.id, self.input, self._config = clock.new_id(), input, config
        # For a resume: the number of the superstep after its checkpoint, before and after any edit or fork.
        self._first_step: int | None = None
        self._next_step = 0
        own = _coordinates(graph.config) | _coordinates(config)
        self._where = own or _coordinates(var_child_runnable_config.get())
        self.thread = self._where.get("thread_id")
        given = (config or {}).get("configurable") or {}
        if "checkpoint_ns" in own and not checkpointer_of(config):  # the user's own config, for a paused subgraph
            self._where = {"thread_id": self.thread, "checkpoint_id": given.get("checkpoint_map", {}).get("")}
        is_on_top = self.thread is not None and "checkpoint_ns" not in self._where
        self._is_saved = is_on_top and bool(checkpointer_of(config) or not isinstance(graph.checkpointer, bool | None))
        self._edits = 0

    @property
    def config(self) -> RunnableConfig | None:
        if not self._is_saved:
            return self._config
        given = self._config or {}
        return {**given, "configurable": {**(given.get("configurable") or {}), _KEY: self.id}}

    def checkpoint_to_read(self) -> RunnableConfig | None:
        resumes = self._is_saved and (self.input is None or isinstance(self.input, Command))
        saver = {CONFIG_KEY_CHECKPOINTER: found} if (found := checkpointer_of(self._config)) else {}
        return {"configurable": self._where | saver} if resumes else None

    def resume_from(self, state: StateSnapshot) -> RunnableConfig | None:
        """Returns an earlier checkpoint to read, if no superstep made this one."""
        about = cast(dict[str, Any], state.metadata or {})
        if not self._edits:
            self._answer_holds_alone(state)
            self._next_step = about.get("step", 0) + 1
        is_edit = about.get("source") in ("fork", "update") and state.tasks  # with no task left, the turn was over
        if is_edit and state.parent_config and self._edits < _MOST_EDITS:
            self._edits += 1
            return state.parent_config
        if about:
            self.id = about.get(_KEY) or state.config["configurable"]["checkpoint_id"]
            self._first_step = about["step"] + 1
        return None

    def number_of(self, step: int) -> int:
        """What the first superstep to run is known by. If the checkpoint's tasks were all done, it is a later one."""
        may_fork = "checkpoint_id" in self._where and getattr(self.input, "resume", None) is None
        is_resumed = step == self._next_step or (may_fork and step == self._next_step + 1)
        return self._first_step if is_resumed and self._first_step is not None else step

    def _answer_holds_alone(self, state: StateSnapshot) -> None:
        """A value that resumes a held call must not go on to answer a later question in the same node."""
        answer = self.input and self.input.resume
        if answer is not None and state.interrupts and all(map(is_hold, state.interrupts)):
            ids = dict.fromkeys([interrupt.id for interrupt in state.interrupts], True)
            if not (isinstance(answer, dict) and answer and answer.keys() <= ids.keys()):
                self.input = dataclasses.replace(self.input, resume=ids)


def _coordinates(config: Any) -> dict[str, Any]:
    settings = {**config, **(config.get("configurable") or {})} if config else {}
    return {name: settings[name] for name in _COORDINATES if settings.get(name) not in (None, "")}


class Channels:
    """The state channels of one graph."""

    def __init__(self, all_of_them: Mapping[str, Any]) -> None:
        state = {
            name: channel
            for name, channel in all_of_them.items()
            if isinstance(channel, BaseChannel) and (name == ROOT or not name.startswith(("__", "branch:", "join:")))
        }
        self.names = frozenset(state)
        replacing = LastValue, AnyValue, EphemeralValue, UntrackedValue
        self.reducers = frozenset(name for name, channel in state.items() if not isinstance(channel, replacing))


class Invocation(RecordedGraph):
    def __init__(
        self,
        host: Hosted,
        nodes: frozenset[str],
        channels: Channels,
        turn: Turn,
        outer: "tuple[Invocation, str] | None",
    ) -> None:
        """`outer`: for a graph that is itself a node, the invocation around it and when that node's superstep began."""
        super().__init__(host, nodes)
        self.channels, self.turn, self._outer = channels, turn, outer
        # What identifies the call that it is made in, and which of that call's graphs it is.
        self.above: tuple[str | int, ...] = ()
        if call := host.frame().call if outer else host.outer.call:
            part = call.part()
            self.above = (*call.identity, part, call.take(f"graph {part}"))
        self.paused = self.awaits_stream = False
        self.resumed = False
        self.first_step: int | None = None
        self._prefix = ""
        self._began: dict[int, str] = {}
        self.writers: dict[str, list[str]] = {}  # kept for a subgraph alone
        # By superstep: each step that may have sent a payload, with the nodes that it was seen to send to.
        self.senders: dict[int, list[tuple[str, frozenset[str] | None]]] = {}

    def superstep(self, number: int, now: str, config: RunnableConfig) -> str:
        """When the superstep began."""
        if began := self._began.get(number):
            return began
        return self._began.setdefault(number, now if self._began else self._first(number, now, config))

    def _first(self, number: int, now: str, config: RunnableConfig) -> str:
        self.started, self.first_step = True, number
        saver, info = checkpointer_of(config), get_runtime().execution_info
        if not (saver and info):
            self._prefix = f"state/{self.host.id}/"
            return now
        scope = "|".join(filter(None, [str(info.thread_id), info.checkpoint_ns.rpartition("|")[0]]))
        self._prefix = f"state/{quote(storable(scope), safe='|:@[] ')}/"
        saved_at = _time_of(info.checkpoint_id)
        self.resumed = saved_at is not None and saved_at < self.host.started_at
        if self.resumed or number > 1:
            self._note_input(min(saved_at or now, self.host.started_at))
        return saved_at if saved_at and self.resumed else now

    def _note_input(self, at: str) -> None:
        """On a thread with a past, input replaces what earlier nodes wrote."""
        if self._outer is None:
            at = clock.after(at, -1e-6)
            for name, _ in updates_in(self.turn.input):
                if name in self.channels.names and name not in self.channels.reducers:
                    self.host.touches.append(Touch(self.host.id, self._prefix + name, "write", "observed", at))

    def reads(self, step: str, names: Iterable[str], grade: Grade, at: str) -> list[Touch]:
        """In a subgraph, a shared channel holds what the outer graph wrote until an inner node replaces that."""
        touches = []
        for name in names:
            outer = self._outer if self._outer and name in self._outer[0].channels.names else None
            if outer is None or name in self.writers or self.resumed:
                touches.append(Touch(step, self._prefix + name, "read", grade, at))
            if outer and (name not in self.writers or name in self.channels.reducers):
                touches += outer[0].reads(step, [name], grade, outer[1])
        return touches

    def write(self, step: str, name: str, value: Any) -> Touch:
        """Its time is set when the node ends."""
        merges = name in self.channels.reducers and not overwrites(value)
        if self._outer:
            self.writers[name] = [*self.writers.get(name, ()), step] if merges else [step]
        return Touch(step, self._prefix + name, "write", "observed", "", MERGE if merges else None)


def _time_of(checkpoint_id: str) -> str | None:
    """A checkpoint's id is a version 6 UUID, which holds the time at which it was made."""
    try:
        number = uuid.UUID(checkpoint_id).int
    except ValueError:
        return None
    if (number >> 76) & 0xF != 6:
        return None
    ticks = (number >> 80) << 12 | (number >> 64) & 0xFFF
    return f"{_UUID_EPOCH + dt.timedelta(microseconds=ticks // 10):%Y-%m-%dT%H:%M:%S.%f}Z"

"""One invocation of a graph: the resources that its channels are, and when each superstep saw them.

The ledger derives dependencies from the times of reads and writes. Every read in a superstep is dated to its start, so
siblings never depend on each other, in whatever order or process they ran.
"""

import datetime as dt
import uuid
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from langchain_core.runnables import RunnableConfig
from langgraph.channels import AnyValue, BaseChannel, EphemeralValue, LastValue, UntrackedValue
from langgraph.runtime import get_runtime

from auditable_ledger import clock
from auditable_ledger.tlog.record import Grade, Touch

from ..._tracing.hosted import Hosted
from ..._tracing.resources import storable
from ..langchain.holds import checkpointer_of
from ..langchain.open_runs import RecordedGraph
from .turns import Turn
from .updates import ROOT, overwrites, updates_in

MERGE = "merge"  # the scope of a write that adds to the earlier ones
_UUID_EPOCH = dt.datetime(1582, 10, 15, tzinfo=dt.UTC)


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

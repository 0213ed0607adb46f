"""One execution of a node: its step, with the channels that it read and wrote."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand

from auditable_ledger.tlog.record import Grade

from ..._context import Frame
from ..._tracing.hosted import Hosted
from ..._tracing.resources import Declaration
from ..._tracing.span import NOTHING, report_loss
from ..._tracing.wrapping import Target
from ..._values import kinds
from ..._values.digest import fingerprint
from ..langchain.handler import AuditHandler
from ..langchain.holds import checkpointer_of
from ..langchain.identities import NodeCall
from ..langchain.messages import plain_value
from .invocation import Invocation
from .updates import ROOT, sends_in, updates_in
from .watching import Lookups, watched


@dataclass
class Place:
    """What a graph says about one of its nodes."""

    name: str
    offered: frozenset[str]
    # `declared` if the node's input schema narrows the state, else `inferred`.
    grade: Grade
    has_router: bool
    # What the routers that can send it a payload may read.
    routed_on: frozenset[str]
    is_subgraph: bool
    declaration: Declaration | None
    handler: AuditHandler
    # Set if the node's function can be given a stand-in for its state.
    lookups: Lookups | None = None
    # It is a tool node behind a binding or fallbacks, which could catch the node's own pause.
    wraps_tools: bool = False
    decorated: list[Target] = field(default_factory=list)

    def is_own(self, target: Target) -> bool:
        return any(target.name == own.name for own in self.decorated)


class Execution(Hosted):
    stand_in: Any = None
    inner: Invocation | None = None  # set by a subgraph, when it begins

    def __init__(self, graph: Invocation, place: Place, input: Any, config: RunnableConfig) -> None:
        super().__init__("node", place.name, graph.host.frame(), owns=place.is_own if place.decorated else None)
        self.graph, self.place, self._input, self._config = graph, place, input, config
        self._about = config["metadata"]
        self._number = self._about["langgraph_step"]
        self._was_sent = self._about["langgraph_path"][0] == "__pregel_push"
        self.began = graph.superstep(self._number, self.started_at, config)
        self._seen: set[Any] = set()
        if self._was_sent:
            self.given({"input": plain_value(input)})
        elif place.lookups:
            self.stand_in = watched(input, place.lookups, place.offered, self._seen)
        if place.declaration:
            self.declared(place.declaration, _by_name(input))

    def _frame_at(self, step: str | None, seat: list[tuple[str, str]] | None = None) -> Frame:
        if self.call is self.outer.call:  # most nodes call nothing, and need no identity
            self.call = self._identity()
        return super()._frame_at(step, seat)

    def _identity(self) -> NodeCall:
        graph, namespace = self.graph, self._about["langgraph_checkpoint_ns"]
        caller = namespace.rpartition("|")[0]
        number = graph.turn.number_of(self._number) if self._number == graph.first_step else self._number
        place = self.name, number, str(self._about["langgraph_path"])
        # A subgraph's steps recur in each call of it. A caller that is not recorded is known only by its task id.
        call = NodeCall(*(graph.above or [caller] if caller else [graph.turn.id]), *place)
        call.namespace, call.above = namespace, graph.above
        if checkpointer_of(self._config):
            call.thread = str(self._config["configurable"].get("thread_id")), ""  # its identity has the turn
        return call

    def finish(self, error: BaseException | None, output: Any) -> None:
        result, inner = NOTHING, self.inner
        if isinstance(error, ParentCommand):
            output, inner = error.args[0], None
        elif isinstance(error, GraphBubbleUp):
            self.graph.paused = True
        try:
            self._note_reads()
            if output is not NOTHING:
                self._note_writes(output, inner)
                result = plain_value(output)
        except Exception as failure:
            report_loss(failure)
        self.end(error, result)

    def _note_reads(self) -> None:
        graph, place = self.graph, self.place
        if self.stand_in is not None:
            self.touches += graph.reads(self.id, place.offered & self._seen, "observed", self.began)
        elif self._was_sent:
            senders = graph.senders.get(self._number - 1, [])
            known = [step for step, targets in senders if targets and place.name in targets]
            for step in known or [step for step, targets in senders if targets is None]:
                self.depends_on(step, "observed" if known else "inferred")
            if not known:
                self.touches += graph.reads(self.id, place.routed_on, "inferred", self.began)
        elif self.inner is None:  # a subgraph's own nodes say what they read
            self.touches += graph.reads(self.id, place.offered, place.grade, self.began)

    def _note_writes(self, output: Any, inner: Invocation | None) -> None:
        graph, is_dict = self.graph, type(output) is dict
        names = graph.channels.names
        if ROOT in names and output is not None:
            self.touches.append(graph.write(self.id, ROOT, output))
        for name, value in output.items() if is_dict else updates_in(output):
            if name in names:
                for step in self._writers_inside(inner, name, value) if inner else [self.id]:
                    self.touches.append(graph.write(step, name, value))
        targets = None if is_dict else frozenset(sends_in(output))
        if targets or self.place.has_router:
            graph.senders.setdefault(self._number, []).append((self.id, targets or None))

    def _writers_inside(self, inner: Invocation, name: str, value: Any) -> list[str]:
        """A subgraph returns its whole state. One that is resumed may have changed a part in another process."""
        if name in inner.writers or not inner.resumed:
            return inner.writers.get(name, [])
        return [self.id] if fingerprint(value) != fingerprint(_by_name(self._input).get(name)) else []


def _by_name(state: Any) -> Mapping[str, Any]:
    if isinstance(state, dict):
        return state
    kind = kinds.kind_of(type(state))
    return kinds.fields_of(state, kind) if kind in ("dataclass", "model") else {"input": state}

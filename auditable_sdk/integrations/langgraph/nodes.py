"""A runnable that stands in for a node's own. Each execution is a step, with the channels that it read and wrote."""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt import ToolNode

from auditable_ledger.tlog.record import Grade

from ..._context import Frame
from ..._tracing.hosted import Hosted, inside
from ..._tracing.resources import Declaration
from ..._tracing.span import NOTHING, report_loss
from ..._tracing.wrapping import Target, declaration_of
from ..._values import kinds
from ..._values.digest import fingerprint
from .._host import Outcome, outcome_of
from ..langchain.handler import AuditHandler, attached, to_attach
from ..langchain.messages import plain_value
from ..langchain.runs import NodeCall, recorded_graph
from ..langchain.tool_node import checkpointer_of, gathered_holds, pause_for
from .invocation import ROOT, Invocation, sends_in, updates_in
from .watching import Lookups, lookups_of, watched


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


def functions_of(runnable: Any) -> list[Any]:
    """The user's functions behind a plain node or a router: one, or a sync and an async one."""
    if type(runnable).__name__ != "RunnableCallable":
        return []
    sync, other = runnable.func, runnable.afunc
    is_adapter = sync is not None and getattr(other, "__wrapped__", None) is sync
    return [function for function in (sync, None if is_adapter else other) if function is not None]


class RecordedNode(Runnable[Any, Any]):
    def __init__(self, bound: Any, place: Place) -> None:
        self.bound, self.place, self.name = bound, place, place.name
        functions = functions_of(bound)
        # LangGraph's cache tells nodes apart by these names.
        named = bound.func if functions or isinstance(bound, ToolNode) else bound
        if name := getattr(named, "__qualname__", None):
            vars(self).update(__module__=named.__module__, __qualname__=name)
        place.decorated = [found.target for function in functions if (found := declaration_of(function))]
        if len(functions) == 1 and not bound.trace and bound.recurse:
            place.lookups = lookups_of(functions[0])
            # If the function returns a runnable, LangGraph calls that with the state, which must be the real one.
            self._direct = copy.copy(bound)
            self._direct.recurse = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "bound":
            raise AttributeError(name)
        return getattr(self.bound, name)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with _Around(self.place, input, config) as around:
            if around.stand_in is None:
                around.output = self.bound.invoke(input, config, **kwargs)
            else:
                around.output = self._direct.invoke(around.stand_in, config, **kwargs)
                if follower := around.returned_runnable():
                    around.output = follower.invoke(input, config)
        return around.output

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with _Around(self.place, input, config) as around:
            if around.stand_in is None:
                around.output = await self.bound.ainvoke(input, config, **kwargs)
            else:
                around.output = await self._direct.ainvoke(around.stand_in, config, **kwargs)
                if follower := around.returned_runnable():
                    around.output = await follower.ainvoke(input, config)
        return around.output

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        if self.place.lookups:
            yield self.invoke(input, config, **kwargs)
            return
        with _Around(self.place, input, config) as around:
            chunks = list(self.bound.stream(input, config, **kwargs))
            around.output = _joined(chunks)
        yield from chunks

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        if self.place.lookups:
            yield await self.ainvoke(input, config, **kwargs)
            return
        with _Around(self.place, input, config) as around:
            chunks = [chunk async for chunk in self.bound.astream(input, config, **kwargs)]
            around.output = _joined(chunks)
        for chunk in chunks:
            yield chunk


def _joined(chunks: list[Any]) -> Any:
    """As LangGraph joins a node's chunks before it writes them."""
    whole = None
    for chunk in chunks:
        try:
            whole = chunk if whole is None else whole + chunk
        except TypeError:
            whole = chunk
    return whole


class _Around:
    """Puts a node's work inside its step, and turns a call that is held for review into a pause."""

    stand_in: Any = None
    output: Any = NOTHING
    _step: Execution | None = None
    _holds: list[Outcome] | None = None

    def __init__(self, place: Place, input: Any, config: RunnableConfig | None) -> None:
        graph, self._config = recorded_graph.get(), config
        if type(graph) is Invocation and config:  # else it is called by hand, as in a unit test
            try:
                self._step = Execution(graph, place, input, config)
                self.stand_in = self._step.stand_in
            except Exception as error:
                report_loss(error)

    def returned_runnable(self) -> Any:
        if type(self.output) is dict or not isinstance(self.output, Runnable) or not self._step:
            return None
        follower, self.output, self._step.stand_in = self.output, NOTHING, None
        return follower

    def __enter__(self) -> Self:
        if step := self._step:
            self._tokens = inside.set(step), attached.set(to_attach(step.place.handler))
            if step.place.wraps_tools:
                self._holds = []
                self._gathering = gathered_holds.set(self._holds)
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if (step := self._step) is None:
            return
        if inside.get() is step:  # the collector closes an abandoned coroutine in another context
            inside.reset(self._tokens[0])
            attached.reset(self._tokens[1])
            if self._holds is not None:
                gathered_holds.reset(self._gathering)
        holds = self._holds if error is None else None
        if error and (outcome := outcome_of(step, error)).kind == "held" and checkpointer_of(self._config):
            holds = [outcome]
        if holds:
            step.finish(pause := pause_for(holds), NOTHING)
            raise pause from None
        step.finish(error, self.output)

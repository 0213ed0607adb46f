"""A runnable that stands in for a node's own, and records each execution of it."""

import copy
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self, cast

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.prebuilt import ToolNode

from ..._gate.errors import ReviewRequired
from ..._tracing.hosted import inside
from ..._tracing.span import NOTHING, report_loss
from ..._tracing.wrapping import declaration_of
from ..langchain.answering import gathered_holds
from ..langchain.handler import attached, to_attach
from ..langchain.holds import checkpointer_of, pause_for
from ..langchain.open_runs import recorded_graph
from .execution import Execution, Place
from .invocation import Invocation
from .watching import lookups_of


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
    _holds: list[ReviewRequired] | None = None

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
        is_held = isinstance(error, ReviewRequired) and not error.doubt and checkpointer_of(self._config)
        if holds := self._holds if error is None else [cast(ReviewRequired, error)] if is_held else None:
            step.finish(pause := pause_for(holds), NOTHING)
            raise pause from None
        step.finish(error, self.output)

"""Where the running code stands in an instrumented crew.

CrewAI copies the context into each thread that it starts, so a place that is set in a hook reaches all the work
beneath it. It has no hook for some exits, such as a cancellation, so a place is checked before it is believed.
"""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec

from crewai.utilities.crew.crew_context import get_crew_context

from ..._tracing.hosted import Hosted
from ..._tracing.resources import Declaration
from ..._tracing.span import NOTHING, report_loss

P = ParamSpec("P")


class Place:
    """A step, and what the steps inside it need to know."""

    def __init__(self, step: Hosted, parent: "Place | None") -> None:
        self.step, self.parent = step, parent
        self.declared: dict[str, Declaration] = parent.declared if parent else {}
        # An object that CrewAI makes for each kickoff, and takes away however that ends. None in a replay.
        self.kickoff_context = get_crew_context()
        self.lock = threading.RLock()
        # Those inside it that have no end of their own if it fails.
        self.dependants: list[Place] = []

    def enter(self) -> None:
        _place.set(self)

    def leave(self) -> None:
        _place.set(self.parent)

    def is_current(self) -> bool:
        """Whether CrewAI's hooks and events concern this place, and not another crew that was started inside it."""
        context = get_crew_context()
        return context is self.kickoff_context and not (context is None and self.step.ended)

    def surrounds(self) -> bool:
        return self.is_current()

    def end(self, error: BaseException | str | None = None, result: Any = NOTHING, status: str | None = None) -> None:
        with self.lock:
            for place in self.dependants:
                place.end(error, status=status)
            self.dependants.clear()
            self.step.end(error, result, status)


_place: ContextVar[Place | None] = ContextVar("auditable_crewai_place", default=None)


def around() -> Place | None:
    place = _place.get()
    while place and not place.surrounds():
        place = place.parent
    return place


def here() -> Place | None:
    place = around()
    return place if place and place.is_current() else None


def find_step() -> Hosted | None:
    place = around()
    return place.step if place else None


def role_of(agent: Any) -> str:
    return " ".join(str(agent.role).split())  # YAML leaves line breaks in it


def observing(hook: Callable[P, None]) -> Callable[P, None]:
    """CrewAI would swallow a hook's failure and raise a sink's. Here either becomes a `gap` record."""

    @functools.wraps(hook)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            hook(*args, **kwargs)
        except Exception as error:
            report_loss(error)

    return guarded

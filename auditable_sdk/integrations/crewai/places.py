"""Where the running code stands in an instrumented crew, and in which try of its work.

CrewAI copies the context into each thread that it starts, so a place that is set in a hook reaches all the work
beneath it. It has no hook for some exits, such as a cancellation, so a place is checked before it is believed.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

from crewai.utilities.crew.crew_context import get_crew_context

from ..._context import HostCall
from ..._tracing.hosted import Hosted
from ..._tracing.resources import Declaration
from ..._tracing.span import NOTHING, report_loss

P = ParamSpec("P")
T = TypeVar("T")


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


class Retryable(HostCall):
    """A piece of work inside `whole`, which says which gated calls with no key are repeats.

    CrewAI has no id for a tool call, and it retries at three levels. Within one task, the first payment with given
    arguments is number 0, the next is number 1, and so on. Whatever is tried again (a tool, a coworker's work, the
    whole task) starts from the numbers that it had, so its gates find their earlier actions. A model that asks twice
    on purpose gets two numbers, and two effects.
    """

    def __init__(self, whole: HostCall) -> None:
        super().__init__(*whole.identity)
        self._whole = whole
        self._lock = threading.Lock()
        self._drawn: dict[str, list[int]] = {}
        self._used: set[tuple[str, int]] = set()

    def take(self, args_digest: str) -> int:
        with self._lock:
            drawn = self._drawn.setdefault(args_digest, [])
            ordinal = next((n for n in drawn if (args_digest, n) not in self._used), None)
            if ordinal is None:
                drawn.append(ordinal := self._whole.take(args_digest))
            self._used.add((args_digest, ordinal))
            return ordinal

    def give_back(self, args_digest: str, ordinal: int) -> None:
        with self._lock:
            self._used.discard((args_digest, ordinal))

    def again(self) -> None:
        with self._lock:
            self._used.clear()

    def finish(self, *, failed: bool) -> None:
        """If the model was told of a failure, its asking again is one more try, and not a second call."""
        with self._lock:
            for args_digest, drawn in self._drawn.items():
                for ordinal in [n for n in drawn if failed or (args_digest, n) not in self._used]:
                    drawn.remove(ordinal)
                    self._whole.give_back(args_digest, ordinal)


class Beside(Generic[T]):
    """A value for each object, for as long as that very object lives. CrewAI's compare by value, or have no hash."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def set(self, owner: object, value: T) -> None:
        self.setdefault(owner, value)
        self._values[id(owner)] = value

    def setdefault(self, owner: object, value: T) -> T:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None)
        return self._values.setdefault(id(owner), value)

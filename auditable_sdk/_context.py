"""Where the running code stands: in which run, and inside which step.

One execution of a framework's tool call or node, by which a gate with no key recognises a repeat.
"""

import itertools
from contextvars import ContextVar

from msgspec import Struct

from auditable_ledger.tlog.record import Decision


class HostCall:
    """`identity` is the same when the framework executes the call again, and differs for any other call in the run.

    Make a new HostCall for each execution: it counts the identical gated calls that are made in one.
    """

    def __init__(self, *identity: str | int) -> None:
        self.identity = identity
        # Set if a checkpoint can resume the call, perhaps inside another run: its thread, and its turn on that.
        self.thread: tuple[str, str] | None = None
        self.decision: Decision | None = None
        self._taken: dict[tuple[str, int], object] = {}

    def part(self) -> str:
        """Names the part of the execution that is running, if the framework may skip some parts when it resumes."""
        return ""

    def take(self, args_digest: str) -> int:
        """The ordinal of a gated call among those with the same gate and arguments."""
        mine = object()
        return next(n for n in itertools.count() if self._taken.setdefault((args_digest, n), mine) is mine)

    def give_back(self, args_digest: str, ordinal: int) -> None:
        """For a call that did not return. If it is made again, that is a retry and not a second call."""
        del self._taken[args_digest, ordinal]


RUN_SCOPE = "run"


class Frame(Struct, frozen=True):
    run: str
    agent: str | None = None
    step: str | None = None
    # Which gates may take a read made here as their snapshot. See `auditable_ledger.record.Touch`.
    scope: str | None = RUN_SCOPE
    # Secrets met by the enclosing calls, to be masked wherever they are passed on.
    secrets: tuple[str, ...] = ()
    # True while a sweep or a replay only looks: it must add nothing to the ledger.
    silent: bool = False
    # Gathers the secrets met by the calls inside, to be masked in this step's own result and error.
    learned: list[str] | None = None
    call: HostCall | None = None
    # The id and name of a framework's step, for the one decorated call that takes it over.
    seat: list[tuple[str, str]] | None = None


current: ContextVar[Frame | None] = ContextVar("auditable_frame", default=None)

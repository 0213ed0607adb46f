"""What surrounds the running code: the leases that it may re-enter, and the action that it carries out."""

import contextlib
import random
import time
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace

from auditable_ledger.errors import Unavailable
from auditable_ledger.leases import Holder

from ..capture import context, settings
from ..capture.context import Frame
from .action import Action, copy_of
from .runner import Runner

_jitter = random.SystemRandom()  # leaves the program's seeded generator alone


@dataclass(frozen=True)
class Scope:
    holder: Holder | None = None
    action: Action | None = None
    enclosing: tuple[str, ...] = ()  # ids of the actions whose functions are running
    undoes: str | None = None  # the action being compensated


_OUTSIDE = Scope()
current: ContextVar[Scope] = ContextVar("auditable_scope", default=_OUTSIDE)


def current_action() -> Action:
    """The action that the calling gated function is carrying out."""
    action = current.get().action
    if action is None:
        raise RuntimeError("current_action() works only inside a function decorated with @gate.")
    return copy_of(action)


@contextlib.contextmanager
def entered(frame: Frame | None, scope: Scope) -> Iterator[None]:
    tokens = context.current.set(frame), current.set(scope)
    try:
        yield
    finally:
        # The collector closes an abandoned coroutine in another context, which we never changed.
        with contextlib.suppress(ValueError):
            context.current.reset(tokens[0])
            current.reset(tokens[1])


def only_looking() -> contextlib.AbstractContextManager[None]:
    """Tools called in this block are not recorded."""
    return entered(Frame("", scope=None, silent=True), current.get())


class Leased(Exception):
    """A lease stayed with someone else."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(name, why)
        self.name, self.why = name, why


async def acquire(runner: Runner, names: Collection[str], timeout: float) -> contextlib.ExitStack:
    """Take all the leases, holding none of them while it waits. Leaving the result frees them."""
    leases, scope = settings.client().leases, current.get()
    holder = Holder(scope.holder)
    deadline, pause = time.monotonic() + timeout, 0.0005
    with contextlib.ExitStack() as held:
        held.callback(leases.release, holder)
        while True:
            try:
                taken = leases.try_acquire(holder, names)
            except OSError as error:
                where = settings.client().directory
                raise Unavailable(f"leases in {where} cannot be taken: {error}. Check its permissions.") from None
            if taken is None:
                break
            if not runner.is_async and leases.is_held_by_this_thread(taken):
                why = "by a call that cannot go on while this thread waits. Make this gate async, or use a thread"
                raise Leased(taken, f"is leased {why}")
            if (left := deadline - time.monotonic()) <= 0:
                raise Leased(taken, f"stayed leased to another call for {timeout:g} s. Retry, or raise lease_timeout")
            await runner.sleep(min(pause * _jitter.uniform(0.5, 1.5), left))
            pause = min(pause * 1.5, 0.01)
        held.enter_context(entered(context.current.get(), replace(scope, holder=holder)))
        return held.pop_all()


def on_resource(name: str) -> str:
    return f"resource:{name}"

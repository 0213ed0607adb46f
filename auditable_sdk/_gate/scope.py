"""What surrounds the running code: the leases that it may re-enter, and the action that it carries out."""

import random
import time
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from auditable_ledger.client.client import Client
from auditable_ledger.errors import Unavailable
from auditable_ledger.ipc.leases import Holder
from auditable_ledger.names import fold

from .. import _context
from .._config import settings
from .._context import Frame, Secrets
from .action import Action, copy_of
from .runner import Runner

_FIRST_PAUSE = 0.0005
_jitter = random.SystemRandom()  # leaves the program's seeded generator alone


class Scope(NamedTuple):
    holder: Holder | None = None
    action: Action | None = None
    enclosing: tuple[str, ...] = ()  # ids of the actions whose functions are running
    undoes: str | None = None  # the action being compensated
    judging: Any = None  # the Judgement so far, while a policy runs, for the span auditors


_OUTSIDE = Scope()
current: ContextVar[Scope] = ContextVar("auditable_scope", default=_OUTSIDE)


def current_action() -> Action:
    """The action that the calling gated function is carrying out."""
    action = current.get().action
    if action is None:
        raise RuntimeError("current_action() works only inside a function decorated with @gate.")
    return copy_of(action)


class entered:
    def __init__(self, frame: Frame | None, scope: Scope) -> None:
        self._frame, self._scope = frame, scope

    def __enter__(self) -> Self:
        self._tokens = _context.current.set(self._frame), current.set(self._scope)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            _context.current.reset(self._tokens[0])
            current.reset(self._tokens[1])
        except ValueError:
            pass  # the collector closes an abandoned coroutine in another context, which we never changed


class Lease(entered):
    """Leases that are held until the block ends, and that gates inside it may re-enter."""

    def __init__(self, client: Client, holder: Holder, waited: bool) -> None:
        super().__init__(_context.current.get(), current.get()._replace(holder=holder))
        self._client, self._holder, self.waited = client, holder, waited

    def __exit__(self, *_: object) -> None:
        self._client.release(self._holder)
        super().__exit__()


def only_looking(secrets: Secrets | None = None) -> entered:
    """Tools called in this block are not recorded."""
    return entered(Frame("", scope=None, secrets=secrets, silent=True), current.get())


class Leased(Exception):
    """A lease stayed with someone else."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(name, why)
        self.name, self.why = name, why


async def acquire(
    runner: Runner,
    names: Collection[str],
    timeout: float,
    give_up: Callable[[], bool] = lambda: False,
    *,
    settling: bool = False,
    patience: float | None = None,
) -> Lease:
    """Take all the leases, holding none of them while it waits. Leaving the result frees them.

    In a fleet, `settling` borrows those of an unreachable host's action, and `patience` is for a silent ledger.
    """
    client, holder = settings.client(), Holder(current.get().holder)
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
    try:
        while True:
            try:
                taken, by = client.leases.try_acquire(holder, names), "another call. Retry, or raise lease_timeout"
                if taken and not runner.is_async and client.leases.is_held_by_this_thread(taken):
                    why = "by a call that cannot go on while this thread waits. Make this gate async, or use a thread"
                    raise Leased(taken, f"is leased {why}")
                if taken is None and client.directory.store:
                    elsewhere = await runner.blocking(client.lease_in_fleet, holder, names, settling, patience)
                    if elsewhere:
                        taken, by = elsewhere.name, elsewhere.by
                        client.release(holder)
            except OSError as error:
                message = f"leases in {client.directory} cannot be taken: {error}. Check its permissions."
                raise Unavailable(message) from None
            if taken is None:
                break
            if (left := deadline - time.monotonic()) <= 0 or give_up():
                raise Leased(taken, f"stayed leased for {timeout:g} s to {by}")
            await runner.sleep(min(pause * _jitter.uniform(0.5, 1.5), left))
            pause = min(pause * 1.5, 0.01)
        return Lease(client, holder, waited=pause > _FIRST_PAUSE)
    except BaseException:
        client.release(holder)
        raise


def on_resource(name: str) -> str:
    return f"resource:{fold(name)}"

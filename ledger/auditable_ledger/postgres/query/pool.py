"""Keep a connection for a moment after a read, since reads come in bursts and connecting costs more than most.

It is soon closed: a fleet has many processes, and a server has few connections.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator

from ...address import Address
from ...errors import Busy
from .. import connection  # noqa: F401 (first, since it explains a missing driver)
from .session import Session

KEPT_SECONDS = 2.0
_MOST_KEPT = 3


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle: list[tuple[Session, float]] = []
        self.is_tended = False

    def take(self, address: Address) -> Session | None:
        with self.lock:
            for place in reversed(range(len(self.idle))):
                if self.idle[place][0].address.url == address.url:
                    return self.idle.pop(place)[0]
        return None

    def keep(self, session: Session) -> None:
        with self.lock:
            self.idle.append((session, time.monotonic()))
            if len(self.idle) > _MOST_KEPT:
                self.idle.pop(0)[0].raw.close()
            if not self.is_tended:
                with contextlib.suppress(RuntimeError):  # the interpreter is ending
                    threading.Thread(target=self._tend, name="auditable-reader", daemon=True).start()
                    self.is_tended = True

    def _tend(self) -> None:
        while True:
            time.sleep(KEPT_SECONDS / 4)
            with self.lock:
                while self.idle and time.monotonic() - self.idle[0][1] > KEPT_SECONDS:
                    self.idle.pop(0)[0].raw.close()
                if not self.idle:
                    self.is_tended = False
                    return

    def close(self) -> None:
        with self.lock:
            while self.idle:
                self.idle.pop()[0].raw.close()


_pool = _Pool()
_inherited: list[_Pool] = []  # a child must neither use its parent's connections nor close them


def _after_fork() -> None:
    global _pool
    _inherited.append(_pool)
    _pool = _Pool()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(lambda: _pool.close())


@contextlib.contextmanager
def session_with(address: Address, seconds: float | None, by_index: bool) -> Iterator[Session]:
    pool = _pool
    session = pool.take(address)
    try:
        if session:
            try:
                session.begin(seconds, by_index)
            except Busy:  # the server has restarted since
                session.raw.close()
                session = None
        if not session:
            session = Session(address)
            session.begin(seconds, by_index)
        yield session
    finally:
        if session and pool is _pool:
            session.end()
            if not session.raw.closed:
                pool.keep(session)

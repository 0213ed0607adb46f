"""A process's side of a fleet's leases. What it holds on its own host, it asks its sidecar to hold on all."""

import os
import threading
import time
from collections.abc import Collection
from hashlib import sha256

from .. import clock
from ..ipc import protocol
from ..ipc.leases import ALIVE, Holder, alive
from .client import Client

_WATCH_EVERY = 0.5


def extend(
    client: Client, holder: Holder, names: Collection[str], settling: bool, timeout: float | None
) -> protocol.Taken | None:
    """The holder has these leases on this host. It must call `release`, whatever comes of this."""
    holder.id = clock.new_id()
    client.leases.try_acquire(holder, [alive(holder.id)])
    step = next((name.removeprefix(ALIVE) for name in names if name.startswith(ALIVE)), None)
    digests = {sha256(n.encode(errors="surrogatepass")).hexdigest(): n for n in names if not n.startswith(ALIVE)}
    keys = [digest for digest, name in digests.items() if not name.startswith("resource:")]
    within = [outer.id for outer in holder.ancestors if outer.id]
    ask = protocol.Lease(holder.id, within, [*digests], keys, step, settling)
    _keeper.add(holder, client)
    taken: protocol.Taken | None = client.ask(ask, protocol.Taken | None, timeout=timeout)  # type: ignore[arg-type]
    if taken:
        _keeper.remove(holder)
    return taken and protocol.Taken(digests[taken.name], taken.by)


def release(client: Client, holder: Holder) -> None:
    client.leases.release(holder)
    if holder.id and _keeper.remove(holder):
        client.tell(protocol.Released())


class _Keeper:
    """Starts the sidecar again while leases are held. With none, the host would look unreachable."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._clients: dict[Holder, Client] = {}
        self._lock = threading.RLock()
        self._watching = False

    def add(self, holder: Holder, client: Client) -> None:
        with self._lock:
            self._clients[holder] = client
            if not self._watching:
                try:
                    threading.Thread(target=self._watch, name="auditable-keeper", daemon=True).start()
                except RuntimeError:  # the interpreter is shutting down
                    return
                self._watching = True

    def remove(self, holder: Holder) -> bool:
        with self._lock:
            return self._clients.pop(holder, None) is not None

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_EVERY)
            with self._lock:
                if not (clients := set(self._clients.values())):
                    self._watching = False
                    return
            for client in clients:
                client.wake()


_keeper = _Keeper()
os.register_at_fork(after_in_child=_keeper.forget)

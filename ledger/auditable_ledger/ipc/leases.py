"""Exclusive leases on names, across threads, tasks and processes.

Between processes a lease is a lock on one byte of a file: see `system.py`. So the
kernel frees a dead holder's leases, and neither a restart of the sidecar nor a tool
that reads the file touches them. A forked child closes its copy, and inherits none.

Within a process a table says who holds each. Each path has one table and one descriptor.
"""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from hashlib import blake2b

from ..directory import Directory
from ..system import EXCLUSIVE, UNLOCKED, is_open, is_same_file, no_fork, try_lock

ALIVE = "step:"


class Holder:
    """One gated call or sweep. It may re-enter what its ancestors hold."""

    def __init__(self, parent: "Holder | None" = None) -> None:
        self.ancestors: tuple[Holder, ...] = (*parent.ancestors, parent) if parent else ()
        self.thread = threading.get_ident()
        self.offsets: list[int] = []
        self.id = ""  # in a fleet, once it has a row


def _offset(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()) >> 2


def alive(step_id: str) -> str:
    """The lease that a step holds for as long as it may be carrying out an effect."""
    return f"{ALIVE}{step_id}"


class Leases:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self._path = str(directory.leases)
        self._opened: os.stat_result
        self._descriptor: int | None = None
        self.forget()

    def forget(self) -> None:
        """In a forked child, whose copy of the descriptor would keep its parent's leases after the parent's death."""
        self._close()
        self._mutex = threading.RLock()
        self._held: dict[int, list[Holder]] = {}

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None and is_open(descriptor, self._opened):
            os.close(descriptor)

    def _file(self) -> int:
        if self._descriptor is not None and not self._held and not is_same_file(self._descriptor, self._path):
            self._close()  # the ledger was deleted or moved; others will lock its successor's file
        if self._descriptor is None:
            self.directory.create()
            with no_fork:
                self._descriptor = self.directory.open(self.directory.leases, os.O_RDWR, group=0o060)
                self._opened = os.fstat(self._descriptor)
        return self._descriptor

    def try_acquire(self, holder: Holder, names: Iterable[str]) -> str | None:
        """Take every lease or none. Returns None, or a name that someone else holds."""
        wanted = sorted((_offset(name), name) for name in set(names))
        with self._mutex:
            descriptor = self._file()
            for offset, name in wanted:
                if offset in self._held and self._held[offset][-1] not in holder.ancestors:
                    return name
            for offset, name in wanted:
                try:
                    if offset not in self._held and not try_lock(descriptor, EXCLUSIVE, offset, 1):
                        self.release(holder)
                        return name
                except OSError:
                    self.release(holder)
                    raise
                self._held.setdefault(offset, []).append(holder)
                holder.offsets.append(offset)
        return None

    def release(self, holder: Holder) -> None:
        with self._mutex:
            while holder.offsets:
                offset = holder.offsets.pop()
                holders = self._held.get(offset, [])
                if holder in holders:  # it is not, in a child forked while the lease was held
                    holders.remove(holder)
                    if not holders:
                        del self._held[offset]
                        self._unlock(offset, 1)

    def _unlock(self, start: int = 0, length: int = 0) -> None:
        assert self._descriptor is not None
        try_lock(self._descriptor, UNLOCKED, start, length)

    @contextlib.contextmanager
    def all_taken(self) -> Iterator[bool]:
        """Keep every other process from any lease. Gives False if one is held already."""
        with self._mutex:
            try:
                taken = not self._held and try_lock(self._file(), EXCLUSIVE)
            except PermissionError:
                taken = False
        try:
            yield taken
        finally:
            if taken:
                self._unlock()

    def is_free(self, name: str) -> bool:
        probe = Holder()
        taken = self.try_acquire(probe, [name])
        self.release(probe)
        return taken is None

    def is_held_by_this_thread(self, name: str) -> bool:
        with self._mutex:
            holders = self._held.get(_offset(name))
            return holders is not None and holders[-1].thread == threading.get_ident()


_tables: dict[str, Leases] = {}


def leases_of(directory: Directory) -> Leases:
    table = _tables.setdefault(os.path.realpath(directory.leases), Leases(directory))
    table.directory = directory  # an earlier client's may insist on a ledger that is gone
    return table


def _after_fork() -> None:
    for table in _tables.values():
        table.forget()


os.register_at_fork(after_in_child=_after_fork)

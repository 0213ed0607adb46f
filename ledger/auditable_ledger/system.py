"""Locks on ranges of a file that belong to one descriptor, and not to the process.

POSIX drops all of a process's locks on a file when it closes any descriptor of that file, as a tool that searches
files does. Open-file-description locks, which Linux and macOS have, last until their own descriptor is closed.
Both kinds exclude each other. A forked child shares such a lock, so it must close its copy of the descriptor.
"""

import contextlib
import errno
import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .errors import Locked

EXCLUSIVE, SHARED, UNLOCKED = fcntl.F_WRLCK, fcntl.F_RDLCK, fcntl.F_UNLCK
_AS_POSIX = {EXCLUSIVE: fcntl.LOCK_EX | fcntl.LOCK_NB, SHARED: fcntl.LOCK_SH | fcntl.LOCK_NB, UNLOCKED: fcntl.LOCK_UN}
_F_OFD_SETLK = {"linux": 37, "darwin": 90}.get(sys.platform)

# Where SQLite locks: see sqlite.org/walformat.html. In the database, the range that says it is in use.
_IN_USE = 0x40000002, 510
# In the `-shm` file. Holding the first read mark stops checkpoints, and holding another stops the WAL from restarting.
_FIRST_READ_MARK, _LAST_READ_MARK, _INDEX_IN_USE = 123, 127, 128
_PATIENCE = 10

# Held from opening a descriptor until it is where a forked child will find it, to close it.
no_fork = threading.RLock()


def _set_for_descriptor(descriptor: int, kind: int, start: int, length: int) -> bool:
    """Returns False if this system has no such locks."""
    if _F_OFD_SETLK is None:
        return False
    if sys.platform == "darwin":
        request = struct.pack("qqihh", start, length, 0, kind, os.SEEK_SET)
    else:
        request = struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, request)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOTSUP):
            return False
        raise
    return True


def try_lock(descriptor: int, kind: int, start: int = 0, length: int = 0) -> bool:
    """Returns False if another holds the range. A length of 0 runs to the end. Falls back on a POSIX lock."""
    try:
        if not _set_for_descriptor(descriptor, kind, start, length):
            fcntl.lockf(descriptor, _AS_POSIX[kind], length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def backing_sqlite(database: Path, *, reading: bool) -> Iterator[None]:
    """Stand in for the POSIX locks of a connection that has read from the database, in case they are dropped.

    Without them, another process may rebuild the WAL's index, delete the WAL, or overwrite pages that are being read.
    Leave the block before closing the connection, or SQLite takes these locks for another connection's.
    """
    marks = (_FIRST_READ_MARK, _LAST_READ_MARK) if reading else ()
    ranges = {str(database): [_IN_USE], f"{database}-shm": [(byte, 1) for byte in (_INDEX_IN_USE, *marks)]}
    deadline = time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as stack:
        for path, wanted in ranges.items():
            with contextlib.suppress(FileNotFoundError):
                descriptor = stack.enter_context(_borrowed(path))
                for start, length in wanted:
                    while not _try_sharing(descriptor, start, length):
                        if time.monotonic() > deadline:
                            raise Locked(f"{database} is locked by another connection. Close it.")
                        time.sleep(0.001)
        yield


def _try_sharing(descriptor: int, start: int, length: int) -> bool:
    try:
        _set_for_descriptor(descriptor, SHARED, start, length)  # a POSIX lock would only disturb SQLite's own
    except (BlockingIOError, PermissionError):
        return False
    return True


# Closing one of these would itself drop SQLite's locks, so each is kept for the next use until its file is deleted.
_opened: dict[int, os.stat_result] = {}
_spare: set[int] = set()


def release_deleted() -> None:
    """Give the disk back the space of files that only our descriptors keep."""
    with no_fork:
        for descriptor in list(_spare):
            if not _is_open(descriptor) or not os.fstat(descriptor).st_nlink:
                _close(descriptor)


@contextlib.contextmanager
def _borrowed(path: str) -> Iterator[int]:
    with no_fork:
        release_deleted()
        file = os.stat(path)
        descriptor = next((each for each in _spare if os.path.samestat(_opened[each], file)), None)
        if descriptor is None:
            descriptor = os.open(path, os.O_RDONLY)
            _opened[descriptor] = os.fstat(descriptor)
        _spare.discard(descriptor)
        ours = _opened[descriptor]
    try:
        yield descriptor
    finally:
        with no_fork:
            if _opened.get(descriptor) is ours and _is_open(descriptor):
                _set_for_descriptor(descriptor, UNLOCKED, 0, 0)
                _spare.add(descriptor)


def _is_open(descriptor: int) -> bool:
    """False once it was closed behind our back, as a daemon closes all that it inherits."""
    try:
        return os.path.samestat(os.fstat(descriptor), _opened[descriptor])
    except OSError:
        return False


def _close(descriptor: int) -> None:
    if _is_open(descriptor):
        os.close(descriptor)
    _spare.discard(descriptor)
    del _opened[descriptor]


def _in_child() -> None:
    for descriptor in list(_opened):
        _close(descriptor)
    no_fork._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_in_child)


# Some file systems keep times in steps of two seconds, and a second change within one step leaves no trace.
SETTLE = 2.1
# For one whose directories keep no true times at all.
LOOK_EVERY = 0.2


class Watch:
    """Tells that a directory still has the same files, without looking at them.

    To look costs more than it seems. Once a file's times have been read, Linux 6.13 and later give its next write a
    new one, and a sync may then have to write the inode too. For the WAL that would be every commit.
    """

    def __init__(self, directory: Path) -> None:
        self._path = str(directory)
        self._stamp: tuple[int, int, int, int] | None = None
        self._settles = self._next_look = 0.0

    def may_have_changed(self) -> bool:
        """False only if no name in it was made, removed or replaced since this was last True.

        Where directories keep no true times, a change can go unseen for `LOOK_EVERY` seconds.
        """
        now = time.monotonic()
        try:
            found = os.stat(self._path)
        except OSError:
            self._stamp = None
            return True
        if (stamp := (found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns)) != self._stamp:
            self._stamp, self._settles, self._next_look = stamp, time.monotonic() + SETTLE, 0.0
        elif now < self._next_look:
            return False
        elif now > self._settles:
            self._next_look = now + LOOK_EVERY
        return True

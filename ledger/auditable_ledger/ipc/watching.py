"""Learn that a directory still has the same files, without looking at them.

To look costs more than it seems. Once a file's times have been read, Linux 6.13 and later give its next write a new
one, and a sync may then have to write the inode too. For the WAL that would be every commit.
"""

import os
import time
from pathlib import Path

# Some file systems keep times in steps of two seconds, and a second change within one step leaves no trace.
SETTLE = 2.1
# For one whose directories keep no true times at all.
LOOK_EVERY = 0.2


class Watch:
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

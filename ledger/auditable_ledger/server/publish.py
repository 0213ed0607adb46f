"""Send checkpoints elsewhere on a schedule: to a directory, or through a command.

The schedule is a file in the ledger's directory, so it holds whichever process happens to start the writer.
It is void in a copy of that directory: a ledger that someone hands you must not run their command.
"""

import contextlib
import logging
import os
import signal
import subprocess
import tempfile
import threading
from hashlib import sha256
from pathlib import Path

import msgspec

from .. import clock
from ..address import STORE_VARIABLE
from ..directory import Directory
from ..errors import LedgerError
from ..keys import KEY_VARIABLES
from ..tlog.note import claimed_size
from ..tlog.record import encode

COMMAND_SECONDS = 60.0
RETRY_SECONDS = 60.0

log = logging.getLogger("auditable")


class Schedule(msgspec.Struct, forbid_unknown_fields=True):
    every: float
    to: str | None = None
    command: str | None = None
    home: str = ""


class Progress(msgspec.Struct):
    """`size` and `at` are of the last checkpoint that was published."""

    size: int | None = None
    at: str | None = None
    tried_at: str = clock.START_OF_TIME
    error: str | None = None


def _home(directory: Directory) -> str:
    return f"{directory.path.stat().st_ino}:{os.path.realpath(directory.path)}"


def schedule_of(directory: Directory) -> Schedule | None:
    again = "Set it again with `auditable ledger publish`."
    try:
        schedule = msgspec.json.decode(directory.schedule.read_bytes(), type=Schedule)
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise LedgerError(f"{directory.schedule} is not a schedule ({error}). {again}") from None
    if schedule.home != _home(directory):
        raise LedgerError(f"the schedule was set before this directory was copied or moved, so it is void. {again}")
    return schedule


def progress_of(directory: Directory) -> Progress:
    try:
        return msgspec.json.decode(directory.published.read_bytes(), type=Progress)
    except (OSError, ValueError):
        return Progress()


def set_schedule(directory: Directory, schedule: Schedule, note: str) -> None:
    """Publishes `note` first, so that a schedule which cannot work is never saved."""
    _send(directory, schedule, note)
    schedule.home, now = _home(directory), clock.now()
    directory.publish(directory.schedule, encode(schedule), 0o600, replace=True)
    _save(directory, Progress(claimed_size(note), now, now))


def clear_schedule(directory: Directory) -> None:
    directory.schedule.unlink(missing_ok=True)
    directory.published.unlink(missing_ok=True)


def _save(directory: Directory, progress: Progress) -> None:
    directory.publish(directory.published, encode(progress), directory.mode(), replace=True)


def _send(directory: Directory, schedule: Schedule, note: str) -> None:
    """A failure of one way does not keep the checkpoint from the other."""
    problems = []
    if schedule.to:
        # Two histories of one size get two names, so neither replaces the other.
        path = Path(schedule.to, f"{claimed_size(note):012}-{sha256(note.encode()).hexdigest()[:8]}.checkpoint")
        try:
            if not path.exists():
                directory.publish(path, note.encode(), 0o644, replace=True)
        except OSError as error:
            problems.append(f"{schedule.to} cannot be written: {error.strerror}")
    if schedule.command and (problem := _run(schedule.command, note)):
        problems.append(problem)
    if problems:
        raise LedgerError(f"the checkpoint was not published: {'; '.join(problems)}")


def _run(command: str, note: str) -> str | None:
    environment = {name: value for name, value in os.environ.items() if name not in (*KEY_VARIABLES, STORE_VARIABLE)}
    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd="/",
            env=environment,
            stdin=subprocess.PIPE,
            stdout=said,
            stderr=said,
            process_group=0,
        )
        try:
            process.communicate(note.encode(), COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"the command did not end within {COMMAND_SECONDS:g} s"
        said.seek(max(said.seek(0, os.SEEK_END) - 300, 0))
        last_words = said.read().decode(errors="replace").strip()
    return f"the command exited with {process.returncode}: {last_words}" if process.returncode else None


class Publisher:
    """Publishes on a thread of its own, so that a slow destination never holds up a gate."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._thread: threading.Thread | None = None

    def offer(self, note: str) -> None:
        if not (self._thread and self._thread.is_alive()) and self._directory.schedule.exists():
            self._thread = threading.Thread(target=self._publish, args=(note, False), daemon=True)
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                self._thread.start()

    def finish(self, note: str | None) -> None:
        """A writer that exits publishes what is left, due or not: the next may be days away."""
        if self._thread and self._thread.is_alive():
            self._thread.join(COMMAND_SECONDS + 5)
        if note:
            self._publish(note, True)

    def _publish(self, note: str, due: bool) -> None:
        before, now, schedule = progress_of(self._directory), clock.now(), None
        try:
            schedule = schedule_of(self._directory)
            if schedule is None or (before.size == claimed_size(note) and not before.error):
                return
            wait = min(schedule.every, RETRY_SECONDS) if before.error else schedule.every
            if not due and 0 <= clock.seconds_between(before.tried_at, now) < wait:
                return
            _send(self._directory, schedule, note)
            after = Progress(claimed_size(note), now, now)
        except (LedgerError, OSError, ValueError) as error:
            after = Progress(before.size, before.at, now, str(error))
            if after.error != before.error:
                log.error("%s", after.error)
            elif schedule is None:
                return  # it is still void, and that is already on file
        with contextlib.suppress(OSError):
            _save(self._directory, after)

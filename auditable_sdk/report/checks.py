"""Verify the ledger, and remember a failure until a check passes, so that whatever shows the ledger can warn of it.

The failure is kept in the ledger's directory. Whoever can edit the ledger can remove it too, so it proves nothing.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from auditable_ledger import clock
from auditable_ledger.directory import Directory
from auditable_ledger.errors import VerificationError


class Failure(msgspec.Struct):
    """`pinned`: the check was against a key or checkpoints kept elsewhere, so one without them may well pass."""

    at: str
    cause: str
    pinned: bool = False

    def __str__(self) -> str:
        return f"Verification failed at {self.at[:10]} {self.at[11:19]} UTC, and has not passed since: {self.cause}."


# For a reader who may not write to the directory.
_unsaved: dict[Path, Failure] = {}


def _file(directory: Directory) -> Path:
    return directory.path / "verify-failed.json"


def last_failure(directory: Directory) -> Failure | None:
    try:
        return msgspec.json.decode(_file(directory).read_bytes(), type=Failure)
    except (OSError, ValueError):
        return _unsaved.get(directory.path)


def failed(directory: Directory, error: VerificationError, *, pinned: bool = False) -> None:
    earlier = last_failure(directory)
    cause = str(error).encode(errors="backslashreplace").decode()
    failure = Failure(clock.now(), cause, pinned or bool(earlier and earlier.pinned))
    try:
        directory.publish(_file(directory), msgspec.json.encode(failure), directory.mode(), replace=True)
    except OSError:
        _unsaved[directory.path] = failure


def passed(directory: Directory) -> None:
    _unsaved.pop(directory.path, None)
    with contextlib.suppress(OSError):
        _file(directory).unlink()


@contextlib.contextmanager
def remembered(directory: Directory, *, pinned: bool = False, whole: bool = True) -> Iterator[None]:
    """Around a check. Only a `whole` one, which covers payloads and derived tables, clears a failure."""
    try:
        yield
    except VerificationError as error:
        failed(directory, error, pinned=pinned)
        raise
    if whole:
        passed(directory)

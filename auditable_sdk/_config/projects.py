"""Where the ledger is when nobody names it: in `.auditable`, at the root of the project that holds the decorated code.

Gates decide, since it is their keys that must be found again. Before there is one, tools and sources do; and before
those, the script, or else the working directory. Where a gate's project is not where its ledger is, a link is left in
the project, so that a process which knows of that gate alone finds the same ledger.
"""

import contextlib
import functools
import inspect
import os
import stat
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from auditable_ledger.directory import Directory
from auditable_ledger.errors import Unavailable

NAME = ".auditable"
NO_WORKING_DIRECTORY = "the working directory no longer exists. Set AUDITABLE_DIR to a full path."
# In a ledger that was placed by these rules. One without it may be any program's that was started beside it.
_PLACED = "in-project"
_MARKERS = "pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "Pipfile", ".git", ".hg"
_SDK = Path(os.path.realpath(__file__)).parents[1]
_STANDARD_LIBRARY = Path(os.path.realpath(os.__file__)).parent


class Code(NamedTuple):
    """Where some decorated code is. With no folder, it is wherever the process works, as a notebook's is."""

    folder: Path | None = None
    # The folder from which it was imported.
    top: Path | None = None
    # If it is installed, and no project is known to use it.
    package: str | None = None


def code_of(names: Mapping[str, Any]) -> Code | None:
    """For a function with these globals, which is being decorated. A library's goes by the module that decorates it."""
    if _is_ours(names):  # one of the proxy's
        return None
    frame = inspect.currentframe()
    while frame and _is_ours(frame.f_globals):
        frame = frame.f_back
    caller = frame.f_globals if frame else {}
    for each in names, caller:
        if own := _own_code(each):
            return own
    if "__file__" not in caller or (names.get("__name__") == "__main__" and "__file__" not in names):
        return Code()
    if script := _script():
        return script
    if sys.prefix != sys.base_prefix and _is_marked(around := Path(os.path.realpath(sys.prefix)).parent):
        return Code(around, around)
    return Code(package=str(caller.get("__name__")).partition(".")[0].strip("_"))


def _is_ours(names: Mapping[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] == _SDK.name


def _script() -> Code | None:
    return _own_code(getattr(sys.modules.get("__main__"), "__dict__", {}))


def _own_code(names: Mapping[str, Any]) -> Code | None:
    file = names.get("__file__")
    if not isinstance(file, str) or getattr(sys, "frozen", False):
        return None
    try:
        return _code_in(os.path.abspath(file), str(names.get("__package__") or ""))
    except FileNotFoundError:  # the working directory
        return None


@functools.lru_cache(maxsize=1024)
def _code_in(file: str, package: str) -> Code | None:
    """None for what is installed, and for the launchers of installed commands."""
    folder = Path(os.path.realpath(file)).parent
    is_installed = {"site-packages", "dist-packages"} & {*folder.parts} or folder.is_relative_to(_STANDARD_LIBRARY)
    is_launcher = folder.name == "bin" and not file.endswith(".py") and not _is_marked(folder.parent)
    if is_installed or is_launcher or folder.is_relative_to(_SDK):
        return None
    top = (folder, *folder.parents)[min(len(package.split(".")) if package else 0, len(folder.parents))]
    while (top / "__init__.py").exists() and top != top.parent:
        top = top.parent
    while not top.is_dir() and top != top.parent:  # it is in a zip file
        top = top.parent
    return Code(folder, top)


def _is_marked(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _MARKERS)


def _has_ledger(folder: Path) -> bool:
    try:
        return (folder / NAME).is_symlink() or bool(os.listdir(folder / NAME))
    except OSError as error:
        return isinstance(error, PermissionError)


def _upward(start: Path) -> Iterable[Path]:
    """It stops short of a folder such as /tmp, whose contents are anybody's."""
    yield start
    for folder in start.parents:
        with contextlib.suppress(OSError):
            if folder.stat().st_mode & stat.S_ISVTX:
                return
        yield folder


def _survey(code: Code) -> tuple[Path, list[Path]]:
    """The root of the code's project, and the folders with a ledger that it may have used."""
    if code.package:
        root = Path(os.path.expanduser("~/.local/state/auditable"), code.package)
        with contextlib.suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
        used = [root] * _has_ledger(root)
        with contextlib.suppress(FileNotFoundError):
            used += _survey(Code())[1]  # a command or a worker, started in the project of a script that uses it
        return root, used
    start, used = code.folder or Path.cwd(), []
    for folder in _upward(start):
        used += [folder] * _has_ledger(folder)
        if _is_marked(folder):
            return folder, used
    top = code.top or start
    return min([top, *used[:1]], key=lambda folder: len(folder.parts)), used[:1]


def root() -> Path:
    """Of the project that holds the working directory."""
    return _survey(Code())[0]


def _candidates(codes: Iterable[Code]) -> tuple[list[Path], list[Path]]:
    """The roots of the projects, and the ledgers that exist for them."""
    codes = sorted(codes, key=str)
    surveys = [_survey(code) for code in codes or [_script() or Code()]]
    used = [folder for _, folders in surveys for folder in folders]
    with contextlib.suppress(FileNotFoundError):
        if not codes and not used:  # a script that only queries or reviews, as a command does
            used += _survey(Code())[1]
        if _has_ledger(here := Path.cwd()) and not os.path.exists(here / NAME / _PLACED):
            used.append(here)
    ledgers = dict.fromkeys(Path(os.path.realpath(folder / NAME)) for folder in used)
    return sorted({found for found, _ in surveys}), list(ledgers)


def locate(codes: Iterable[Code]) -> Path:
    """If there are several ledgers, observed calls go to the first, and `confirm` refuses."""
    try:
        roots, ledgers = _candidates(codes)
    except FileNotFoundError:
        raise Unavailable(NO_WORKING_DIRECTORY) from None
    return ledgers[0] if ledgers else roots[0] / NAME


def mark(directory: Directory) -> None:
    (directory.path / _PLACED).touch(directory.mode())


def confirm(directory: Directory, codes: Iterable[Code], *, link: bool) -> None:
    """Raise if this code may have another ledger than the one in use. With `link`, make it this code's for good."""
    codes, ours = list(codes), Path(os.path.realpath(directory.path))
    roots, ledgers = _candidates(codes)
    if link and {*ledgers} <= {ours}:
        directory.create()
        for found in roots:
            with contextlib.suppress(OSError):  # where none can be written, no other ledger can be started either
                (found / NAME).symlink_to(ours)
        ledgers = _candidates(codes)[1]  # another process may have been quicker
    for other in ledgers:
        if other != ours:
            raise Unavailable(
                f"there are two ledgers, {ours} and {other}, and neither knows the keys that the other has spent. "
                "Set AUDITABLE_DIR to the right one, or move the other away."
            )

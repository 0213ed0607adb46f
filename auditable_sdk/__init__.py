"""Record what an agent's actions rested on, judge them on live state, and reverse those that went stale."""

from auditable_ledger.errors import LedgerError

from .capture.reading import query
from .capture.runs import run, step
from .capture.settings import configure
from .capture.tools import source, tool
from .gate.action import Action, Notice, Verdict
from .gate.errors import (
    ActionBlocked,
    ActionInDoubt,
    ActionRefused,
    KeyConflict,
    LedgerUnavailable,
    ReplayUndecidable,
    ResourceBusy,
    ReviewRequired,
)
from .gate.journal import flush
from .gate.notices import on_notice
from .gate.quarantine import quarantine, release
from .gate.replay import replay
from .gate.review import approve, reject, resolve
from .gate.scope import current_action
from .gate.sweep import asweep, sweep

# Last, since this name also belongs to the subpackage. Its modules are reached with `from ... import`.
from .gate.decorator import gate  # isort: skip

__all__ = [
    "Action",
    "ActionBlocked",
    "ActionInDoubt",
    "ActionRefused",
    "KeyConflict",
    "LedgerError",
    "LedgerUnavailable",
    "Notice",
    "ReplayUndecidable",
    "ResourceBusy",
    "ReviewRequired",
    "Verdict",
    "approve",
    "asweep",
    "configure",
    "current_action",
    "flush",
    "gate",
    "on_notice",
    "quarantine",
    "query",
    "reject",
    "release",
    "replay",
    "resolve",
    "run",
    "source",
    "step",
    "sweep",
    "tool",
]

"""Analyse a run again each time that more of it is recorded."""

import time
from collections.abc import Iterator

from auditable_ledger import reader
from auditable_ledger.errors import Busy

from .._config import settings
from .._config.settings import catch_up
from .._tracing.resources import storable
from .recorded_run import version
from .run import RunReport, analyze_run

_PAUSE = 0.2  # seconds


def follow(run_id: str, idle: float | None = None) -> Iterator[RunReport]:
    """Waits for a run that has not begun. No record ends a run, so only `idle` seconds with no news end this."""
    seen, changed_at = None, time.monotonic()
    while True:
        began = time.monotonic()
        is_overdue = idle is not None and began - changed_at >= idle
        try:
            if (latest := _version(run_id)) != seen:
                yield analyze_run(run_id)
                seen, changed_at = latest, time.monotonic()
            elif is_overdue:
                return
        except Busy:  # a fleet's database may be restarting
            if is_overdue:
                raise
        time.sleep(max(_PAUSE, min(time.monotonic() - began, 5)))  # a long run must not keep a core busy


def _version(run_id: str) -> object:
    directory = settings.client().directory
    if not directory.holds_ledger():
        return None
    catch_up()
    with reader.reading(directory if directory.has_tables() else None) as query:
        return version(query, storable(run_id))

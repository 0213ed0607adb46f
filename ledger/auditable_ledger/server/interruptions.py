"""Notice runs whose process has died.

A process that has entered a run has a spool segment, and the kernel keeps its lock on that until it dies. Once all
its segments are closed and committed, what it left open will never be ended.
"""

from collections.abc import Collection, Iterable

from .. import clock
from ..clock import series_of
from ..directory import Directory
from ..ipc.spool import SEGMENT_BYTES
from ..schema import questions
from ..schema.questions import OpenRun
from ..schema.store import Store
from ..tlog.record import Body, Detail, Entry
from .ingest import Segment

_CAUSE = "its process ended, or lost the ledger, before the run did"


class Processes:
    """Those that spool to one directory, each known by the series of its ids."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._seen_alive: dict[str, str] = {}
        self._filled: set[str] = set()
        # With each one's newest segment.
        self.present: dict[str, str] = {}

    def look(self, finished: Collection[Segment]) -> list[Segment]:
        """Returns those of the finished segments that may go, once the dead processes' runs are ended."""
        # A full segment is closed just before the next is opened, so its process is given until the next look.
        filled = {segment.name for segment in finished if segment.size > SEGMENT_BYTES}
        doubtful, self._filled = filled - self._filled, filled
        names = sorted(self._directory.segments(), key=lambda name: (len(name), name))
        newest = {series_of(name): name for name in names}
        spent = {s.name: s for s in finished if s.name not in doubtful or s.name not in newest.values()}
        self.present = {series_of(name): name for name in names if name not in spent}
        return [*spent.values()]

    def interruptions(self, store: Store, runs: Iterable[OpenRun]) -> list[Entry]:
        """The records that end these runs, less those whose process is present."""
        now, seen, found = clock.now(), self._seen_alive, []
        alive: dict[str, str] = {}
        for run in runs:
            if (series := series_of(run.id)) not in self.present:
                # Not the present time: whoever has since taken the run up again did so after this.
                ended_at = max(run.began_at, seen.get(series, ""), questions.last_step_at(store, run.run, series))
                facts = {run.kind: run.id, "status": "interrupted", "ended_at": ended_at}
                found.append(Entry(Body("run_end", clock.new_id(), now, run.run, facts=facts), Detail(error=_CAUSE)))
            elif series not in alive:
                alive[series] = now if self._is_alive(series) else seen.get(series, "")
        self._seen_alive = alive
        return found

    def _is_alive(self, series: str) -> bool:
        try:
            return not Segment(self._directory.spool / self.present[series]).is_closed()
        except OSError:
            return False

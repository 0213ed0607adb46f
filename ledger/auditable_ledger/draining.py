"""Which spooled records make the next batch, and having it ready by the time the last one is on disk."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

from . import clock
from .intake import Segment, Targets
from .record import Entry

_WORTH_READING_AHEAD = 128 << 10
# However many bytes a batch may have, this keeps two batches within the sidecar's memory. See `Segment.read`.
_MOST_WEIGHT = 4 << 20

# In each segment, where the frames of a batch may start.
Portion = dict[Segment, range]


class Haul(NamedTuple):
    entries: Sequence[Entry]
    ends: dict[Segment, int]


def _portion(targets: Targets, limit: int, done: Mapping[Segment, int]) -> Portion:
    """About `limit` bytes, shared among the processes that wrote the targets.

    Each gives its oldest segment, so its records are committed in order, and a long backlog is deleted as it drains.
    """
    oldest: dict[str, tuple[Segment, int]] = {}
    for segment in sorted(targets, key=lambda segment: (len(segment.name), segment.name)):
        if (start := done.get(segment, segment.done)) < targets[segment]:
            oldest.setdefault(clock.series_of(segment.name), (segment, start))
    share = max(limit // max(len(oldest), 1), 1)
    return {segment: range(start, min(start + share, targets[segment])) for segment, start in oldest.values()}


def _haul(portion: Portion, finish: Callable[[list[Entry]], Sequence[Entry]] = list) -> Haul:
    entries: list[Entry] = []
    ends = {}
    for segment, starts in portion.items():
        found, ends[segment] = segment.read(starts, _MOST_WEIGHT / len(portion))
        entries += found
    return Haul(finish(entries), ends)


class Hauler:
    def __init__(self) -> None:
        # A thread that works on the next batch while this one goes to the disk.
        self.helper: Executor | None = None
        self._ahead: tuple[Portion, Future[Haul]] | None = None

    def take(self, targets: Targets, limit: int) -> Haul:
        """A batch that brings the targets nearer. One that was read ahead will do, if it is no larger than needed."""
        ahead, self._ahead = self._ahead, None
        due = _portion(targets, limit, {})
        if ahead:
            portion, haul = ahead
            # It is not next if the batch before it failed, even where that one lay in earlier segments.
            is_next = all(segment in due and starts.start == segment.done for segment, starts in portion.items())
            wanted = min(limit, sum(end - segment.done for segment, end in targets.items()))
            if is_next and sum(map(len, portion.values())) <= wanted:
                return haul.result()
        return _haul(due)

    def read_ahead(
        self, last: Haul, targets: Targets, limit: int, finish: Callable[[list[Entry]], Sequence[Entry]]
    ) -> None:
        """Begin on the batch after `last`. The helper gives its entries to `finish`."""
        if not self.helper or limit < _WORTH_READING_AHEAD:
            return
        if portion := _portion(targets, limit, last.ends):
            try:
                self._ahead = portion, self.helper.submit(_haul, portion, finish)
            except RuntimeError:  # no thread can be started
                self.helper = None

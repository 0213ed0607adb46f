"""Which gated calls with no key are repeats. CrewAI has no id for a tool call, and it retries at three levels.

Within one task, the first payment with given arguments is number 0, the next is number 1, and so on. Whatever is
tried again (a tool, a coworker's work, the whole task) starts from the numbers that it had, so its gates find their
earlier actions. A model that asks twice on purpose gets two numbers, and two effects.
"""

import threading

from ..._context import HostCall


class Retryable(HostCall):
    """A piece of work inside `whole`. It keeps the numbers that it draws, across its own tries."""

    def __init__(self, whole: HostCall) -> None:
        super().__init__(*whole.identity)
        self._whole = whole
        self._lock = threading.Lock()
        self._drawn: dict[str, list[int]] = {}
        self._used: set[tuple[str, int]] = set()

    def take(self, args_digest: str) -> int:
        with self._lock:
            drawn = self._drawn.setdefault(args_digest, [])
            ordinal = next((n for n in drawn if (args_digest, n) not in self._used), None)
            if ordinal is None:
                drawn.append(ordinal := self._whole.take(args_digest))
            self._used.add((args_digest, ordinal))
            return ordinal

    def give_back(self, args_digest: str, ordinal: int) -> None:
        with self._lock:
            self._used.discard((args_digest, ordinal))

    def again(self) -> None:
        with self._lock:
            self._used.clear()

    def finish(self, *, failed: bool) -> None:
        """If the model was told of a failure, its asking again is one more try, and not a second call."""
        with self._lock:
            for args_digest, drawn in self._drawn.items():
                for ordinal in [n for n in drawn if failed or (args_digest, n) not in self._used]:
                    drawn.remove(ordinal)
                    self._whole.give_back(args_digest, ordinal)

"""Which of a fleet's recoveries this host has met.

One that it has not met was made after all that this host signed, and so accepted the loss of any of that. The
host notes each before it signs past it, or a later loss could hide behind an earlier recovery.
"""

from hashlib import sha256

from .. import clock
from ..directory import Directory
from ..lineage import Lineage
from ..record import Body, Entry


class Recoveries:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._met: set[str] = set()
        if directory.recoveries.exists():
            self._met = {*directory.recoveries.read_text(errors="replace").split()}

    def any_new(self, lineage: Lineage) -> bool:
        return not self._met.issuperset(lineage.recoveries)

    def meet(self, lineage: Lineage) -> None:
        if self.any_new(lineage):
            met, directory = self._met | {*lineage.recoveries}, self._directory
            directory.publish(directory.recoveries, "\n".join(sorted(met)).encode(), directory.mode(), replace=True)
            self._met = met


def gap_for(note: str, cause: str) -> Entry:
    """What this host knows of an accepted loss. Its id is the checkpoint's, so it is recorded once."""
    facts = {"cause": f"{cause}, a loss that `ledger recover` had accepted", "abandoned_checkpoint": note}
    return Entry(Body("gap", sha256(note.encode()).hexdigest()[:32], clock.now(), facts=facts))

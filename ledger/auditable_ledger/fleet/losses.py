"""Which of a fleet's recoveries this host has met.

One that it has not met accepted the loss of whatever this host had signed by then. The host notes each before it
signs past it, or a later loss could hide behind an earlier recovery.
"""

from datetime import UTC, datetime
from hashlib import sha256

from .. import clock
from ..directory import Directory
from ..lineage import Lineage
from ..record import Body, Entry
from ..stores.base import Store


class Recoveries:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._met: set[str] = set()
        if directory.recoveries.exists():
            self._met = {*directory.recoveries.read_text(errors="replace").split()}

    def excuse_loss(self, lineage: Lineage, store: Store) -> bool:
        """Not if this host went on signing afterwards, as it can on an old primary: nobody accepted that loss."""
        if not (new := {*lineage.recoveries} - self._met):
            return False
        signed_at = clock.stamp(datetime.fromtimestamp(self._directory.checkpoint.stat().st_mtime, UTC))
        return any(body.prev_digest in new and body.at >= signed_at for body in store.own_bodies("fleet"))

    def meet(self, lineage: Lineage) -> None:
        if not self._met.issuperset(lineage.recoveries):
            met, directory = self._met | {*lineage.recoveries}, self._directory
            directory.publish(directory.recoveries, "\n".join(sorted(met)).encode(), directory.mode(), replace=True)
            self._met = met


def gap_for(note: str, cause: str) -> Entry:
    """What this host knows of an accepted loss. Its id is the checkpoint's, so it is recorded once."""
    facts = {"cause": f"{cause}, a loss that `ledger recover` had accepted", "abandoned_checkpoint": note}
    return Entry(Body("gap", sha256(note.encode()).hexdigest()[:32], clock.now(), facts=facts))

"""Records on their way into the chain: given their places, hashed, and turned into rows."""

from collections.abc import Iterator, Sequence
from typing import cast

from .errors import LedgerError
from .merkle import Frontier
from .record import OWN_KINDS, Draft, Entry, chained
from .stores.base import LOWEST_STORED_LEVEL, Prepared, Store


class Batch:
    """Records chained onto the head but not yet committed."""

    def __init__(self, store: Store, frontier: Frontier, last_id: str | None) -> None:
        self.frontier = frontier
        self.last_id = last_id
        self.note = ""
        self.refused: dict[str, LedgerError] = {}
        self.drafts: list[Draft] = []
        self._store = store

    def chain(self) -> Iterator[Prepared]:
        """Move the head past the drafts. It uses no database."""
        drafts, self.drafts, count = self.drafts, [], self._store.at_once
        for first in range(0, len(drafts), count):
            together = drafts[first : first + count]
            yield from self._store.prepare_first(together, self.frontier.size)
            records, leaves = chained(together, self.frontier.size, self.last_id)
            self.last_id = records[-1].record_id
            yield self._store.prepare(records, self.frontier.extend(leaves, LOWEST_STORED_LEVEL))

    def write(self) -> None:
        for prepared in self.chain():
            self._store.write(prepared)


class Foreseen(list[Entry]):
    """Entries that are already chained onto the head that they are expected to follow.

    If the head is another by their turn, or the ledger has any of them, they are entries like any others.
    """

    def __init__(self, drafts: list[Draft], store: Store, frontier: Frontier, last_id: str | None) -> None:
        super().__init__(drafts)
        self.follows = last_id
        self._batch = Batch(store, frontier, last_id)
        self._batch.drafts = drafts
        self._prepared = [*self._batch.chain()]

    def write(self, store: Store) -> Batch:
        for prepared in self._prepared:
            store.write(prepared)
        return Batch(store, self._batch.frontier, self._batch.last_id)


def foreseen(entries: list[Entry], store: Store, frontier: Frontier, last_id: str | None) -> Sequence[Entry]:
    """The entries, chained if nothing about them needs admitting. Any thread may call it."""
    ids = {e.body.id for e in entries if type(e) is Draft and e.body.action is None and e.body.kind not in OWN_KINDS}
    return Foreseen(cast(list[Draft], entries), store, frontier, last_id) if len(ids) == len(entries) else entries

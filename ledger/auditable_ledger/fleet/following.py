"""A head that other hosts move too. Before a host builds on it, it checks what they have signed."""

import contextlib

from .. import merkle
from ..address import STORE_VARIABLE
from ..batch import Batch
from ..checkpoint import BadNote, Checkpoint, Signer
from ..errors import NoKey, Unavailable, VerificationError
from ..lineage import Lineage
from ..merkle import Frontier
from ..record import KEY_KINDS, Entry
from ..stores.base import LOWEST_STORED_LEVEL, Damaged
from ..stores.postgres import PostgresStore
from ..stores.schema import RARE
from ..writer import Writer
from .identity import HostKey, host_name
from .losses import Recoveries, gap_for

# With the head come the ids of up to 64 records after the head in hand, which is usually all that is new.
_HEAD = f"""SELECT (SELECT note FROM checkpoint), damage, version, seq + 1, record_id,
        (SELECT string_agg(record_id, '' ORDER BY seq) FROM records WHERE seq >= ?1 AND seq < ?1 + 64),
        CASE WHEN seq >= ?1 THEN EXISTS (SELECT 1 FROM records WHERE {RARE} AND seq + 0 >= ?1) END
    FROM ledger_state LEFT JOIN (SELECT seq, record_id FROM records ORDER BY seq DESC LIMIT 1) AS last ON true"""


class Follower(Writer):
    store: PostgresStore
    _note: str
    # What this host has itself found wrong. `damage` may also be another's word.
    _fault: str | None
    _flagged: str | None = None
    _owed_gap: Entry | None = None
    _followed = False
    _key: HostKey
    recoveries: Recoveries

    def reload(self) -> None:
        """Start again from record 0 and the last checkpoint that this host signed."""
        self.frontier, self.last_id, self._note, self._fault = Frontier(), None, "", None
        self._keys_read = 0  # ahead of the head in hand, if a locked table kept that from following
        try:
            self.lineage = Lineage.of(self.store.first_body(), [])
        except VerificationError as error:
            raise Unavailable(f"{self.directory.shown} is damaged ({error}). Restore a backup.") from None
        self.signer = Signer(self.lineage.current.name, self._key.private)
        kept = self.directory.read_checkpoint()
        if kept and kept.startswith("auditable/") and kept.partition("\n")[0] != self.signer.key.name:
            raise NoKey(
                f"{self.directory} belongs to another ledger than the one in {self.directory.shown}. "
                f"Check {STORE_VARIABLE}, or give each ledger a directory of its own."
            )
        self.look_again()
        if kept and not self._fault:
            self._check_kept(kept)

    def open(self, note: str) -> Checkpoint:
        """One of the ledger's checkpoints, or one of ours from after a joining that the database has lost."""
        with contextlib.suppress(BadNote):
            return Checkpoint.open(note, self.signer.key)
        return self.lineage.open(note)

    def _check_kept(self, note: str) -> None:
        try:
            kept = self.open(note)
            fault = self._loss(kept.size, kept.root, self.frontier)
        except (BadNote, Damaged) as error:
            fault = f"the database, or the checkpoint in {self.directory}, is damaged ({error})"
        if fault and not self.damage and self.recoveries.excuse_loss(self.lineage, self.store):
            self._owed_gap, fault = gap_for(note, fault), None
        self._warn_others(fault)
        self._fault = self.damage = fault or self.damage

    def _loss(self, size: int, root: bytes, head: Frontier) -> str | None:
        if size > head.size:
            return f"the database has {head.size} records, but {host_name()} has seen {size} signed"
        if size:
            proof = self.store.with_nodes(lambda nodes: merkle.consistency_proof(size, head.size, nodes))
            try:
                merkle.verify_consistency(size, head.size, root, head.root(), proof)
            except merkle.BadProof:
                return f"the database diverges from a checkpoint that {host_name()} has seen"
        return None

    def _warn_others(self, fault: str | None) -> None:
        """A host that saw none of the lost records would go on, and pay again."""
        if fault and not self._flagged:  # else this could come just after a recovery, and undo it
            self.store.db.execute("UPDATE ledger_state SET damage = ? WHERE damage IS NULL", (fault,))

    def look_again(self) -> None:
        row = self.store.db.execute(_HEAD, (self.frontier.size,)).fetchone() or (None,) * 7
        note, self._flagged, version, size, last_id, new_ids, has_rare = row
        if version != self.store.version():
            raise Unavailable(f"the schema in {self.directory.shown} has changed. Upgrade auditable-sdk here.")
        if not self._fault and (note, size, last_id) != (self._note, self.frontier.size, self.last_id):
            try:
                if has_rare:
                    newer = self.store.own_bodies(*KEY_KINDS, since=max(self.frontier.size, self._keys_read))
                    self.lineage.extend(body for body in newer if body.seq < (size or 0))
                    self._keys_read = size or 0
                self._fault = self._follow(note or "", size or 0, last_id, bytes.fromhex(new_ids or ""))
            except (ValueError, Damaged, VerificationError) as error:
                self._fault = f"the database or its checkpoint is damaged ({error})"
        self.damage = self._fault or self._flagged

    def _follow(self, note: str, size: int, last_id: str | None, leaves: bytes) -> str | None:
        """Move to the database's head, if a key in force signed it and it extends the head in hand."""
        signed, head = self.lineage.open(note), self.frontier.copy()
        head.extend([leaves[start : start + 32] for start in range(0, len(leaves), 32)], LOWEST_STORED_LEVEL)
        if not leaves or (signed.size, signed.root) != (head.size, head.root()):
            head = self.store.with_nodes(lambda nodes: Frontier.load(size, nodes))
            if loss := self._loss(self.frontier.size, self.frontier.root(), head):
                self._warn_others(loss)
                return loss
            if not self._is_last(last_id, head):
                return "the database does not match its own signed checkpoint"
        if (signed.size, signed.root, size) != (head.size, head.root(), head.size):
            return "the database does not match its own signed checkpoint"
        self.frontier, self.last_id, self._note, self._followed = head, last_id, note, True
        return None

    def _is_last(self, id: str | None, head: Frontier) -> bool:
        """The next record will name it, and the root does not depend on it if the tree's stored nodes cover it."""
        proof = self.store.with_nodes(lambda nodes: merkle.inclusion_proof(head.size - 1, head.size, nodes))
        with contextlib.suppress(merkle.BadProof):
            merkle.verify_inclusion(head.size - 1, head.size, bytes.fromhex(id or ""), proof, head.root())
            return True
        return False

    def _is_current(self) -> bool:
        self.look_again()
        if not self.damage:
            self.recoveries.meet(self.lineage)
        return not self.damage

    def adopt(self, committed: Batch) -> None:
        super().adopt(committed)
        self._note = committed.note or self._note
        self.is_alone, self._followed = not self._followed, False

    def note(self) -> str:
        return self._note

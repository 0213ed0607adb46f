"""Make a fleet's ledger writable again, from any one host.

Each host knows only of the lost records that it saw, and some hosts are away. So a recovery accepts, for all of
them, the loss of whatever was signed before it. A host that meets one adds its own gap, and goes on: see `hosts.py`.
"""

from .. import clock
from ..errors import Unavailable, VerificationError
from ..schema import tables
from ..schema.chain import Walk
from ..schema.integrity import first_difference
from ..schema.store import Store
from ..server.sequencer import Batch
from ..sqlite.recovery import loss_facts, what_was_done
from ..sqlite.store import scratch
from ..tlog.keyring import Keyring
from ..tlog.note import claimed_size
from ..tlog.record import Body, Entry
from . import catalog, ddl
from .sequencer import FleetWriter
from .store import PostgresStore

_FOR_ALL = " Admissions and revocations among them are forgotten too. The other hosts go on by themselves."


def recover(writer: FleetWriter) -> str:
    """Returns a sentence that says what was done. The writer must be opened afresh."""
    store, outside = writer.store, writer.directory.read_checkpoint()
    with store.alone(), scratch() as derived:
        causes = _repair_definitions(store)
        alarm, inside = store.alarm(), store.note()
        walk = Walk(claimed_size(note or "") for note in (inside, outside))
        try:
            walk.run(store.rows(), lambda records, nodes: derived.derive(store.fitted(records), nodes))
            writer.keyring = Keyring.of(store.first_body(), walk.key_records)
        except VerificationError as error:
            raise Unavailable(f"{error}. A broken chain cannot be recovered: restore a backup first.") from None
        size = walk.frontier.size
        causes += _repair_rows(store, derived, size)
        own, kept = writer.opened(inside), writer.opened(outside)
        signed = any(c and c.size == size and walk.roots[size] == c.root for c in (own, kept))
        lost = [c for c in (own, kept) if c and walk.roots[c.size] != c.root]
        if not writer.keyring.in_fleet:
            causes.append("the ledger was not yet a fleet's")
        if not own:
            causes.append("the checkpoint in the database is missing, or is not valid")
        is_gap = bool(lost or alarm or not signed or (outside and not kept))
        if not (is_gap or causes):
            return "The ledger verifies, so there is nothing to recover."
        cause = (alarm or writer.damage if is_gap else None) or [*causes, "records were lost or rewritten"][0]
        facts = loss_facts(writer, cause, size, signed, (inside, outside)) if is_gap else dict[str, object](cause=cause)
        writer.frontier, writer.last_id = walk.frontier.copy(), walk.last_id
        try:
            owed = writer.owed()
        except Unavailable as error:
            raise Unavailable(f"this host may not sign, so recover from one that may: {error}") from None
        batch = writer.stage_statements(owed, Batch(store, walk.frontier, walk.last_id))
        entry = Entry(Body("gap" if is_gap else "repair", clock.new_id(), clock.now(), facts=facts))
        batch = writer.stage([entry], batch.frontier, batch.last_id, own=True)
        if is_gap:
            batch = writer.stage_statements([(writer.signer, "recover", writer.signer.key)], batch)
        store.db.execute("UPDATE ledger_state SET damage = NULL")
    writer.keyring.extend(store.own_bodies("fleet", since=size))
    writer.recoveries.meet(writer.keyring)
    writer.keep_outside(batch.note)
    return what_was_done(size, facts) + (_FOR_ALL if is_gap else "")


def _repair_definitions(store: PostgresStore) -> list[str]:
    """Only what differs is made again, so the rest keeps its grants."""
    repaired: list[catalog.Fault] = []
    while fault := next(catalog.faults(store.db), None):
        if fault in repaired or not (fault.removal or fault.what in ddl.DERIVED):
            raise Unavailable(f"{fault}, which cannot be repaired. Put it back, or restore a backup.")
        repaired.append(fault)
        store.db.script(fault.removal or catalog.remaking(store.db, fault.what))
    return [*map(str, repaired)]


def _repair_rows(store: PostgresStore, derived: Store, size: int) -> list[str]:
    causes = []
    if (stray := store.first_stray_payload(size)) is not None:
        causes.append(f"record {stray} has a payload, but does not exist")
        store.db.execute("DELETE FROM payloads WHERE seq < 0 OR seq >= ?", (size,))
    for table in tables.DERIVED_ORDER:
        if difference := first_difference(store, derived, table):
            causes.append(str(difference))
            store.fill_from(derived, [table])
    return causes

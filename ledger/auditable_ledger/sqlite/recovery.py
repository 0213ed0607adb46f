"""Make a ledger writable again after it lost records or its derived tables were changed.

Recovery hides nothing: what it accepts is written into the chain. It cannot
bring records back, and it refuses a chain that is broken in the middle.
"""

import sqlite3
from collections.abc import Sequence

from .. import clock
from ..errors import Unavailable, VerificationError
from ..schema.chain import Walk
from ..schema.integrity import verify_store
from ..server.sequencer import Writer
from ..tlog.keyring import Keyring
from ..tlog.record import Body, Entry
from .sequencer import SqliteWriter


def recover(writer: SqliteWriter) -> str:
    """Returns a sentence that says what was done."""
    store, outside = writer.store, writer.directory.read_checkpoint()
    loss = writer.known_loss()
    with store.transaction():
        try:
            verify_store(store, {"the checkpoint kept outside the database": outside or ""})
        except (VerificationError, sqlite3.OperationalError) as error:
            # A checkpoint from after a lost rotation would go on record as a forgery.
            cause = loss if loss and writer.handovers else str(error).partition("; `auditable")[0]
        else:
            if loss is None:
                return "The ledger verifies, so there is nothing to recover."
            cause = loss
        own_note = store.note()
        own, kept = writer.opened(own_note), writer.opened(outside)
        walk = Walk(checkpoint.size for checkpoint in (own, kept) if checkpoint)
        store.clear_derived(store.head()[0])
        try:
            walk.run(store.rows(), store.derive)
            if walk.frontier.size:
                Keyring.of(store.first_body(), walk.key_records)
        except VerificationError as error:
            raise Unavailable(f"{error}. A broken chain cannot be recovered: restore a backup first.") from None
        size = walk.frontier.size
        signed = size == 0 or any(c and c.size == size and walk.roots[size] == c.root for c in (own, kept))
        complete = kept is not None and all(walk.roots.get(c.size) == c.root for c in (own, kept) if c)
        if signed and complete and not loss:
            kind, facts = "repair", dict[str, object](cause=cause)
        else:
            kind, facts = "gap", loss_facts(writer, cause, size, signed, (own_note, outside))
        entries = [Entry(Body(kind, clock.new_id(), clock.now(), facts=facts))]
        batch = writer.stage([*writer.owed(size), *entries], walk.frontier, walk.last_id, own=True)
    writer.keep_outside(batch.note)
    writer.directory.backup_mark.unlink(missing_ok=True)
    writer.reload()
    return what_was_done(size, facts)


def what_was_done(size: int, facts: dict[str, object]) -> str:
    if (signed := facts.get("earlier_records_were_signed")) is None:
        return f"Rebuilt the derived tables from {size} records, none of them lost."
    done = f"Recorded a gap after {size} records ({facts['cause']}). Keys used in lost records are free again."
    return done if signed else f"{done} No signature covered the records that remain: the gap says so."


def loss_facts(writer: Writer, cause: str, size: int, signed: bool, notes: Sequence[str | None]) -> dict[str, object]:
    """`notes` are the checkpoints inside and outside the database. The gap keeps the one that knew of most records."""
    inside, outside = notes
    own, kept = map(writer.opened, notes)
    note, longest = (inside, own) if own and own.size > (kept.size if kept else size) else (outside, kept)
    facts: dict[str, object] = {"cause": cause, "earlier_records_were_signed": signed}
    if longest:
        facts |= {"records": max(longest.size - size, 0), "abandoned_checkpoint": note}
    return facts

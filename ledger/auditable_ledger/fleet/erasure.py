"""Remove payloads from a fleet's tables, in one transaction. `scrub.py` then removes the copies.

What to erase is chosen in a private SQLite copy, by the very SQL that a lone ledger uses. Most of that copy is
made before the log is locked, so the other hosts wait only for the rest.
"""

import contextlib

from .. import faults
from ..chain import Walk
from ..erasure import erased_ranges, planned
from ..errors import Busy, Locked, Unavailable, VerificationError
from ..protocol import Erase, Erased
from ..record import Entry, encode
from ..stores import schema
from ..stores.run_status import forget_errors
from ..stores.scratch import scratch
from ..stores.sqlite import SqliteStore
from . import scrub
from .loading import replace_tables
from .writer import FleetWriter

_LOCK_TRIES = 10


def erase(writer: FleetWriter, ask: Erase) -> Erased:
    """Unless it is refused or a dry run, the payloads are gone from the tables on return."""
    writer.require_in_force()
    try:
        with scratch(indexed=True) as copy:
            return _erase(writer, ask, copy)
    except VerificationError as error:
        raise Unavailable(f"nothing was erased, since the ledger does not verify: {error}.") from None


def _erase(writer: FleetWriter, ask: Erase, copy: SqliteStore) -> Erased:
    store, walk = writer.store, Walk()
    with store.transaction("DEFERRED"):
        # Each payload is checked before it goes, or an erasure would hide that it had been tampered with.
        walk.run(store.rows(), copy.append)
        if ask.dry_run:
            return planned(copy, writer.digest_key, ask)[0]
    faults.point("erase.after_copy")
    with contextlib.ExitStack() as stack:
        _lock(writer, stack)
        if store.own_bodies("erasure", since=walk.frontier.size):
            raise Busy("another erasure came first")
        walk.run(store.rows(since=walk.frontier.size), copy.append)
        if walk.frontier.root() != writer.frontier.root():
            raise VerificationError("the records do not have the root that was signed")
        report, entries = planned(copy, writer.digest_key, ask)
        if not entries:
            return report
        report.seq = writer.frontier.size
        writer.directory.publish(writer.directory.erasing, b"", 0o600)
        faults.point("erase.after_plan")
        _remove(writer, copy, entries)
        batch = writer.stage(entries, walk.frontier, walk.last_id, own=True)
        scrub.begin(store, report.seq)
        faults.point("erase.before_commit")
    faults.point("erase.after_commit")
    writer.adopt(batch)
    return report


def _lock(writer: FleetWriter, stack: contextlib.ExitStack) -> None:
    """Having come so far, wait out a busy log rather than make the copy again."""
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(Locked):
            stack.enter_context(writer.locked())
            break
    else:
        stack.enter_context(writer.locked())
    writer.store.be_patient()


def _remove(writer: FleetWriter, copy: SqliteStore, entries: list[Entry]) -> None:
    store, ranges = writer.store, erased_ranges(entries)
    copy.clear_what_payloads_give()
    Walk(erasing=ranges).run(
        copy.rows(), lambda records, nodes: copy.derive_from_payloads(store.fitted(records), nodes)
    )
    replace_tables(copy, store, schema.FROM_PAYLOADS)
    sql = """DELETE FROM payloads USING json_each(?) AS j
        WHERE seq BETWEEN (j.value::json ->> 0)::bigint AND (j.value::json ->> 1)::bigint"""
    store.db.execute(sql, (encode(ranges).decode(),))
    forget_errors(store)

"""Remove payloads, and every copy of them in the ledger's directory.

The plan is saved first, and holds no erased text. One transaction then deletes the payloads, derives the
tables again and records the erasure. Last, the database is written afresh, and its WAL, the spool and the log are
blanked. The plan is deleted only then, so the next writer finishes whatever a crash cut short.
"""

import contextlib
import itertools
import os
import shutil
from typing import Any

import msgspec

from .. import clock, faults
from ..directory import Directory
from ..errors import Unavailable, VerificationError
from ..ipc.protocol import Erase, Erased
from ..keys import DigestKey
from ..server import service
from ..server.ingest import Intake
from ..system import sync_directory
from ..tlog.record import Body, Entry, encode
from .selection import selection
from .sequencer import SqliteWriter
from .store import SqliteStore

_RANGES_A_RECORD = 500


class Plan(msgspec.Struct):
    head: str | None
    entries: list[Entry]
    # An earlier erasure still waits for its scrub.
    follows_another: bool


def erase(writer: SqliteWriter, ask: Erase) -> Erased:
    """Unless it is refused or a dry run, the payloads are gone from the tables on return. `scrub` must follow."""
    report, entries = planned(writer.store, writer.digest_key, ask)
    if entries:
        report.seq = writer.frontier.size
        plan = Plan(writer.last_id, entries, writer.directory.erasing.exists())
        writer.directory.publish(writer.directory.erasing, encode(plan), 0o600, replace=True)
        faults.point("erase.after_plan")
        _carry_out(writer, plan)
    return report


def planned(store: SqliteStore, digest_key: DigestKey, ask: Erase) -> tuple[Erased, list[Entry]]:
    """What would go, and the records that say so. There are none if nothing is to be done."""
    now = clock.now()
    earlier = store.own_bodies("erasure")
    for body in earlier:
        if body.id == ask.id:  # asked again, after a crash
            done = body.facts or {}
            return Erased(done["payloads"], done["runs"], done["actions"], body.seq), []

    def digest(kind: str, name: str) -> str:
        return digest_key.digest(f"erase {kind} {name}")

    asked_before = {found for body in earlier for found in (body.facts or {}).get("asked", ())}
    with selection(store.db, ask, now) as chosen:
        report = Erased(*chosen.counts(), None, chosen.unsettled(), chosen.partly_erased_runs(), chosen.entangled())
        report.unmatched = [
            f"{kind} {name}" for kind, name in chosen.unmatched if digest(kind, name) not in asked_before
        ]
        if ask.dry_run or report.unmatched or not report.payloads or (report.unsettled and not ask.force):
            return report, []
        facts: dict[str, Any] = {"by": ask.by, "payloads": report.payloads, "runs": report.runs}
        facts |= {"actions": report.actions, "forced": len(report.unsettled), "before": ask.before}
        facts["asked"] = [*(digest("resource", n) for n in ask.resources), *(digest("text", t) for t in ask.texts)]
        entries: list[Entry] = []
        ranges = chosen.ranges()
        while part := list(itertools.islice(ranges, _RANGES_A_RECORD)):
            id, first = (clock.new_id(), {"continues": ask.id}) if entries else (ask.id, facts)
            entries.append(Entry(Body("erasure", id, now, facts=first | {"records": part})))
        aftermath = {"keys": chosen.inherited_keys(), "entangled": report.entangled}
    if any(aftermath.values()):
        entries.append(Entry(Body("aftermath", clock.new_id(), now, facts=aftermath)))
    return report, entries


def erased_ranges(entries: list[Entry]) -> list[list[int]]:
    return [span for entry in entries for span in (entry.body.facts or {}).get("records", ())]


def clean_directory(directory: Directory, intake: Intake) -> None:
    intake.blank_committed()
    with contextlib.suppress(FileNotFoundError):
        os.truncate(directory.log, 0)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(directory.replaced)
    faults.point("erase.after_spool")


def resume(writer: SqliteWriter) -> None:
    """Call it before anything else is written."""
    try:
        plan = msgspec.json.decode(writer.directory.erasing.read_bytes(), type=Plan)
    except (FileNotFoundError, ValueError):
        return
    if plan.entries and plan.head == writer.last_id and not writer.damage:
        _carry_out(writer, plan)


def _carry_out(writer: SqliteWriter, plan: Plan) -> None:
    store, directory = writer.store, writer.directory
    ranges = erased_ranges(plan.entries)
    try:
        with store.transaction():
            walk = store.derive_without(ranges, store)
            if walk.frontier.root() != writer.frontier.root():
                raise VerificationError("the records do not have the root that was signed")
            store.delete_payloads(ranges)
            batch = writer.stage(plan.entries, walk.frontier, walk.last_id, own=True)
            faults.point("erase.before_commit")
    except Exception as error:
        # Else it would be tried at every start, and keep the ledger down.
        with contextlib.suppress(OSError):
            if plan.follows_another:
                os.truncate(directory.erasing, 0)
            else:
                directory.erasing.unlink()
        if isinstance(error, VerificationError):
            raise Unavailable(f"nothing was erased, since the ledger does not verify: {error}.") from None
        raise
    faults.point("erase.after_commit")
    writer.adopt(batch)


class Scrub(service.Scrub):
    _rewritten = False

    def attempt(self, writer: SqliteWriter, intake: Intake) -> None:
        """All that was spooled before the erasure must have been drained."""
        store, directory = writer.store, writer.directory
        if not self._rewritten:
            clean_directory(directory, intake)
            if not store.empty_wal():
                return
            # Finding this out by filling the disk would fail the agents' own writes.
            if (lacking := store.bytes_in_use() - shutil.disk_usage(directory.path).free) > 0:
                raise Unavailable(
                    f"writing {directory.database} afresh needs {(lacking >> 20) + 1} MiB more free space."
                )
            # Free pages, and the slack in pages that are in use, keep old bytes. `secure_delete` misses some.
            store.db.execute("VACUUM")
            self._rewritten = True
            faults.point("erase.after_vacuum")
        if store.empty_wal():
            self._rewritten, self.problem, self.next_try = False, None, 0.0
            directory.erasing.unlink()
            sync_directory(directory.path)

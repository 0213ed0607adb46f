"""Leases between hosts, as rows.

Within a host the kernel's locks keep holders apart, and tell its sidecar which are alive. A row keeps other
hosts out. It goes when its own sidecar sees its holder gone, so a restart or a lost connection leaves it be.

A host that has been silent for `SILENCE` seconds may still be acting. Another may borrow its leases, but only to
settle its action; once that is settled, they are broken. A holder with nested ones is a family, and goes whole.
An intent is admitted only from a holder whose row is still there, and shared with no other host. Nor is one from a
`lent` row, whose holder may have read a resource that an action in doubt went on to change.
"""

import time
from typing import NamedTuple

from .. import states
from ..errors import Busy, Locked, Unavailable
from ..ipc.leases import Leases, alive
from ..ipc.protocol import Lease, Taken
from ..keys import DigestKey
from ..schema.questions import Standing
from ..schema.tables import WAITING
from ..tlog.note import VerifierKey
from ..tlog.record import Change
from .hosts import HEARTBEAT, SILENCE, SILENT
from .store import LEASES_LOCK, LOCK_SPACE, PostgresStore, taking

_REST = 0.004  # a refusal is repeated from memory for so long, or waiting calls would keep the server busy
_COURTESY = 0.03  # long enough for a waiting host to ask again

# Not a join, which may be planned as a pass over every action there has ever been.
_FAMILY = """leases AS f WHERE (f.host_id, f.family) = (l.host_id, l.family)
    AND (SELECT status FROM actions WHERE action_id = f.action_id)"""
IS_UNSETTLED = f"EXISTS (SELECT 1 FROM {_FAMILY} IN {states.UNCERTAIN})"
_RIVALS = f"""SELECT l.host_id, l.family, l.names, l.wanted, l.action_id, h.name, {SILENT},
        EXISTS (SELECT 1 FROM {_FAMILY} IS NOT NULL),
        ARRAY(SELECT action_id FROM {_FAMILY} IN {states.UNCERTAIN})
    FROM leases AS l LEFT JOIN hosts AS h USING (host_id) WHERE l.host_id <> ? AND l.names && ?::text[]"""
# A lost row is a refused intent, and an intent's own sync takes the row to the disk with it.
_UNSYNCED = "SELECT set_config('synchronous_commit', 'off', true)"


class Rival(NamedTuple):
    host_id: str
    family: str
    names: list[str]
    wanted: bool
    action_id: str | None
    host_name: str | None
    silent: bool | None
    acted: bool
    unsettled: list[str]  # the actions of its family

    @property
    def is_breakable(self) -> bool:
        return bool(self.silent) and self.acted and not self.unsettled

    def __str__(self) -> str:
        host = f"the host {self.host_name} ({self.host_id})"
        if not self.silent:
            return f"another call, on {host}"
        if self.unsettled:
            return f"{host}, which is unreachable with an action in doubt. Sweep, or resolve that action"
        return f"{host}, which is unreachable. If it is gone, run `auditable ledger free {self.host_id}`"


class LeaseRows:
    def __init__(self, store: PostgresStore, host_id: str, digest_key: DigestKey, local: Leases) -> None:
        self._store, self._db, self._host_id, self._keyed = store, store.db, host_id, digest_key.digest
        self._local = local
        self._claim_id()
        self.holders = {row[0] for row in self._db.execute("SELECT holder FROM leases WHERE host_id = ?", (host_id,))}
        self._barred: dict[str, tuple[float, str]] = {}  # until when, and whose
        self._next_beat = 0.0

    def _claim_id(self) -> None:
        """A cloned machine would take its twin's leases for dead. The timeout ends a session that its host has lost."""
        self._db.script(f"SET idle_session_timeout = '{2 * SILENCE}s'")
        try:
            self._db.execute(f"SELECT pg_advisory_lock({LOCK_SPACE}, ?::int)", (int(self._host_id[:8], 16) >> 1 | 1,))
        except Locked:
            raise Busy(
                f"the host {self._host_id} is already connected. A session that it lost ends within {2 * SILENCE} s. "
                "If this machine is a clone of another, delete host.json from its ledger directory."
            ) from None

    def check_in(self, name: str, key: VerifierKey) -> None:
        sql = """INSERT INTO hosts VALUES (?, ?, ?, clock_timestamp())
            ON CONFLICT (host_id) DO UPDATE SET name = excluded.name, key = excluded.key, seen_at = excluded.seen_at"""
        self._db.execute(sql, (self._host_id, name, str(key)))

    def beat(self) -> None:
        # In a transaction, it would leave all that is written there unsynced.
        if (now := time.monotonic()) >= self._next_beat and not self._db.in_transaction:
            self._next_beat = now + HEARTBEAT
            sql = f"UPDATE hosts SET seen_at = clock_timestamp() WHERE host_id = ? AND ({_UNSYNCED}) = 'off'"
            self._db.execute(sql, (self._host_id,))

    def _rivals(self, names: list[str]) -> list[Rival]:
        return [Rival(*row) for row in self._db.execute(_RIVALS, (self._host_id, names))] if names else []

    def take(self, ask: Lease) -> Taken | None:
        """All or none. The caller holds the same leases on its own host."""
        self.beat()
        names, now = {self._keyed(name)[:32]: name for name in ask.names}, time.monotonic()
        self._barred = {name: bar for name, bar in self._barred.items() if bar[0] > now}
        for name in self._barred.keys() & names.keys():
            return Taken(names[name], self._barred[name][1])
        keys = {self._keyed(name)[:32] for name in ask.keys}
        outer = [holder for holder in ask.within if not self._is_gone(holder)]
        with self._store.transaction(lock=LEASES_LOCK):
            self._db.defer(_UNSYNCED)
            if outer and self._store.value("SELECT count(*) FROM leases WHERE holder = ANY (?)", outer) < len(outer):
                raise Unavailable(_LOST)
            rivals = self._standing(self._rivals([*names]))
            lent = {r.family for r in rivals if r.silent and r.unsettled and (ask.settling or keys & {*r.names})}
            for rival in rivals:
                if rival.family not in lent:
                    if not rival.wanted:
                        self._db.execute("UPDATE leases SET wanted = true WHERE family = ?", (rival.family,))
                    name = next(name for name in rival.names if name in names)
                    if not rival.silent:
                        self._barred[name] = time.monotonic() + _REST, str(rival)
                    return Taken(names[name], str(rival))
            # A repeat settles the action of its own key before it reads anything.
            others = {id for r in rivals for id in r.unsettled} - {r.action_id for r in rivals if keys & {*r.names}}
            row = ask.holder, [*ask.within, ask.holder][0], self._host_id, [*names], ask.step, bool(others)
            sql = """INSERT INTO leases (holder, family, host_id, names, step_id, lent)
                VALUES (?, ?, ?, ?::text[], ?, ? <> 0) ON CONFLICT DO NOTHING"""
            self._db.execute(sql, row)
            self.holders.add(ask.holder)
        return None

    def _standing(self, rivals: list[Rival]) -> list[Rival]:
        """Those that remain, once the leases of silent hosts' settled actions are broken."""
        for rival in rivals:
            if rival.is_breakable:
                self._db.execute("DELETE FROM leases WHERE host_id = ? AND family = ?", (rival.host_id, rival.family))
        return [rival for rival in rivals if not rival.is_breakable]

    def host_still_acting(self, change: Change) -> str | None:
        """A host that was silent for a while may be back, with the action that it left in doubt still under way."""
        sql = f"""SELECT l.holder, l.host_id, h.name FROM leases AS l JOIN actions AS a USING (action_id)
            JOIN hosts AS h USING (host_id) WHERE a.action_id = ? AND a.holder = l.step_id AND NOT {SILENT}"""
        for holder, host_id, name in self._db.execute(sql, (change.id,)):
            if host_id != self._host_id or not self._is_gone(holder):
                return f"{name} ({host_id})"
        return None

    def gone(self) -> list[str]:
        """This host's holders that have a row, and have finished or died."""
        return [*filter(self._is_gone, self.holders)]

    def _is_gone(self, holder: str) -> bool:
        return self._local.is_free(alive(holder))

    def fence(self, change: Change) -> str | None:
        """Tie an action to the leases that it was judged under. Call it in the transaction that records it."""
        if change.holder is None or change.rev is None:
            return None
        self._db.defer(taking(LEASES_LOCK))
        sql = """WITH tied AS (UPDATE leases SET action_id = ?1 WHERE host_id = ?2 AND step_id = ?3 RETURNING family)
            SELECT names, lent, EXISTS (SELECT 1 FROM leases AS l WHERE l.host_id <> ?2 AND l.names && own.names)
            FROM leases AS own WHERE host_id = ?2 AND family IN (SELECT family FROM tied)"""
        family = self._db.execute(sql, (change.id, self._host_id, change.holder)).fetchall()
        if change.status not in states.UNDER_WAY:
            return None
        if not family:
            return _LOST
        shared = [name for names, _, is_shared in family if is_shared for name in names]
        if rivals := self._standing(self._rivals(shared)):
            return f"its resources are still leased to {rivals[0]}."
        return _LENT if any(lent for _, lent, _ in family) else None

    def release(self, holders: list[str]) -> None:
        """Their outcomes must have been committed."""
        sql = f"""DELETE FROM leases WHERE host_id = ?1 AND holder = ANY (?2) AND ({_UNSYNCED}) = 'off'
            RETURNING CASE WHEN wanted THEN ARRAY(SELECT unnest(names) EXCEPT
                SELECT unnest(o.names) FROM leases AS o WHERE o.host_id = ?1 AND o.holder <> ALL (?2)) END"""
        # Another host gets its turn at those that it wants and that are now free, or a busy one would never let it in.
        for (names,) in self._db.execute(sql, (self._host_id, holders)):
            self._barred |= dict.fromkeys(names or (), (time.monotonic() + _COURTESY, "another host"))
        self.holders.difference_update(holders)

    def under_way(self) -> tuple[dict[str, Standing], dict[str, Standing]]:
        """This host's actions that are being carried out, and those that no host is known to be carrying out."""
        sql = f"""SELECT a.action_id, a.status, a.rev, a.holder, a.run_id, l.host_id = ?1
            FROM actions AS a LEFT JOIN leases AS l ON l.step_id = a.holder LEFT JOIN hosts AS h USING (host_id)
            WHERE {WAITING} AND {states.sql(states.UNDER_WAY)}
                AND (l.host_id = ?1 OR h.host_id IS NULL OR {SILENT})"""
        ours: dict[str, Standing] = {}
        lost: dict[str, Standing] = {}
        for action_id, *standing, is_ours in self._db.execute(sql, (self._host_id,)):
            (ours if is_ours else lost)[action_id] = Standing(*standing)
        return ours, lost

    def free(self, host_id: str) -> int:
        """Break a silent host's leases, but for those of an action in doubt. Returns how many stay."""
        with self._store.transaction(lock=LEASES_LOCK):
            silent = self._store.value(f"SELECT {SILENT} FROM hosts AS h WHERE host_id = ?", host_id)
            if silent:
                self._db.execute(f"DELETE FROM leases AS l WHERE host_id = ? AND NOT {IS_UNSETTLED}", (host_id,))
                return int(self._store.value("SELECT count(DISTINCT family) FROM leases WHERE host_id = ?", host_id))
        why = "no host has that id" if silent is None else f"it was heard from in the last {SILENCE} s"
        raise Unavailable(f"the leases of {host_id} were not freed: {why}. `auditable ledger hosts` lists them.")


_LOST = "its leases were given to another host while this one was unreachable, or the database lost them. Retry."
_LENT = "another host's action on its resources was in doubt while this one was judged. Retry."

"""Who is in a fleet: the chain's keys, beside what the `hosts` and `leases` tables say of each."""

from dataclasses import dataclass
from typing import Literal

from .. import clock
from ..audit.verify import lineage_of, snapshot
from ..directory import Directory
from ..tlog.keyring import Lineage
from ..tlog.note import VerifierKey
from .leases import SILENT

_HOSTS = f"""SELECT key, host_id, name, seen_at, NOT {SILENT},
    (SELECT count(DISTINCT family) FROM leases AS l WHERE l.host_id = h.host_id)
    FROM hosts AS h ORDER BY seen_at DESC"""


Standing = Literal["admitted", "joined by itself", "revoked", "unknown"]


@dataclass
class Member:
    """A key counts as admitted only if admissions lead to it from the ledger's key.

    A key with no host has been admitted and not yet used, or is one that a host has replaced.
    """

    host: str | None
    name: str | None
    standing: Standing
    connected: bool
    seen_at: str | None
    leases: int
    key: str


def roster(directory: Directory) -> list[Member]:
    with snapshot(directory) as store:
        lineage, rows = lineage_of(store), store.db.execute(_HOSTS).fetchall()
    keys = {str(key): key for key in (*lineage.hosts, *sorted(lineage.admitted, key=str))}
    members = [
        Member(id, name, _standing(lineage, keys.get(key)), connected, clock.stamp(seen_at), leases, key)
        for key, id, name, seen_at, connected, leases in rows
    ]
    in_use = {member.key for member in members}
    for text, key in keys.items():
        if text not in in_use:
            name = lineage.hosts[key].name if key in lineage.hosts else None
            members.append(Member(None, name, _standing(lineage, key), False, None, 0, text))
    return members


def _standing(lineage: Lineage, key: VerifierKey | None) -> Standing:
    if key is None:
        return "unknown"
    if key in lineage.revoked:
        return "revoked"
    return "admitted" if key in lineage.vouched_for else "joined by itself"

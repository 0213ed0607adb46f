"""Who could sign a fleet's ledger, as an auditor should be told it. No I/O."""

from dataclasses import dataclass

from .lineage import Lineage


@dataclass(frozen=True)
class HostKey:
    """`name` is the host's own word. `joined` and `revoked` are records.

    `vouched_for` is true if admissions lead to it from the ledger's key. One by a key that joined by itself is
    worth no more than that key.
    """

    key: str
    name: str
    joined: int
    admitted: bool
    vouched_for: bool
    revoked: int | None

    def standing(self) -> str:
        how = "admitted" if self.vouched_for else "admitted by an unvouched key" if self.admitted else "by itself"
        ending = "" if self.revoked is None else f"; revoked at record {self.revoked}"
        return f"joined at record {self.joined}, {how}{ending}"


@dataclass(frozen=True)
class Fleet:
    hosts: list[HostKey]
    is_open: bool
    was_open: bool
    admitted_not_joined: list[str]

    def caveat(self) -> str:
        if self.was_open:
            when = "is open" if self.is_open else "was open for a time"
            return (
                f"Joining {when}, so anyone who has read the digest key, in the database or on a host, can make a key "
                "and sign, even another history from that time on. Only checkpoints kept elsewhere bind them."
            )
        return "Only admitted keys could ever join. Any of them can sign: only checkpoints kept elsewhere bind them."

    def lines(self) -> list[str]:
        return [
            "Signed by a fleet, with these keys:",
            *(f"  {host.key} ({host.name}): {host.standing()}" for host in self.hosts),
            *(f"  {key}: admitted, and has not joined" for key in self.admitted_not_joined),
            self.caveat(),
        ]


def fleet_of(lineage: Lineage) -> Fleet | None:
    if not lineage.in_fleet:
        return None
    hosts = [
        HostKey(host.key, host.name, host.seq, host.admitted, key in lineage.vouched_for, lineage.revoked.get(key))
        for key, host in lineage.hosts.items()
    ]
    waiting = sorted(str(key) for key in lineage.admitted if key not in lineage.hosts and key not in lineage.revoked)
    return Fleet(hosts, lineage.is_open, lineage.door is not None, waiting)

"""Which keys may sign a ledger, and when; and how an auditor is told that. No I/O.

Record 0 names the first key. Each `rotation` record names the next, and holds the old key's signature on it.
In a fleet, `fleet` records let several keys sign side by side, and rotations end.
A checkpoint must be signed by a key that was in force at its size, so a retired key cannot extend the log.
"""

import bisect
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..errors import VerificationError
from .note import BadNote, Checkpoint, Signer, VerifierKey, claimed_size, open_note
from .record import StoredBody

Event = Literal["open", "close", "admit", "join", "revoke", "recover"]


def endorsement_of(key: VerifierKey) -> str:
    """What the old key signs. It has two lines, so it can never pass for a checkpoint."""
    return f"auditable key rotation\n{key}\n"


def _statement(event: str, key: VerifierKey, prev_digest: str | None, ledger: VerifierKey) -> str:
    """It names the record before it, so it cannot be moved, and its signer vouches for all up to there.

    A bundle leaves that record out. So it also names the ledger's key, or it could be copied into a stranger's bundle.
    """
    return f"auditable fleet {event}\n{key} {prev_digest} {ledger}\n"


def fleet_facts(
    signer: Signer, event: Event, key: VerifierKey, prev_digest: str | None, ledger: VerifierKey, door: Signer | None
) -> dict[str, object]:
    """`open` names the door: a key that only the fleet's secret gives. A host that nobody admitted shows its ticket."""
    endorsement = signer.sign(_statement(event, key, prev_digest, ledger))
    ticket = {"ticket": door.sign(_statement("admit", key, prev_digest, ledger))} if door and event == "join" else {}
    return {"event": event, "verifier_key": str(key), "by": str(signer.key), "endorsement": endorsement, **ticket}


@dataclass
class Host:
    """A key that joined a fleet. Unless it was `admitted`, it vouched for itself."""

    key: str
    name: str
    seq: int
    admitted: bool


class Keyring:
    def __init__(self, first: VerifierKey) -> None:
        self.keys = [first]
        self._since = [-1]
        self.in_fleet = self.is_open = False
        self.door: VerifierKey | None = None  # if joining was ever open
        self.hosts: dict[VerifierKey, Host] = {}
        self.admitted: set[VerifierKey] = set()
        self.revoked: dict[VerifierKey, int] = {}
        self.vouched_for: set[VerifierKey] = set()  # admissions lead to these from the ledger's key
        self.recoveries: list[str] = []  # the ids of the gaps at which a host accepted a loss for all
        self._by_start: dict[str, list[VerifierKey]] = {}  # how their signatures start, in base64

    @classmethod
    def of(cls, first: StoredBody | None, key_records: Iterable[StoredBody]) -> "Keyring":
        try:
            if first is None or first.seq != 0:
                raise KeyError
            keyring = cls(VerifierKey.parse(str((first.facts or {})["verifier_key"])))
        except (BadNote, KeyError):
            raise VerificationError("it is missing, or does not name the ledger's key", 0) from None
        keyring.extend(key_records)
        return keyring

    def extend(self, key_records: Iterable[StoredBody]) -> None:
        for body in key_records:
            facts = {name: str(value) for name, value in (body.facts or {}).items()}
            try:
                key = VerifierKey.parse(facts.get("verifier_key", ""))
                if key.name != self.current.name:
                    raise BadNote("it has another name")
                (self._rotate if body.kind == "rotation" else self._apply)(body, facts, key)
            except BadNote as error:
                raise VerificationError(f"the key that it brings in is not endorsed: {error}", body.seq) from None

    def _rotate(self, body: StoredBody, facts: dict[str, str], key: VerifierKey) -> None:
        if open_note(facts.get("endorsement", ""), self.current) != endorsement_of(key):
            raise BadNote("the old key signed something else")
        if key in self.keys or self.in_fleet:
            raise BadNote("it was used before, or comes after the start of a fleet")
        self.keys.append(key)
        self._since.append(body.seq)

    def _apply(self, body: StoredBody, facts: dict[str, str], key: VerifierKey) -> None:
        event, by = facts.get("event", ""), VerifierKey.parse(facts.get("by", ""))
        if open_note(facts.get("endorsement", ""), by) != _statement(event, key, body.prev_digest, self.current):
            raise BadNote("its signer signed something else")
        if event == "join":  # by the key itself, or anyone could make it seem to vouch for their own ledger
            if by != key:
                raise BadNote("another key joined in its name")
            self._join(body, facts, key)
        elif not self.is_in_force(by):
            raise BadNote("its signer has no say in this ledger")
        elif event == "open" and not self.in_fleet:
            self.is_open, self.door = True, key
        elif event == "close":
            self.is_open = False
        elif event == "admit":
            self.admitted.add(key)
            if by == self.current or by in self.vouched_for:
                self.vouched_for.add(key)
        elif event == "recover":
            self.recoveries.append(str(body.prev_digest))
        elif event == "revoke":
            self.revoked.setdefault(key, body.seq)
        else:
            raise BadNote("its event is not known, or cannot happen here")
        self.in_fleet = True

    def _join(self, body: StoredBody, facts: dict[str, str], key: VerifierKey) -> None:
        if key in self.hosts or not self.may_join(key):
            raise BadNote("it was not admitted, or has joined before")
        ticket = _statement("admit", key, body.prev_digest, self.current)
        if not self.is_invited(key) and not (self.door and open_note(facts.get("ticket", ""), self.door) == ticket):
            raise BadNote("its ticket is for something else")
        self.hosts[key] = Host(str(key), facts.get("host", ""), body.seq, self.is_invited(key))
        self.vouched_for.add(self.current)
        self._by_start.setdefault(b64encode(key.id[:3]).decode(), []).append(key)

    @property
    def current(self) -> VerifierKey:
        """The ledger's key. In a fleet, that is the one which began it."""
        return self.keys[-1]

    def may_join(self, key: VerifierKey) -> bool:
        retired = key in self.revoked or key in self.keys[:-1]
        return not retired and (self.is_open or self.is_invited(key))

    def is_invited(self, key: VerifierKey) -> bool:
        return key in self.admitted or key == self.current

    def is_in_force(self, key: VerifierKey) -> bool:
        return key not in self.revoked and (key == self.current or key in self.hosts)

    def open(self, note: str) -> Checkpoint:
        size = claimed_size(note)
        starts = {line.rpartition(" ")[2][:4] for line in note.rpartition("\n\n")[2].split("\n")}
        keys = [key for start in starts for key in self._by_start.get(start, ()) if self.hosts[key].seq < size]
        keys.append(self.keys[bisect.bisect_left(self._since, size) - 1])
        problems = []
        for key in keys:
            try:
                if size > self.revoked.get(key, size):
                    raise BadNote("it is not signed by a key that is in force")
                return Checkpoint.open(note, key)
            except BadNote as error:
                problems.append(error)
        raise problems[0]

    def checked(self, note: str, name: str) -> Checkpoint:
        """Like `open`, for a verifier. `name` says which checkpoint it is."""
        try:
            return self.open(note)
        except BadNote as error:
            raise VerificationError(f"{name} is not valid: {error}") from None

    def require(self, key: VerifierKey | None, what: str) -> None:
        """Any one of the keys vouches for all: it signed its part, which names the rest."""
        if key is not None and key not in self.keys and key not in self.hosts:
            raise VerificationError(f"this {what} is signed by {self.current}, not by the key that you gave")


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


def fleet_of(keyring: Keyring) -> Fleet | None:
    if not keyring.in_fleet:
        return None
    hosts = [
        HostKey(host.key, host.name, host.seq, host.admitted, key in keyring.vouched_for, keyring.revoked.get(key))
        for key, host in keyring.hosts.items()
    ]
    waiting = sorted(str(key) for key in keyring.admitted if key not in keyring.hosts and key not in keyring.revoked)
    return Fleet(hosts, keyring.is_open, keyring.door is not None, waiting)

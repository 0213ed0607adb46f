"""Sort watched actions into groups that share resources, and load a group with all that bears on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from auditable_ledger import clock, protocol
from auditable_ledger.protocol import Summary

from ..capture import settings
from . import definition, scope
from .recorded import Recorded, load
from .runner import Runner


@dataclass
class Group:
    members: list[Summary]

    @property
    def leases(self) -> dict[str, str]:
        return {scope.on_resource(name): name for member in self.members for name in (*member.reads, *member.writes)}

    @property
    def lease_timeout(self) -> float:
        gates = [definition.registry.get(member.gate) for member in self.members]
        return min((gate.lease_timeout for gate in gates if gate), default=0)

    async def load(self, runner: Runner) -> list[Recorded]:
        """The members, and the other actions that wrote what they read, oldest first."""
        reads = sorted({name for member in self.members for name in member.reads})
        question = protocol.Writers(reads, min(member.seq for member in self.members), clock.now())
        writers = await runner.blocking(settings.client().ask, question, list[Summary]) if reads else []
        # A gated call inside a compensation only cancels an effect that is no longer counted.
        others = [writer for writer in writers if writer.undoes is None]
        found = await load(runner, list(dict.fromkeys(summary.id for summary in (*self.members, *others))))
        return sorted(found, key=lambda recorded: recorded.stored.seq)


def connected(summaries: Sequence[Summary]) -> list[Group]:
    """Groups with no resource in common; the one with the newest action comes first."""
    leaders = list(range(len(summaries)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_on: dict[str, int] = {}
    for index, summary in enumerate(summaries):
        for name in (*summary.reads, *summary.writes):
            leaders[leader(index)] = leader(first_on.setdefault(name, index))
    groups: dict[int, Group] = {}
    for index, summary in enumerate(summaries):
        groups.setdefault(leader(index), Group([])).members.append(summary)
    return sorted(groups.values(), key=lambda group: -max(member.seq for member in group.members))


async def needing_attention(runner: Runner, now: str) -> list[Summary]:
    return await runner.blocking(settings.client().ask, protocol.Attention(now), list[Summary])

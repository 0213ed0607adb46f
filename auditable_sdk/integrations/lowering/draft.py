"""A plan under construction."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._tracing import sources
from ..._tracing.resources import Template
from ...analysis.plan.flow import Flow
from .source import Source


class Part(NamedTuple):
    """Some nodes of the plan: those at which control enters them, and those from which it leaves."""

    entries: list[int]
    exits: list[int]


class Draft:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.max_steps: int | None = None
        self._notes: dict[str, dict[str, None]] = {}
        self._resources: dict[tuple[str, ...], str] = {}
        self._unchecked: dict[str, dict[str, None]] = {}

    def add(self, name: str, agent: str, source: Source | None = None, **fields: Any) -> int:
        node = {"idx": len(self.nodes), "name": name, "agent": agent, "kind": "tool_call"} | fields
        if source and source.tree and source.code:
            file = os.path.relpath(source.code.co_filename)
            node |= {"file": source.code.co_filename if file.startswith("..") else file, "line": source.tree.lineno}
        self.nodes.append({"reads": [], "writes": [], "suppress": []} | node | {"control_preds": [], "depends_on": []})
        return len(self.nodes) - 1

    def link(self, starts: Iterable[int], ends: Iterable[int], *, control: bool = True, data: bool = True) -> None:
        starts = list(starts)
        for end in ends:
            self.nodes[end]["control_preds"] += starts * control
            self.nodes[end]["depends_on"] += starts * data

    def note(self, text: str, name: str) -> None:
        """Names with the same text share one note."""
        self._notes.setdefault(text, {})[name] = None

    def resource(self, template: Template) -> str:
        """One name for all templates that mean the same, as `budget/{team}` and `budget/{cost_centre}` do."""
        with contextlib.suppress(sources.NoSource):
            template = sources.find(template).template
        return self._resources.setdefault(template.shape, template.text)

    def grant(self, agent: str, resources: Iterable[str]) -> None:
        """An agent's scope is what it can write with no gate in the way."""
        self._unchecked.setdefault(agent, {}).update(dict.fromkeys(resources))

    def plan(self, whole: Part) -> dict[str, Any]:
        for idx in whole.entries:
            self.nodes[idx]["entry"] = True
        self._pin()
        deciders = dict.fromkeys(node["agent"] for node in self.nodes if node["kind"] == "decision")
        nodes = []
        for node in self.nodes:
            node |= {edges: sorted(set(node[edges])) for edges in ("control_preds", "depends_on")}
            if node["agent"] not in deciders:  # plain code, which acts for whoever led to it
                del node["agent"]
            kept = [name for name in node if node[name] not in ([], None) or name == "control_preds"]
            nodes.append({name: node[name] for name in sorted(kept, key=lambda name: isinstance(node[name], list))})
        return {
            "nodes": nodes,
            "agents": {agent: {"scope": list(self._unchecked.get(agent, ()))} for agent in deciders},
            "max_steps": self.max_steps,
            "notes": [f"{text}: {', '.join(names)}." for text, names in self._notes.items()],
        }

    def _pin(self) -> None:
        """A gate holds a decision to the value that it saw, so a read which a later gate re-reads is pinned."""
        bits: dict[str, int] = {}
        rereads: dict[int, int] = {}
        successors: list[list[int]] = [[] for _ in self.nodes]
        for node in self.nodes:
            for pred in node["control_preds"]:
                successors[pred].append(node["idx"])
            names = {read["id"] for read in node["reads"] if read.get("revalidates")}
            rereads[node["idx"]] = sum(bits.setdefault(name, 1 << len(bits)) for name in names)
        for node, later in zip(self.nodes, Flow(successors).carry(rereads), strict=True):
            for read in node["reads"]:
                if not read.get("revalidates") and later & bits.get(read["id"], 0):
                    read["pinned"] = True

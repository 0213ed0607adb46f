"""Lower one function, and all that it calls, to nodes of the plan."""

from collections.abc import Callable, Iterable
from typing import Any

from ..._gate.definition import Gate
from ..._tracing.resources import Declaration
from ..._tracing.wrapping import declaration_of
from ...analysis.plan import PlanError
from ...analysis.plan.parsing import Parser
from .draft import Draft, Part
from .source import Source
from .uses import Jump, Use, function_behind, is_tool_object, uses_in

_MOST_NODES = 100_000


def name_of(tool: Any) -> str:
    declaration = None if is_tool_object(tool) else declaration_of(function_behind(tool))
    return str(declaration.target.name if declaration else tool.name)


class Calls:
    """`whole` lowers a graph or a crew. The graph or crew being lowered sets `declared` and `approved`."""

    def __init__(self, draft: Draft, whole: Callable[["Calls", Any, str], Part]) -> None:
        self.draft, self._whole = draft, whole
        self.declared: dict[str, Declaration] = {}
        self.approved: set[str] = set()  # the tools that a person approves
        self.jumps: list[Jump] = []  # met since the enclosing graph last took them
        self.open: list[Any] = []  # what is being lowered, so that recursion ends

    def lower(self, value: Any, name: str, agent: str, *, is_tool: bool = False) -> Part:
        """A node for `value`, and after it a node for each tool, model and interrupt that it uses."""
        if len(self.draft.nodes) > _MOST_NODES:
            raise PlanError(f"it unfolds to more than {_MOST_NODES:,} calls. Lint its subgraphs one at a time.")
        function, own_name = function_behind(value), name.rpartition("/")[2]
        declaration, source = declaration_of(function), Source(function).read()
        is_open = any(function is other for other in self.open)
        uses = [] if is_open else uses_in(value)
        is_subgraph = [use.kind for use in uses] == ["nested"] and declaration is None
        head = self.draft.add(name, name if is_subgraph else agent, source)
        node = self.draft.nodes[head]
        if is_tool and own_name in self.approved:
            node["human_gate"] = True
        if isinstance(declaration, Gate):
            self._gate(node, declaration)
            uses = [use for use in uses if use.kind in ("person", "jump")]  # the gate answers for what it calls
        elif resources := declaration or self.declared.get(own_name):
            self.declare(node, resources.resources)
        elif is_tool and not any(use.kind in ("tool", "choice", "nested", "jump") for use in uses):
            node["reads"].append({"id": None})
            self.draft.note("These tools declare no reads or writes, so the lints cannot see what they do", own_name)
        self.open.append(function)
        part = self._follow(head, uses, source)
        self.open.pop()
        self._suppress(source, self.draft.nodes[head:])
        return part

    def choice(self, tools: Iterable[Any], owner: str, agent: str) -> Part:
        parts = [self.lower(tool, f"{owner}/{name_of(tool)}", agent, is_tool=True) for tool in tools]
        return Part([idx for part in parts for idx in part.entries], [idx for part in parts for idx in part.exits])

    def declare(self, node: dict[str, Any], resources: Iterable[tuple[Any, str]]) -> None:
        """For what no gate checks. Outside state can always change, and a bare write cannot be reversed."""
        named = [(self.draft.resource(template), mode) for template, mode in resources]
        node["reads"] += [{"id": name, "volatile": True} for name, mode in named if mode == "read"]
        node["writes"] += [name for name, mode in named if mode == "write"]
        if node["writes"]:
            node["irreversible"] = True
            self.draft.grant(node["agent"], node["writes"])

    def _gate(self, node: dict[str, Any], gate: Gate) -> None:
        if gate.shadow:
            self.declare(node, [(template, "write") for template in gate.writes])
            self.draft.note("These gates are in shadow mode, so they are no barrier", gate.name)
        else:
            node["reads"] += [{"id": self.draft.resource(t), "revalidates": True} for t in gate.reads.values()]
            node["writes"] += map(self.draft.resource, gate.writes)
        node["writes"] = node["writes"] or [{"id": None}]  # a gated function acts, whether or not it says on what
        if gate.shadow or not (gate.compensate or any(use.kind == "review" for use in uses_in(gate.policy))):
            node["irreversible"] = True

    def _follow(self, head: int, uses: list[Use], source: Source) -> Part:
        node, exits = self.draft.nodes[head], [head]
        name, agent = node["name"], node["agent"]
        for kind, value, certain in uses:
            if kind == "jump":
                self.jumps.append(value)
            elif kind == "unread":
                self.draft.note("The source of these functions was not found, so their calls are missing", value)
            elif kind in ("model", "person"):
                # An interrupt counts even under a condition, as a policy's does: the author chose when to ask.
                if kind == "person" and not certain:
                    self.draft.note("These nodes may skip their interrupt, which still counts as a human gate", name)
                fields: dict[str, Any] = {"kind": "decision"} if kind == "model" else {"human_gate": True}
                if len(exits) == 1 and (exits == [head] or self.draft.nodes[exits[0]]["name"] == f"{name}/{kind}"):
                    self.draft.nodes[exits[0]] |= fields
                else:
                    idx = self.draft.add(f"{name}/{kind}", agent, source, **fields)
                    self.draft.link(exits, [idx])
                    exits = [idx]
            elif kind != "review" and (part := self._used(kind, value, name, agent)).entries:
                self.draft.link(exits, part.entries)
                exits = part.exits if certain else exits + part.exits
        return Part([head], exits)

    def _used(self, kind: str, value: Any, name: str, agent: str) -> Part:
        if kind != "nested":
            return self.choice(value if kind == "choice" else [value], name, agent)
        if any(value is other for other in self.open[:-1]):
            self.draft.note("These nodes run a graph or crew that they are inside, which is not followed", name)
            return Part([], [])
        return self._whole(self, value, name)

    def _suppress(self, source: Source, nodes: list[dict[str, Any]]) -> None:
        found = [{field: text for field, text in item.items() if text} for item in source.suppressions()]
        try:
            Parser().suppressions(found)
        except PlanError as error:
            raise PlanError(f"{nodes[0].get('file')}, line {nodes[0].get('line')}: {error}") from None
        for node in nodes if found else ():
            node["suppress"] += found

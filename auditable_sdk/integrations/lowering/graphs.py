"""Lower a LangGraph graph from its builder. Its drawing would show a router with no path map as an edge to END."""

from collections.abc import Iterable
from typing import Any

from ..._tracing.resources import Declaration, declarations
from ...analysis.plan import PlanError
from ...extras import needs
from .calls import Calls, Part
from .source import Source, returned
from .uses import Jump, function_behind, instance_of

with needs("langgraph"):
    from langgraph.graph import END, START

_NO_REAL_LIMIT = 9_999  # what create_agent sets, and just under LangGraph's own default
_MIDDLEWARE = "langchain.agents.middleware"
_SETTABLE = "kind", "human_gate", "irreversible", "max_iterations", "suppress"


def lower_graph(calls: Calls, graph: Any, name: str) -> Part:
    """`name` is that of the node which runs the graph, and empty for the outermost."""
    saved = calls.declared, calls.approved, calls.jumps
    lowering = _Lowering(calls, graph, name)
    calls.open.append(graph)
    part = lowering.part()
    calls.open.pop()
    calls.declared, calls.approved, calls.jumps = saved
    calls.jumps += lowering.to_parent
    return part


class _Lowering:
    def __init__(self, calls: Calls, graph: Any, name: str) -> None:
        self._calls, self._draft, self._graph, self._name = calls, calls.draft, graph, name
        self._builder = getattr(graph, "builder", graph)
        self._specs: dict[str, Any] = self._builder.nodes
        self._agent = name or getattr(graph, "name", None) or "graph"
        self._config = getattr(graph, "config", None) or {}
        functions = (function_behind(spec.runnable) for spec in self._specs.values())
        self._middleware = [function.__self__ for function in functions if hasattr(function, "__self__")]
        self._next: dict[str, list[str]] = {node: [] for node in (START, *self._specs)}
        self.to_parent: list[Jump] = []
        calls.declared, calls.approved = calls.declared | self._declared(), set()
        for middleware in self._middleware:
            if instance_of(middleware, f"{_MIDDLEWARE}.human_in_the_loop", "HumanInTheLoopMiddleware"):
                calls.approved.update(middleware.interrupt_on)

    def _declared(self) -> dict[str, Declaration]:
        """What `declare=` says, wherever it was given."""
        callbacks = self._config.get("callbacks") or ()
        handlers: list[Any] = [
            *getattr(callbacks, "handlers", callbacks),
            *(getattr(middleware, "_handler", None) for middleware in self._middleware),
            *(getattr(spec.runnable, "_audit_handler", None) for spec in self._specs.values()),
        ]
        found = declarations(getattr(self._graph, "_declare", None))
        for handler in handlers:
            if instance_of(handler, "auditable_sdk.integrations.langchain.handler", "AuditHandler"):
                found |= handler._declared
        return found

    def _bound(self) -> int | None:
        limits = []
        if (limit := self._config.get("recursion_limit")) and limit < _NO_REAL_LIMIT:
            if not self._name:
                self._draft.max_steps = limit
                return None
            limits.append(limit)
        for each in self._middleware:
            stops_tools = instance_of(each, f"{_MIDDLEWARE}.tool_call_limit", "ToolCallLimitMiddleware")
            stops_tools = stops_tools and each.tool_name is None and each.exit_behavior != "continue"
            if stops_tools or instance_of(each, f"{_MIDDLEWARE}.model_call_limit", "ModelCallLimitMiddleware"):
                limits += [max(limit, 1) for limit in (each.run_limit, each.thread_limit) if limit is not None]
        return min(limits, default=None)

    def part(self) -> Part:
        self._read_edges()
        self._leave_out_recording()
        if not self._next[START]:
            raise PlanError(f"{self._name or 'the graph'} has no edge from START. Finish building it first.")
        parts = {node: self._node(node) for node in self._in_order()}
        order = {node: rank for rank, node in enumerate(self._in_order(noting=True))}
        bound, exits = self._bound(), []
        for node, part in parts.items():
            targets = [target for target in dict.fromkeys(self._next[node]) if target != END]
            if END in self._next[node] or not targets:
                exits += part.exits
            for target in targets:
                starts = part.exits
                # The bound goes on the way back, where it cannot be taken to bound a loop around this graph too.
                if bound and order[target] <= order[node]:
                    starts = [self._draft.add(self._path(f"{node}/repeat"), self._agent, max_iterations=bound)]
                    self._draft.link(part.exits, starts)
                self._draft.link(starts, parts[target].entries)
        entries = [idx for node in dict.fromkeys(self._next[START]) if node != END for idx in parts[node].entries]
        return Part(entries, exits or [idx for part in parts.values() for idx in part.exits])

    def _path(self, node: str) -> str:
        return f"{self._name}/{node}" if self._name else node

    def _in_order(self, *, noting: bool = False) -> list[str]:
        """Breadth first from START, and then the nodes that nothing is known to reach."""
        found, seen = [START], {START, END}
        for node in found:
            found += [target for target in dict.fromkeys(self._next[node]) if target not in seen]
            seen.update(self._next[node])
        rest = [node for node in self._specs if node not in seen]
        for node in rest if noting else ():
            self._draft.note("Nothing is known to lead to these nodes, so each counts as a start", self._path(node))
        return found[1:] + rest

    def _connect(self, node: str, targets: Iterable[str]) -> None:
        for name in (node, *targets):
            if name not in self._next and name != END:
                raise PlanError(f"an edge of {self._name or 'the graph'} names {name!r}, which is not a node of it.")
        self._next.get(node, []).extend(targets)

    def _guess(self, node: str, targets: set[str] | None) -> None:
        """For a router with no path map, or a Command with no annotation."""
        if targets is None:
            self._draft.note("These nodes may lead to any other, until a path map or destinations= says which", node)
        self._connect(node, [name for name in (*self._specs, END) if targets is None or name in targets])

    def _read_edges(self) -> None:
        joins = [(start, end) for starts, end in self._builder.waiting_edges for start in starts]
        rank = {node: position for position, node in enumerate(self._specs)}
        for start, end in sorted([*self._builder.edges, *joins], key=lambda edge: (rank.get(edge[1], -1), edge)):
            self._connect(start, [end])
        for node, spec in self._specs.items():
            self._connect(node, [*(spec.ends or ()), *filter(None, [getattr(spec, "error_handler_node", None)])])
        for node, branches in self._builder.branches.items():
            for branch in branches.values():
                if branch.ends:
                    self._connect(node, list(branch.ends.values()))
                else:
                    self._guess(node, returned(Source(function_behind(branch.path)).read()))

    def _leave_out_recording(self) -> None:
        """AuditMiddleware's nodes are no part of the design, though its first would be every agent's keystone."""
        for node, spec in self._specs.items():
            owner = getattr(function_behind(spec.runnable), "__self__", None)
            if instance_of(owner, "auditable_sdk.integrations.langchain.middleware", "AuditMiddleware"):
                onward = [target for target in self._next.pop(node) if target != node]
                for targets in self._next.values():
                    targets[:] = [new for old in targets for new in (onward if old == node else [old])]
        self._specs = {node: spec for node, spec in self._specs.items() if node in self._next}

    def _node(self, node: str) -> Part:
        spec, calls = self._specs[node], self._calls
        calls.jumps = []
        part = calls.lower(spec.runnable, self._path(node), self._agent)
        for jump in calls.jumps:
            if jump.to_parent:
                self.to_parent.append(jump._replace(to_parent=False))
                self._next[node].append(END)
            elif not spec.ends:
                self._guess(node, jump.targets)
        head = self._draft.nodes[part.entries[0]]
        if _names(self._graph, "interrupt_before_nodes", node):
            head["human_gate"] = True
        self._apply(node, (spec.metadata or {}).get("auditable", {}), head)
        if _names(self._graph, "interrupt_after_nodes", node):
            pause = self._draft.add(self._path(f"{node}/person"), self._agent, human_gate=True)
            self._draft.link(part.exits, [pause])
            return Part(part.entries, [pause])
        return part

    def _apply(self, node: str, fields: Any, head: dict[str, Any]) -> None:
        if not (isinstance(fields, dict) and fields.keys() <= set(_SETTABLE)):
            raise PlanError(f'the metadata "auditable" of {node!r} must be a dict, of only {", ".join(_SETTABLE)}.')
        head |= {name: value for name, value in fields.items() if name != "suppress"}
        if more := fields.get("suppress"):
            for part in self._draft.nodes[head["idx"] :]:
                part["suppress"] += more if isinstance(more, list | tuple) else [more]


def _names(graph: Any, setting: str, node: str) -> bool:
    nodes = getattr(graph, setting, None) or ()
    return nodes == "*" or node in nodes

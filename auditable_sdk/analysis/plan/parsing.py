"""Read a plan from JSON or YAML, keeping the line on which each node starts, and check it field by field."""

import difflib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

from ..files import decoded
from .flow import Flow, blocks
from .model import RULES, Plan, PlanError, Read, Step, Suppression

_PLAN = "nodes", "agents", "max_steps", "suppress", "notes"
_NODE = (
    *("idx", "kind", "name", "agent", "reads", "writes", "scope", "control_preds", "depends_on"),
    *("entry", "irreversible", "human_gate", "max_iterations", "suppress", "file", "line"),
)
_READ = "id", "producer", "volatile", "pinned", "revalidates"
_KINDS = {"decision": "decision", "tool_call": "tool_call", "tool_calls": "tool_call"}
_LARGEST = 2**63


def _shown(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    if isinstance(value, int) and abs(value) > _LARGEST:
        return "a huge number"
    if value is None or isinstance(value, str | int | float):
        return repr(value[:60] if isinstance(value, str) else value)
    return f"a {type(value).__name__}"


def _hint(word: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:60], known, 1, 0.8)), None)


def _list(value: Any, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple | None):
        raise PlanError(f"{name} is {_shown(value)}. Give a list.")
    return value or ()


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | None):
        raise PlanError(f"{name} is {_shown(value)}. Give true or false, without quotes.")
    return bool(value)


def _text(value: Any, name: str) -> str | None:
    if not isinstance(value, str | None):
        raise PlanError(f"{name} is {_shown(value)}. Give text, in quotes.")
    return unicodedata.normalize("NFC", value or "").strip() or None


def _whole(value: Any, name: str) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or abs(value) > _LARGEST:
        raise PlanError(f"{name} is {'missing' if value is None else _shown(value)}. Give a whole number.")
    return value


def _count(value: Any, name: str) -> int | None:
    if value is not None and _whole(value, name) < 1:
        raise PlanError(f"{name} is {_shown(value)}. Give 1 or more, or leave it out.")
    return None if value is None else int(value)


def _scope(value: Any) -> list[str]:
    return list(dict.fromkeys(filter(None, (_text(item, "an item of scope") for item in _list(value, "scope")))))


def _lookalikes(plan: Plan) -> Iterator[str]:
    """Names are exact, so a slip in one silently makes a second resource or agent."""
    resources = (chain((read.id for read in step.reads), step.writes, step.scope or ()) for step in plan.steps)
    for what, names in (
        ("resources", chain(chain.from_iterable(resources), *plan.agent_scopes.values())),
        ("agents", chain((step.agent for step in plan.steps), plan.agent_scopes)),
    ):
        first: dict[str, str] = {}
        for name in dict.fromkeys(filter(None, names)):
            if (other := first.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(".,;"), name)) != name:
                yield f"{other!r} and {name!r} count as different {what}. If they are one, spell them alike."


class Parser:
    """`lines` holds the line on which each node starts in `file`."""

    def __init__(self, file: str | None = None, lines: Sequence[int] = ()) -> None:
        self._file, self._lines = file, lines
        self._position: dict[int, int] = {}
        self._ignored: dict[str, None] = {}
        self._harmless: set[tuple[str, Sequence[str]]] = set()

    def plan(self, data: Any) -> Plan:
        try:
            if not isinstance(data, Mapping):
                raise PlanError(f'the plan is {_shown(data)}. Give {{"nodes": [...]}}.')
            fields = self._fields(data, _PLAN, "the plan")
            if fields.get("nodes") is None:
                raise PlanError('the plan has no nodes. Give {"nodes": [...]}.')
            nodes = _list(fields["nodes"], "nodes")
            plan = Plan([], self._agents(fields.get("agents")), _count(fields.get("max_steps"), "max_steps"))
            plan.suppress = self.suppressions(fields.get("suppress"))
            notes = fields.get("notes")
            notes = [notes] if isinstance(notes, str) else _list(notes, "notes")
            plan.notes = list(filter(None, (_text(note, "a note") for note in notes)))
        except PlanError as error:
            raise PlanError(f"{self._file}: {error}" if self._file else str(error)) from None
        plan.steps = self._steps(nodes)
        self._check_order(plan.steps)
        plan.notes += islice(_lookalikes(plan), 10)
        if self._ignored:
            plan.notes.append(f"These fields mean nothing to the lints: {', '.join(list(self._ignored)[:20])}.")
        return plan

    def _fields(self, data: Any, known: Sequence[str], what: str) -> dict[str, Any]:
        """A misspelt field would switch a check off, so it is refused. Any other is the user's own."""
        if not isinstance(data, Mapping):
            raise PlanError(f"{what} is {_shown(data)}. Give a mapping, with fields such as {known[0]}.")
        fields = {}
        for key, value in data.items():
            name = key if key in known else key.strip().lower() if isinstance(key, str) else _shown(key)
            if name in fields:
                raise PlanError(f"{what} has {name} twice. Keep one.")
            if name in known:
                fields[name] = value
            elif meant := (name, known) not in self._harmless and _hint(name, known):
                raise PlanError(f"{what} has the unknown field {_shown(key)}. Did you mean {meant}?")
            else:
                self._harmless.add((name, known))
                self._ignored[name[:60]] = None
        return fields

    def _agents(self, data: Any) -> dict[str, list[str]]:
        if not isinstance(data, Mapping | None):
            raise PlanError(f'agents is {_shown(data)}. Give {{"NAME": {{"scope": [...]}}}}.')
        scopes = {}
        for name, agent in (data or {}).items():
            fields = self._fields(agent, ("scope",), f"the agent {_shown(name)}")
            if fields.get("scope") is not None:
                scopes[_text(name, "an agent's name") or ""] = _scope(fields["scope"])
        return scopes

    def suppressions(self, data: Any) -> list[Suppression]:
        found = []
        for item in _list(data, "suppress"):
            if isinstance(item, str):
                item = dict(zip(("rule", "resource"), item.split(":", 1), strict=False))
            fields = self._fields(item, Suppression._fields, "an item of suppress")
            rule, resource, reason = (_text(fields.get(name), name) for name in Suppression._fields)
            if (rule or "").lower() not in RULES:
                raise PlanError(f"there is no rule {_shown(rule)} to suppress. The rules are: {', '.join(RULES)}.")
            found.append(Suppression((rule or "").lower(), resource, reason))
        return found

    def _located(self, error: object, position: int, idx: int | None) -> PlanError:
        line = f"line {self._lines[position]}" if position < len(self._lines) else None
        node = f"item {position + 1} of nodes" if idx is None else f"node {idx}"
        return PlanError(f"{', '.join(filter(None, (self._file, line, node)))}: {error}")

    def _steps(self, nodes: Sequence[Any]) -> list[Step]:
        rows = []
        for position, node in enumerate(nodes):
            given = node.get("idx") if isinstance(node, Mapping) else None
            idx = given if type(given) is int and abs(given) <= _LARGEST else None
            try:
                fields = self._fields(node, _NODE, "it")
                idx = _whole(fields.get("idx"), "idx")
                if self._position.setdefault(idx, position) != position:
                    raise PlanError(f"duplicate idx: item {self._position[idx] + 1} of nodes has it too. Change one.")
            except PlanError as error:
                raise self._located(error, position, idx) from None
            rows.append((idx, fields))
        steps = []
        for position, (idx, fields) in enumerate(rows):
            try:
                steps.append(self._step(position, idx, fields))
            except PlanError as error:
                raise self._located(error, position, idx) from None
        return steps

    def _node(self, value: Any, name: str) -> int:
        if (position := self._position.get(_whole(value, name))) is None:
            raise PlanError(f"{name} is {value}, and no node has that idx.")
        return position

    def _nodes(self, value: Any, name: str) -> list[int]:
        return list(dict.fromkeys(self._node(item, f"an item of {name}") for item in _list(value, name)))

    def _read(self, item: Any, what: str) -> Read:
        if not isinstance(item, Mapping):
            return Read(_text(item, what))
        fields = self._fields(item, _READ, what)
        producer = None if fields.get("producer") is None else self._node(fields["producer"], f"the producer of {what}")
        flags = (_flag(fields.get(name), name) for name in _READ[2:])
        return Read(_text(fields.get("id"), f"the id of {what}"), producer, *flags)

    def _step(self, position: int, idx: int, fields: Mapping[str, Any]) -> Step:
        get = fields.get
        kind = _KINDS.get(get("kind", "").strip().lower()) if isinstance(get("kind"), str) else None
        if kind is None:
            shown = "missing" if get("kind") is None else _shown(get("kind"))
            raise PlanError(f"kind is {shown}. Give decision, tool_call or tool_calls.")
        file, line = _text(get("file"), "file"), _count(get("line"), "line")
        if file is None:
            file, line = self._file, self._lines[position] if position < len(self._lines) else None
        previous = [position - 1] if position else []
        return Step(
            idx=idx,
            kind=kind,
            name=_text(get("name"), "name"),
            agent=_text(get("agent"), "agent"),
            reads=[self._read(item, "a read") for item in _list(get("reads"), "reads")],
            writes=[self._read(item, "a write").id for item in _list(get("writes"), "writes")],
            scope=None if get("scope") is None else _scope(get("scope")),
            preds=previous if get("control_preds") is None else self._nodes(get("control_preds"), "control_preds"),
            depends_on=self._nodes(get("depends_on"), "depends_on"),
            entry=_flag(get("entry"), "entry"),
            irreversible=_flag(get("irreversible"), "irreversible"),
            human_gate=_flag(get("human_gate"), "human_gate"),
            max_iterations=_count(get("max_iterations"), "max_iterations"),
            suppress=self.suppressions(get("suppress")),
            file=file,
            line=line,
        )

    def _check_order(self, steps: list[Step]) -> None:
        """A node may rest on itself or on one listed later only if execution can get from there to here."""
        later = [(at, producer) for at, step in enumerate(steps) for producer in step.producers if producer >= at]
        flow = Flow([step.preds for step in steps] if later else [])
        for bits in blocks(sorted({producer for _, producer in later})):
            reached = flow.carry(bits)
            for at, producer in later:
                if producer in bits and not any(reached[pred] & bits[producer] for pred in steps[at].preds):
                    cause = f"its producer, node {steps[producer].idx}, cannot run before it. Name an earlier node."
                    raise self._located(cause, at, steps[at].idx)


DEEPEST = 50
_MOST_REPEATED = 1_000_000  # values that YAML aliases may add
_GAP = re.compile(r"[\s,:]*")


def read_plan(stream: BinaryIO, name: str) -> Plan:
    """The format goes by the text. What opens with a brace is JSON, or else YAML unless it is named .json."""
    try:
        text = decoded(stream)
        if not text.strip():
            raise ValueError('it is empty. A plan is {"nodes": [...]}.')
        data, lines = _either(text, name.lower())
    except ValueError as error:
        raise PlanError(f"{name}: {error}") from None
    return Parser(name, lines).plan(data)


def _either(text: str, name: str) -> tuple[Any, list[int]]:
    if text.lstrip()[0] in "{[":
        try:
            return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_number), list(_json_lines(text))
        except RecursionError:
            raise ValueError("it is nested too deeply to be a plan.") from None
        except json.JSONDecodeError as error:
            if not name.endswith((".yaml", ".yml")):
                raise ValueError(f"line {error.lineno}, column {error.colno}: this is not JSON: {error.msg}.") from None
    return _yaml(text)


def _number(digits: str) -> int | float:
    """Python refuses to read a very long integer. As a float, it is refused later, with its node."""
    return int(digits) if len(digits) < 400 else float(digits)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        where = f"node {found['idx']}" if type(found.get("idx")) is int else "an object"
        raise ValueError(f"{where} has the field {key[:60]!r} twice. Keep one.")
    return found


def _json_lines(text: str) -> Iterator[int]:
    """The text is known to be valid."""
    decode = json.JSONDecoder(parse_int=_number).raw_decode

    def skip(position: int) -> int:
        return gap.end() if (gap := _GAP.match(text, position)) else position

    if text[skip(0)] != "{":
        return
    at = skip(skip(0) + 1)
    while text[at] != "}":
        key, end = decode(text, at)
        at = skip(end)
        if key.strip().lower() == "nodes" and text[at] == "[":
            at, line, counted = skip(at + 1), 1, 0
            while text[at] != "]":
                line, counted = line + text.count("\n", counted, at), at
                yield line
                at = skip(decode(text, at)[1])
            return
        at = skip(decode(text, at)[1])


def _yaml(text: str) -> tuple[Any, list[int]]:
    import yaml

    class Constructor(yaml.constructor.SafeConstructor):
        def construct_object(self, node: Any, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except (ValueError, LookupError, AttributeError, TypeError):
                problem = f"the value is not a valid {node.tag.rpartition(':')[2]}. If it is text, put it in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise ValueError(f"line {line}: YAML does not allow the character {odd[0]!r}. Remove it.")
    safe_loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_events(yaml.parse(text, safe_loader))
        roots = [root for root in yaml.compose_all(text, safe_loader) if root.value != ""]
        if len(roots) > 1:
            raise ValueError(f"line {roots[1].start_mark.line + 1}: a second document starts. Keep one plan in a file.")
        data = Constructor().construct_document(roots[0]) if roots else None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise ValueError(f"{where}this is not valid YAML: {error.problem or error.context}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"this is not valid YAML: {' '.join(str(error).split())[:200]}.") from None
    pairs = roots[0].value if isinstance(data, dict) else ()
    lists = [value for key, value in pairs if str(key.value).strip().lower() == "nodes" and value.id == "sequence"]
    return data, [node.start_mark.line + 1 for nodes in lists[-1:] for node in nodes.value]


def _check_events(events: Iterator[Any]) -> None:
    """Refuse what would crash the loader or that it would let pass: deep nesting, alias bombs and repeated keys."""
    import yaml

    sizes: dict[str, int] = {}
    values = repeated = 0
    # For each open collection: its anchor, the count of values at its start, its keys if it has any, and its length.
    stack: list[list[Any]] = []
    for event in events:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start, _, _ = stack.pop()
            sizes[anchor] = values - start
        if not isinstance(event, yaml.NodeEvent):
            continue
        size = sizes.get(event.anchor or "", 1) if isinstance(event, yaml.AliasEvent) else 1
        values, repeated = values + size, repeated + size - 1
        if repeated > _MOST_REPEATED:
            raise ValueError(f"line {line}: aliases repeat more than {_MOST_REPEATED:,} values. Write them out.")
        if stack:
            keys, stack[-1][3] = stack[-1][2], stack[-1][3] + 1
            if keys is not None and stack[-1][3] % 2 and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
                if event.value in keys:
                    raise ValueError(f"line {line}: the field {event.value[:60]!r} is given twice. Is a `-` missing?")
                keys.add(event.value)
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append([event.anchor, values - 1, set() if isinstance(event, yaml.MappingStartEvent) else None, 0])
            if len(stack) > DEEPEST:
                raise ValueError(f"line {line}: it is nested more than {DEEPEST} deep, which no plan needs.")

"""Read a function's source for the things that it names, and the texts that it can return. None of its code is run.

Names are found in its globals, closure, defaults, imports and `self`. What it is handed at run time cannot be seen.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import linecache
import re
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_UNKNOWN: Any = object()
_FRAMEWORKS = "auditable_sdk", "auditable_ledger", "langchain", "langchain_core", "langgraph", "crewai"
INSTALLED = "<frozen ", *{sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
_FACTORIES = 2  # how many calls deep to look for the object that a function returns
_IGNORE = re.compile(r"#\s*auditable:\s*ignore\[([^\]]*)\](.*)")
_BRANCHING = (
    *(ast.If, ast.IfExp, ast.While, ast.For, ast.AsyncFor, ast.Match, ast.BoolOp, ast.ExceptHandler, ast.Lambda),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
_NOT_RUN = "annotation", "returns", "type", "decorator_list"

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Mention(NamedTuple):
    """`values` are those of `a`, `a.b`, `a.b.c`, as far as they are known. `attributes` is `("b", "c")`."""

    values: list[Any]
    attributes: tuple[str, ...]
    certain: bool
    call: ast.Call | None


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[int, list[Definition]]:
    found: dict[int, list[Definition]] = {}
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, Definition):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                found.setdefault(first, []).append(node)
    return found


def _attribute(owner: Any, name: str) -> Any:
    """Properties are not called."""
    found = inspect.getattr_static(owner, name, _UNKNOWN)
    if isinstance(found, staticmethod | classmethod):
        return found.__get__(None, owner if isinstance(owner, type) else type(owner))
    if isinstance(found, types.MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, name, _UNKNOWN)
    is_method = type(found) is types.FunctionType and found is inspect.getattr_static(type(owner), name, None)
    return types.MethodType(found, owner) if is_method else found


def _bindings(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets, value=value):
                yield from ((target.id, value) for target in targets if isinstance(target, ast.Name))
            case (
                ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                | ast.NamedExpr(target=ast.Name(id=name), value=value)
                | ast.withitem(optional_vars=ast.Name(id=name), context_expr=value)
            ):
                yield name, value


def _only_holds(value: Any) -> bool:
    """Whatever can itself be run counts where it is named, and must not count again under another name."""
    runs = callable(value) or any(_attribute(value, name) is not _UNKNOWN for name in ("invoke", "kickoff"))
    return value is not _UNKNOWN and not runs and (inspect.ismodule(value) or type(value).__module__ != "builtins")


class Source:
    """`tree` is None if the source cannot be found."""

    def __init__(self, function: Any) -> None:
        given: list[Any] = []
        self._names: dict[str, Any] = {}
        for _ in range(32):
            if isinstance(function, functools.partial):
                given, self._names = [*function.args, *given], function.keywords | self._names
                function = function.func
            elif inspect.ismethod(function):
                given, function = [function.__self__, *given], function.__func__
            elif hasattr(function, "__wrapped__"):
                function = function.__wrapped__
            elif not inspect.isroutine(function) and not isinstance(function, type) and callable(function):
                function = _attribute(function, "__call__")
        self.code: types.CodeType | None = function.__code__ if inspect.isfunction(function) else None
        self.module: str = getattr(function, "__module__", None) or ""
        self.is_frameworks = self.module.partition(".")[0] in _FRAMEWORKS
        self.tree: Definition | None = None
        self._function, self._given = function, given
        self._guessed: set[str] = set()

    def read(self, factories: int = _FACTORIES) -> "Source":
        self._factories = factories
        if (code := self.code) is None or (self.is_frameworks and not self.module.startswith("auditable_")):
            return self
        function = self._function
        linecache.checkcache(code.co_filename)
        self._lines = linecache.getlines(code.co_filename, function.__globals__)
        found = _definitions("".join(self._lines)).get(code.co_firstlineno, [])
        found = [tree for tree in found if getattr(tree, "name", "<lambda>") == code.co_name]
        starts = {(line, column) for line, _, column, _ in code.co_positions()}
        exact = [t for t in found if isinstance(t, ast.Lambda) and (t.body.lineno, t.body.col_offset) in starts]
        self.tree = next(iter(exact or found), None)
        parameters = code.co_varnames[: code.co_argcount]
        known = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        known |= (function.__kwdefaults__ or {}) | dict(zip(parameters, self._given, strict=False)) | self._names
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                known[name] = cell.cell_contents
        self._names = dict.fromkeys((*code.co_varnames, *code.co_cellvars), _UNKNOWN) | known | dict(self._imports())
        for name, value in _bindings(self.tree) if self.tree else ():
            if (made := self._object(value)) is not _UNKNOWN:
                self._names[name] = made
                self._guessed.add(name)
        return self

    def _imports(self) -> Iterator[tuple[str, Any]]:
        package = self._function.__globals__.get("__package__")
        for node in ast.walk(self.tree) if self.tree else ():
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                value, name = _UNKNOWN, alias.asname or alias.name.partition(".")[0]
                with contextlib.suppress(Exception):
                    if isinstance(node, ast.ImportFrom):
                        path = "." * node.level + (node.module or "")
                        value = getattr(importlib.import_module(path, package), alias.name, _UNKNOWN)
                        if value is _UNKNOWN:
                            value = importlib.import_module(
                                f"{path}.{alias.name}" if node.module else path + alias.name, package
                            )
                    else:
                        value = importlib.import_module(alias.name)
                        value = value if alias.asname else importlib.import_module(name)
                yield name, value

    def suppressions(self) -> Iterator[dict[str, str]]:
        """Those in comments such as `# auditable: ignore[RULE, RULE:RESOURCE] why`, from just above it to its def."""
        if self.tree and self.code:
            first = self.code.co_firstlineno - 1
            while first and self._lines[first - 1].lstrip().startswith("#"):
                first -= 1
            last = self.tree.body[0].lineno - 1 if isinstance(self.tree.body, list) else 0
            for match in filter(None, map(_IGNORE.search, self._lines[first : max(last, self.tree.lineno)])):
                for item in match[1].split(","):
                    rule, _, resource = item.partition(":")
                    yield {"rule": rule.strip(), "resource": resource.strip(), "reason": match[2].strip(" -:\r\n")}

    def returns(self) -> list[ast.expr]:
        if isinstance(self.tree, ast.Lambda):
            return [self.tree.body]
        nodes = ast.walk(self.tree) if self.tree else ()
        return [node.value for node in nodes if isinstance(node, ast.Return) and node.value]

    def constant(self, node: ast.expr) -> Any:
        """What a name from outside the function stands for. A local's class may hold only a default."""
        is_local = any(isinstance(part, ast.Name) and part.id in self._guessed for part in ast.walk(node))
        return _UNKNOWN if is_local else self._value(node)

    def _value(self, node: ast.AST | None) -> Any:
        values, attributes = (node and self._chain(node)) or ([], ())
        return values[-1] if len(values) > len(attributes) else _UNKNOWN

    def _object(self, node: ast.expr) -> Any:
        """The object whose methods an expression offers. One that is yet to be made is known by its class."""
        if isinstance(node, ast.Await):
            return self._object(node.value)
        if not isinstance(node, ast.Call):
            value = self._value(node)
            is_guess = isinstance(node, ast.Name) and node.id in self._guessed
            return value if is_guess or _only_holds(value) else _UNKNOWN
        if isinstance(called := self._value(node.func), type):
            return called
        if self._factories and (factory := Source(called)).code:
            is_ours = factory.module.partition(".")[0] == self.module.partition(".")[0]
            if is_ours or not (factory.is_frameworks or factory.code.co_filename.startswith(INSTALLED)):
                return factory.read(self._factories - 1)._product()
        return _UNKNOWN

    def _product(self) -> Any:
        annotated = self._value(getattr(self.tree, "returns", None))
        made = (value for value in map(self._object, self.returns()) if value is not _UNKNOWN)
        return next(made, annotated if isinstance(annotated, type) else _UNKNOWN)

    def _chain(self, node: ast.AST) -> tuple[list[Any], tuple[str, ...]] | None:
        steps: list[ast.Attribute | ast.Subscript] = []
        while isinstance(node, ast.Attribute) or (
            isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
        ):
            steps.insert(0, node)
            node = node.value
        if not isinstance(node, ast.Name):
            return None
        values, value = [], self._names.get(node.id, self._function.__globals__.get(node.id, _UNKNOWN))
        for step in (*steps, None):
            if value is _UNKNOWN:
                break
            values.append(value)
            if isinstance(step, ast.Attribute):
                value = _attribute(value, step.attr)
            elif step and isinstance(step.slice, ast.Constant):
                items = dict(enumerate(value)) if type(value) in (list, tuple) else value
                value = items.get(step.slice.value, _UNKNOWN) if type(items) is dict else _UNKNOWN
        return values, tuple(getattr(step, "attr", "[]") for step in steps)

    def mentions(self) -> Iterator[Mention]:
        """In the order of evaluation. One is `certain` if no branch, loop or early return could skip it."""
        body = [] if self.tree is None else self.tree.body if isinstance(self.tree.body, list) else [self.tree.body]
        pending: list[tuple[Any, bool, ast.Call | None]] = [(node, True, None) for node in body[::-1]]
        may_have_returned = False
        while pending:
            node, certain, call = pending.pop()
            children: list[tuple[Any, bool, ast.Call | None]] = []
            if node is None:
                may_have_returned = True
            elif chain := self._chain(node):
                yield Mention(*chain, certain and not may_have_returned, call)
            elif isinstance(node, ast.Attribute) and (made := self._object(node.value)) is not _UNKNOWN:
                known = [value for value in (made, _attribute(made, node.attr)) if value is not _UNKNOWN]
                mention = Mention(known, (node.attr,), certain and not may_have_returned, call)
                children = [(node.value, certain, None), (mention, certain, None)]
            elif isinstance(node, Mention):
                yield node
            elif isinstance(node, ast.Call):
                # Tools that are bound to a model are offered to it, and run elsewhere.
                given = [] if getattr(node.func, "attr", "") == "bind_tools" else [*node.args, *node.keywords]
                children = [*((part, certain, None) for part in given), (node.func, certain, node)]
            else:
                for field, value in ast.iter_fields(node):
                    sure = certain and (not isinstance(node, _BRANCHING) or field in ("test", "iter", "subject"))
                    parts = () if field in _NOT_RUN else value if isinstance(value, list) else [value]
                    children += [(part, sure, None) for part in parts if isinstance(part, ast.AST)]
                children += [(None, certain, None)] * isinstance(node, ast.Return)
            pending += children[::-1]


_DEEPEST = 6


def returned(source: Source) -> set[str] | None:
    """The texts that the function can return, or None if they cannot be told."""
    return None if source.tree is None else _union(source, source.returns(), 0)


def _union(source: Source, nodes: list[ast.expr], depth: int) -> set[str] | None:
    found: set[str] = set()
    for node in nodes:
        if (some := texts(source, node, depth + 1)) is None:
            return None
        found |= some
    return found


def texts(source: Source, node: ast.expr, depth: int = 0) -> set[str] | None:
    """The node names that an expression can stand for, alone, in a list or in a Send."""
    if depth > _DEEPEST or source.tree is None:
        return None
    match node:
        case ast.Constant(value=value):
            return {value} if isinstance(value, str) else set()
        case ast.IfExp(body=body, orelse=other) | ast.BinOp(left=ast.List() as body, right=other):
            return _union(source, [body, other], depth)
        case ast.List(elts=[_, *_] as items) | ast.Tuple(elts=items) | ast.Subscript(value=ast.Dict(values=items)):
            return _union(source, items, depth)
        case ast.ListComp(elt=item) | ast.Call(func=ast.Name(id="Send") | ast.Attribute(attr="Send"), args=[item, *_]):
            return texts(source, item, depth + 1)
    if isinstance(constant := source.constant(node), str):
        return {constant}
    if not isinstance(node, ast.Name):
        return None
    # A local counts only if plain assignments are all that is ever done to it.
    everything = list(ast.walk(source.tree))
    assigned = [
        part.value
        for part in everything
        if isinstance(part, ast.Assign) and [getattr(target, "id", None) for target in part.targets] == [node.id]
    ]
    stores = sum(isinstance(n, ast.Name) and n.id == node.id and isinstance(n.ctx, ast.Store) for n in everything)
    changed = any(isinstance(n, ast.Attribute) and getattr(n.value, "id", None) == node.id for n in everything)
    return _union(source, assigned, depth) if assigned and stores == len(assigned) and not changed else None

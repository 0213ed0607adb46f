"""What a node, a tool or a policy uses: tools, models, people, other graphs, and where it sends control."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ..._gate.errors import ReplayUndecidable
from ..._tracing.runs import step
from ..._tracing.wrapping import declaration_of
from ...auditors import spans
from .source import INSTALLED, Mention, Source, texts

_MODEL_CLIENTS = "openai", "anthropic", "litellm", "ollama", "mistralai", "cohere", "groq"
_ONLY_LOOKS = "name", "description", "args", "args_schema", "get_state", "aget_state", "get_graph", "__name__"
_DEEPEST = 30
_MOST_ITEMS = 1000
_RUNNABLES = "langchain_core.runnables"


class Use(NamedTuple):
    """`value` is the tool, the tools to choose from, the graph or crew, a `Jump`, or the name of unread code."""

    kind: Literal["tool", "choice", "model", "person", "review", "nested", "jump", "unread"]
    value: Any
    certain: bool


class Jump(NamedTuple):
    """`Command(goto=...)`. `targets` is None if they cannot be told."""

    targets: set[str] | None
    to_parent: bool


def _named(module: str, name: str) -> Any:
    """No framework is imported for this: one that is not loaded has no objects."""
    return getattr(sys.modules.get(module), name, ())


def instance_of(value: Any, module: str, *names: str) -> bool:
    return any(issubclass(type(value), _named(module, name)) for name in names)


def is_tool_object(value: Any) -> bool:
    return instance_of(value, "langchain_core.tools.base", "BaseTool") or instance_of(
        value, "crewai.tools.base_tool", "BaseTool"
    )


def _is_tool(value: Any) -> bool:
    is_function = type(value) is functools.partial or (callable(value) and inspect.isroutine(value))
    return is_tool_object(value) or (is_function and declaration_of(value) is not None)


def function_behind(value: Any) -> Any:
    """The user's own callable, out of the framework's tool or runnable. Anything else comes back as it is."""
    is_node = type(value).__name__ == "RunnableCallable" and type(value).__module__.startswith("langgraph.")
    wraps = is_node or instance_of(value, f"{_RUNNABLES}.base", "RunnableLambda")
    if not (wraps or is_tool_object(value)):
        return value
    found = [vars(value).get(name) for name in ("func", "afunc", "coroutine")]
    if not any(found) and is_tool_object(value):
        found = [getattr(value, name, None) for name in ("_run", "_arun")]
    return max(filter(None, found), key=lambda function: declaration_of(function) is not None, default=value)


def _is_model(value: Any) -> bool:
    cls = value if isinstance(value, type) else type(value)
    bases = (
        _named("langchain_core.language_models.base", "BaseLanguageModel"),
        _named("crewai.llms.base_llm", "BaseLLM"),
    )
    if issubclass(cls, bases) or cls.__name__ == "_ConfigurableModel":
        return True
    if inspect.isfunction(value) and value.__name__ == "init_chat_model":
        return True
    module = value.__name__ if inspect.ismodule(value) else value.__module__ if inspect.isfunction(value) else None
    return not issubclass(cls, BaseException) and (module or cls.__module__).partition(".")[0] in _MODEL_CLIENTS


def _is_users(source: Source, package: str | None) -> bool:
    """`package` holds the function that the search began at, which is the user's even if it is installed."""
    top = source.module.partition(".")[0]
    if source.code is None or source.is_frameworks:
        return source.module == spans.__name__  # where a policy is wrapped
    return package in (None, top) or not source.code.co_filename.startswith(INSTALLED)


class _Search:
    def __init__(self) -> None:
        self._read: set[tuple[object, ...]] = set()
        self._package: str | None = None

    def inside(self, value: Any, certain: bool, depth: int) -> Iterator[Use]:
        """What is used by running `value`, without asking whether it is itself a tool."""
        if depth > _DEEPEST or isinstance(value, type):
            return
        if instance_of(value, "langgraph.prebuilt.tool_node", "ToolNode"):
            yield Use("choice", list(value.tools_by_name.values()), certain)
        elif instance_of(value, "langgraph.graph.state", "CompiledStateGraph") or instance_of(
            value, "crewai.crew", "Crew"
        ):
            yield Use("nested", value, certain)
        elif _is_model(value):
            yield Use("model", value, certain)
        elif instance_of(value, f"{_RUNNABLES}.base", "Runnable") and function_behind(value) is value:
            for part, sure in _parts_of(value):
                yield from self._of(part, certain and sure, depth + 1)
        elif callable(function := function_behind(value)):
            yield from self._body(function, certain, depth)

    def _of(self, value: Any, certain: bool, depth: int) -> Iterator[Use]:
        if _is_tool(value) or _is_tool(function_behind(value)):
            yield Use("tool", value, certain)
        elif value is _named("langgraph.types", "interrupt") and callable(value):
            yield Use("person", value, certain)
        elif isinstance(value, type) and issubclass(value, ReplayUndecidable):
            yield Use("review", value, certain)
        elif _is_model(value):
            yield Use("model", value, certain)
        elif type(value) in (list, tuple, set, dict) and len(value) <= _MOST_ITEMS:
            items = list(value.values() if type(value) is dict else value)
            if tools := [item for item in items if _is_tool(item)]:
                yield Use("choice", tools, False)
            for item in items:
                if not _is_tool(item) and type(item) not in (list, tuple, set, dict):
                    yield from self.inside(item, False, depth + 1)
        else:
            yield from self.inside(value, certain, depth + 1)

    def _body(self, function: Any, certain: bool, depth: int) -> Iterator[Use]:
        source = Source(function)
        if source.code and source.module.startswith(("langchain.agents", "langgraph.prebuilt")):
            if source.code.co_name in ("model_node", "amodel_node", "call_model", "acall_model"):
                yield Use("model", function, certain)
            return
        key = source.code, id(getattr(function, "__self__", function))
        if key in self._read or not _is_users(source, self._package):
            return
        self._read.add(key)
        self._package = self._package or source.module.partition(".")[0]
        if source.read().tree is None and source.code:
            yield Use("unread", source.code.co_qualname, certain)
        for mention in source.mentions():
            yield from self._mentioned(source, mention, certain and mention.certain, depth)

    def _mentioned(self, source: Source, mention: Mention, certain: bool, depth: int) -> Iterator[Use]:
        values, attributes, _, call = mention
        keywords = {keyword.arg: keyword.value for keyword in call.keywords} if call else {}
        if values and values[-1] is _named("langgraph.types", "Command") and "goto" in keywords:
            yield Use("jump", Jump(texts(source, keywords["goto"]), "graph" in keywords), certain)
        elif values and values[-1] is step and "kind" in keywords and texts(source, keywords["kind"]) == {"decision"}:
            yield Use("model", step, certain)
        for index, value in enumerate(values):
            # In `agent.invoke`, the agent is what is used. In `tools.pay` or `self.helper`, it is the last part.
            runs = instance_of(value, f"{_RUNNABLES}.base", "Runnable") or instance_of(value, "crewai.crew", "Crew")
            if runs or _is_tool(value) or _is_model(value) or index == len(values) - 1:
                if index == len(attributes) or attributes[index] not in _ONLY_LOOKS:
                    holder = values[index - 1] if index and type(values[index - 1]) in (list, dict) else None
                    is_its_method = holder is not None and attributes[index - 1] != "[]"
                    yield from self._of(holder if is_its_method else value, certain, depth + 1)
                return


def _parts_of(runnable: Any) -> Iterator[tuple[Any, bool]]:
    """The runnables inside a composed one, each with whether it is sure to run."""
    fields = getattr(runnable, "__dict__", {})
    for name in "first", "middle", "last", "steps", "steps__", "bound", "mapper", "runnable", "fallbacks", "default":
        part = fields.get(name)
        for item in part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else [part]:
            if item is not None:
                yield item, name not in ("fallbacks", "default")
    for _, branch in fields.get("branches", ()):
        yield branch, False


def uses_in(value: Any) -> list[Use]:
    """In order. The user's own helper functions are followed, and tools are not entered."""
    return list(_Search().inside(value, True, 0))

"""Arguments that a host injects: its context, config or runtime.

They differ each time that a call is executed, and can hold anything, so they are neither recorded nor compared.
Most are known by their class, whatever the parameter is called. The few that are plain data are known by annotation.
"""

import contextlib
import inspect
import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any

# By the start of the module's name. Users have packages called `agents` and `workflows` too, so those are spelt out.
_CLASSES = {
    "agents.run_context": {"RunContextWrapper"},
    "fastmcp": {"Context"},
    "google.adk": {"ReadonlyContext", "InvocationContext"},
    "langchain_core": {"BaseCallbackManager", "BaseRunManager"},
    "langgraph": {"BaseStore", "Runtime", "ToolRuntime"},
    "llama_index.core.workflow": {"Context"},
    "mcp.server": {"Context", "ServerRequestContext"},
    "mcp.shared": {"RequestContext"},
    "pydantic_ai": {"RunContext"},
    "workflows.context.context": {"Context"},
}
_ANNOTATIONS = r"\b(RunnableConfig|ToolRuntime|StreamWriter|InjectedToolCallId|InjectedStore)\b"
_RESOLVED = re.compile(rf"\blang(chain|chain_core|graph)\.[\w.]*{_ANNOTATIONS}|ForwardRef\('[^']*{_ANNOTATIONS}")
_LIKELY = re.compile(
    r"Context|Runtime|Store|Callback|^(config|runtime|store|writer|run_manager|callbacks|ctx)$|context$"
)
_REMEMBERED = 4096

_is_host_class: dict[type, bool] = {}


def candidates(parameters: Iterable[inspect.Parameter], scope: dict[str, Any]) -> dict[str, bool]:
    """The parameters that look injected, each with whether its annotation settles that it is."""
    found = {}
    for parameter in parameters:
        hint = parameter.annotation
        if isinstance(hint, str):
            with contextlib.suppress(Exception):  # it may be imported only for the type checker
                hint = eval(hint, dict(scope))
        settled = bool(re.search(_ANNOTATIONS, hint) if isinstance(hint, str) else _RESOLVED.search(repr(hint)))
        if settled or _LIKELY.search(parameter.name) or _LIKELY.search(repr(hint)):
            found[parameter.name] = settled
    return found


def is_injected(value: Any) -> bool:
    cls = type(value)
    if cls is dict:
        return type(settings := value.get("configurable")) is dict and "checkpoint_ns" in settings
    if cls is FunctionType:  # LangGraph's stream writer
        return str(value.__module__).startswith("langgraph.")
    try:
        return _is_host_class[cls]
    except KeyError:
        if len(_is_host_class) > _REMEMBERED:
            _is_host_class.clear()
        return _is_host_class.setdefault(cls, _descends_from_a_host_class(cls))
    except TypeError:  # its metaclass made it unhashable
        return _descends_from_a_host_class(cls)


def _descends_from_a_host_class(cls: type) -> bool:
    return any(
        base.__name__ in names and f"{base.__module__}.".startswith(f"{module}.")
        for base in cls.__mro__
        for module, names in _CLASSES.items()
    )

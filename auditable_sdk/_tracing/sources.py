"""Which function reads which resource. A gate's template finds its source by shape."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from .._values.decode import Classes
from .instances import Method, NoInstance, class_of
from .resources import Field, Template
from .wrapping import Target, declaration_of


class NoSource(LookupError):
    """No imported source can read a resource."""


class Source:
    def __init__(self, target: Target, template: Template) -> None:
        self.target = target
        self.template = template
        self.classes = Classes(target.function)
        self.method = Method.of(target)
        named = {field.parameter for field in template.fields}
        for parameter in target.signature.parameters.values():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.name not in named and parameter.default is parameter.empty and not variadic:
                raise ValueError(
                    f"@source {target.qualname}: a gate could not call it, since {parameter.name!r} is not in "
                    f"{template.text!r}. Add it to the template, or give it a default."
                )

    def reader(self, wanted: Template, arguments: Mapping[str, Any], instance: Any = None) -> Callable[[], Any]:
        """What reads the resource that `wanted` names in a call with these arguments, made on this instance."""
        given: dict[str, Any] = {}
        of_self: dict[Field, Any] = {}
        for ours, theirs in zip(self.template.fields, align(self.template, wanted) or [], strict=True):
            if self.method and ours.parameter == self.method.parameter:
                of_self[ours] = unquote(theirs) if isinstance(theirs, str) else theirs.value(arguments)
                continue
            if isinstance(theirs, str):
                given[ours.parameter] = self._from_text(ours, theirs)
                continue
            # Our `{order.id}` needs the order, which their `{request.order.id}` has on its way to the id.
            shorter = len(theirs.path) - len(ours.path)
            if shorter < 0 or theirs.path[shorter:] != ours.path:
                raise NoSource(f"{self.target.name} needs the whole {ours.parameter}, and {wanted.text} gives a part")
            whole = Field("", theirs.parameter, theirs.path[:shorter]) if ours.path else theirs
            given[ours.parameter] = whole.value(arguments)
        args, kwargs = self.target.call_with(given)
        function = self._bound(self.method, instance, of_self) if self.method else self.target.function
        return functools.partial(function, *args, **kwargs)

    def _bound(self, method: Method, instance: Any, fields: dict[Field, Any]) -> Callable[..., Any]:
        if instance is not None and method.takes_class:
            instance = class_of(instance)
        is_ours = instance is not None and method.distance(class_of(instance)) is not None
        if not (is_ours and method.takes_class == isinstance(instance, type) and method.fits(instance, fields)):
            try:
                instance = method.obtain(method.owner, fields)
            except NoInstance as error:
                raise NoSource(f"{self.target.qualname} is a method, and {error}") from error
        found: Callable[..., Any] | None = getattr(instance, self.target.name, None)
        is_overridden = getattr(declaration_of(found), "target", None) is not self.target
        return found if found and is_overridden else functools.partial(self.target.function, instance)

    def _from_text(self, field: Field, text: str) -> Any:
        if field.path:
            raise NoSource(f"{self.target.name} needs the whole {field.parameter}, not the text {text!r}")
        hint = self.target.signature.parameters[field.parameter].annotation
        is_whole_number = hint in (int, "int") and re.fullmatch(r"0|-?[1-9][0-9]*", text)
        if inspect.isclass(hint) and hasattr(hint, "__members__"):
            members = typing.cast(Mapping[str, Any], hint.__members__).values()
            return next((member for member in members if str(member.value) == text), text)
        return int(text) if is_whole_number else unquote(text)


def align(source: Template, wanted: Template) -> list[Field | str] | None:
    """For each of the source's placeholders, the placeholder or the literal segment that stands there."""
    if source.shape == wanted.shape:
        return list(wanted.fields)
    ours, theirs = ("\0".join(template.literals).split("/") for template in (source, wanted))
    if len(ours) != len(theirs):
        return None
    fields = iter(wanted.fields)
    aligned: list[Field | str] = []
    for our_segment, their_segment in zip(ours, theirs, strict=True):
        if our_segment == their_segment:
            aligned += [next(fields) for _ in range(our_segment.count("\0"))]
        elif our_segment == "\0" and "\0" not in their_segment:
            aligned.append(their_segment)
        else:
            return None
    return aligned


registry: dict[tuple[str, ...], Source] = {}


def _differs(new: Target, old: Target) -> bool:
    return not new.is_redefinition_of(old) or (new.coexists_with(old) and not new.closes_over_the_same_as(old))


def register(source: Source) -> None:
    """Classes may each have a source of one shape, since a gate asks that of its own class."""
    place = source.method.owner if source.method else "", *source.template.shape
    other = registry.get(place)
    if other and _differs(source.target, other.target):
        raise ValueError(
            f"{source.target.place} and {other.target.place} are both sources of {source.template.text!r}, "
            "so a gate could not tell which to ask. Keep one, or make the other a @tool(reads=[...])."
        )
    registry[place] = source


def find(wanted: Template, cls: type | str | None = None) -> Source:
    """The most specific source that covers it. Those of the gate's own class, given or named, come first."""
    if cls is None and (found := registry.get(("", *wanted.shape))):
        return found

    def rank(source: Source) -> tuple[bool, int, int]:
        method, distance = source.method, None
        if method and cls:
            distance = method.distance(cls) if isinstance(cls, type) else 0 if method.owner == cls else None
        return distance is None, len(source.template.fields), bool(method) if distance is None else distance

    fitting = sorted((each for each in list(registry.values()) if align(each.template, wanted) is not None), key=rank)
    if not fitting:
        raise NoSource(f"no source reads {wanted.text}. Import or write a function with @source({wanted.text!r})")
    if len(fitting) > 1 and rank(fitting[0]) == rank(fitting[1]):
        both = " and ".join(f"{source.template.text} ({source.target.qualname})" for source in fitting[:2])
        raise NoSource(f"{wanted.text} fits both {both}. Give it a source of its own")
    return fitting[0]

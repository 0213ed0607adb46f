"""The span of one call of a `@tool` or a `@source`, and a shortcut for the commonest kind."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from msgspec import Raw

from auditable_ledger.clock import new_id, now
from auditable_ledger.tlog.record import Body, Entry, Step, Value

from .._config import settings
from .._context import Frame, Secrets, current
from .._values.digest import fingerprint
from .._values.encode import as_it_is
from .._values.walk import reraise_if_from_handler
from .entering import Around
from .instances import Method
from .resources import Template
from .span import NOTHING, Span, report_loss
from .wrapping import Args, Kwargs, Target

_OUTSIDE = Frame("")
# While a policy runs: the resources that it reads for itself, which its gate must lease too, with their digests.
policy_reads: ContextVar[dict[str, str] | None] = ContextVar("auditable_policy_reads", default=None)


class Tool:
    def __init__(
        self, target: Target, name: str, reads: list[Template], writes: list[Template], *, is_source: bool = False
    ) -> None:
        self.target = target
        self.name = name
        self.resources = [(t, "read") for t in reads] + [(t, "write") for t in writes]
        self.is_source = is_source
        self.method = Method.of(target)


class ToolCall(Span):
    def __init__(self, tool: Tool, outer: Frame | None) -> None:
        super().__init__("tool_call", tool.name, outer)
        self._tool = tool

    def begin(self, instance: Any, args: Args, kwargs: Kwargs) -> Frame:
        """Capture the arguments now, before the function can change them. Returns the frame for it to run in."""
        tool = self._tool
        try:
            arguments = tool.target.arguments(instance, args, kwargs)
            self.args = self.capture(tool.target.own(arguments), True)
            if tool.resources:
                if method := tool.method:
                    arguments = arguments | {method.parameter: method.receiver(instance, args, kwargs)}
                self.declare(tool.resources, arguments, "observed" if tool.is_source else "declared")
        except Exception as error:
            report_loss(error)
        return self.inner_frame()

    def end(self, error: BaseException | None, result: Any = NOTHING) -> None:
        if self.touches and (noted := policy_reads.get()) is not None:
            digest = fingerprint(result, contents=True) if self._tool.is_source and error is None else ""
            noted |= {touch.resource: digest for touch in self.touches if touch.mode == "read"}
        self.record(error, result)

    def send(self, entry: Entry) -> None:
        entry.body.id = self.id  # it is the step's only record, which the ledger then indexes once
        super().send(entry)


def shortened(tool: Tool, long_way: Around, finish: Callable[[ToolCall, Any], Any]) -> Around:
    """For a sync tool with no resources, on plain values: the record that its span would make, with less work.

    `long_way` records a whole call. `finish` ends one that has returned, and gives its caller's result.
    """
    target, name = tool.target, tool.name
    if tool.resources or target.injectable:
        return long_way

    def around(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        ambient = current.get()
        outer = _OUTSIDE if ambient is None else ambient
        if outer.silent or outer.seat or outer.secrets:
            return long_way(wrapped, instance, args, kwargs)
        try:
            given = as_it_is(target.arguments(instance, args, kwargs))
        except Exception as error:
            reraise_if_from_handler(error)
            given = None
        if given is None:
            return long_way(wrapped, instance, args, kwargs)
        step_id, started_at, secrets = new_id(), now(), Secrets(outer.secrets)
        run, agent = outer.run or step_id, outer.agent
        current.set(Frame(run, agent, step_id, outer.scope, secrets, False, outer.call, outer.gates))
        try:
            result = wrapped(*args, **kwargs) if kwargs else wrapped(*args)
        except BaseException as error:
            resumed(ambient or Frame(run), step_id, started_at, secrets, given).end(error)
            raise
        finally:
            current.set(ambient)
        try:
            if not secrets.learned and (returned := as_it_is(result)) is not None:
                body = Body("step", step_id, now(), run, agent, Step(step_id, "ok", name, started_at, outer.step))
                settings.client().observe(Entry(body, None, given, returned))
                return result
        except Exception as error:
            report_loss(error)
            return result
        return finish(resumed(ambient or Frame(run), step_id, started_at, secrets, given), result)

    def resumed(outer: Frame, step_id: str, started_at: str, secrets: Secrets, given: Raw) -> ToolCall:
        call = ToolCall(tool, outer)
        call.id, call.started_at, call.secrets, call.args = step_id, started_at, secrets, Value(given)
        return call

    return around

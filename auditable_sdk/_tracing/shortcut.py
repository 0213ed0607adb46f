"""The commonest observed call, recorded with the least work: a sync tool, with no resources, on plain values.

It writes the very record that `recording.py` would, and hands over to that as soon as anything is out of the ordinary.
"""

from collections.abc import Callable
from typing import Any

from auditable_ledger.clock import new_id, now
from auditable_ledger.tlog.record import Body, Entry, Step, Value

from .._config import settings
from .._context import Frame, current
from .._values.encode import as_it_is
from .._values.walk import reraise_if_from_handler
from .entering import Around
from .span import OUTSIDE, Call, Tool, report_loss
from .wrapping import Args, Kwargs


def shortened(tool: Tool, long_way: Around, finish: Callable[[Call, Any], Any]) -> Around:
    """`long_way` records a whole call. `finish` ends one that has returned, and gives its caller's result."""
    target, name = tool.target, tool.name
    if tool.resources or target.injectable:
        return long_way

    def around(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        ambient = current.get()
        outer = OUTSIDE if ambient is None else ambient
        if outer.silent or outer.seat or outer.secrets:
            return long_way(wrapped, instance, args, kwargs)
        try:
            given = as_it_is(target.arguments(instance, args, kwargs))
        except Exception as error:
            reraise_if_from_handler(error)
            given = None
        if given is None:
            return long_way(wrapped, instance, args, kwargs)
        step_id, started_at = new_id(), now()
        run, agent = outer.run or step_id, outer.agent
        frame = Frame(run, agent, step_id, outer.scope, (), False, [], outer.call)
        current.set(frame)
        try:
            result = wrapped(*args, **kwargs) if kwargs else wrapped(*args)
        except BaseException as error:
            Call(tool, outer, frame, step_id, name, started_at, [], Value(given), ()).end(error)
            raise
        finally:
            current.set(ambient)
        try:
            if not frame.learned and (returned := as_it_is(result)) is not None:
                body = Body("step", step_id, now(), run, agent, Step(step_id, "ok", name, started_at, outer.step))
                settings.client().observe(Entry(body, None, given, returned))
                return result
        except Exception as error:
            report_loss(error)
            return result
        return finish(Call(tool, outer, frame, step_id, name, started_at, [], Value(given), ()), result)

    return around

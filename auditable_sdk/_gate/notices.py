"""Tell the user's own code that a review opened or an action was reversed."""

import logging
from collections.abc import Callable
from typing import TypeVar

from .._values.encode import describe
from . import scope
from .action import Notice
from .runner import Runner

log = logging.getLogger("auditable")


L = TypeVar("L", bound=Callable[[Notice], object])

listeners: dict[str | int, Callable[[Notice], object]] = {}


def on_notice(listener: L) -> L:
    """Call this function, sync or async, whenever this process opens a review or reverses an action.

    It is called once the record is durable and the leases are free. What it raises is logged and changes nothing.
    """
    if not callable(listener):
        raise TypeError("on_notice goes on a function that takes (notice).")
    # Defining a module's function again, in a notebook or by a reload, replaces it.
    name = getattr(listener, "__qualname__", "<")
    is_global = "<" not in name and "." not in name
    listeners[f"{listener.__module__}:{name}" if is_global else id(listener)] = listener
    return listener


async def deliver(runner: Runner) -> None:
    notices, runner.notices = runner.notices, []
    with scope.entered(None, scope.Scope()):
        for notice in notices:
            for listener in list(listeners.values()):
                try:
                    await Runner.call(runner, listener, notice)  # even if a cancellation is about to be raised
                except Exception as error:
                    log.error("the listener for action %s raised %s", notice.action_id, describe(error, []))

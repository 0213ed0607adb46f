"""Run the gate's one body of logic for sync and async callers alike.

The logic is written as coroutines that wait only through a runner. The sync
runner never suspends, so such a coroutine runs to its end with no event loop.
"""

import asyncio
import contextvars
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from types import AsyncGeneratorType, GeneratorType
from typing import Any, TypeVar

from .action import Notice

T = TypeVar("T")

# Each has one thread, and is here only while that has nothing to do. So no request ever waits behind another.
_idle: list[ThreadPoolExecutor] = []
_MOST_IDLE = 8
os.register_at_fork(after_in_child=_idle.clear)


class Runner:
    """For a sync caller. Async callbacks share one private event loop."""

    is_async = False

    def __init__(self) -> None:
        self._loop: asyncio.Runner | None = None
        self.notices: list[Notice] = []  # to be delivered once the leases are free

    async def call(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = callback(*args, **kwargs)
        cls = type(result)  # not isinstance, which would run the value's own code
        if cls is GeneratorType:
            return list(result)
        if cls is not AsyncGeneratorType and not hasattr(cls, "__await__"):
            return result
        try:
            return await self.wait(_listed(result) if cls is AsyncGeneratorType else result)
        except asyncio.CancelledError as error:
            if self.is_async and (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("something that it awaited was cancelled") from error

    async def wait(self, awaitable: Awaitable[Any]) -> Any:
        self._loop = self._loop or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        return _off_loop(self._loop.run, _awaited(awaitable), context=contextvars.copy_context())

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Talk to the ledger. This is never abandoned half-way, so the caller always learns what was written."""
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def raise_if_cancelled(self) -> None:
        pass

    def finish(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self.drive(work)
        finally:
            self.close()

    def close(self) -> None:
        if self._loop:
            _off_loop(self._loop.close)

    def drive(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            work.send(None)
        except StopIteration as done:
            result: T = done.value
            return result
        raise AssertionError("the gate waited on something other than its runner")


class AsyncRunner(Runner):
    """For an asyncio caller. Sync callbacks run on the loop's thread, and the ledger is asked from another."""

    is_async = True
    _cancelled: asyncio.CancelledError | None = None

    async def call(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.raise_if_cancelled()
        return await super().call(callback, *args, **kwargs)

    async def wait(self, awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        # Not the loop's default executor: that may be full of sync gates waiting for the lease that we hold.
        try:
            executor = _idle.pop()
        except IndexError:
            executor = ThreadPoolExecutor(1, "auditable")
        try:
            future = asyncio.wrap_future(executor.submit(function, *args))
        except RuntimeError:  # the interpreter is shutting down
            executor.shutdown(wait=False)
            return function(*args)
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as cancelled:
                self._cancelled = cancelled
        if len(_idle) < _MOST_IDLE:
            _idle.append(executor)
        else:
            executor.shutdown(wait=False)
        return future.result()

    async def sleep(self, seconds: float) -> None:
        self.raise_if_cancelled()
        await asyncio.sleep(seconds)

    def raise_if_cancelled(self) -> None:
        """Deliver a cancellation that arrived while the ledger was being asked."""
        cancelled, self._cancelled = self._cancelled, None
        if cancelled:
            raise cancelled

    async def finish_async(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await work
        finally:
            self.raise_if_cancelled()


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


async def _listed(items: Any) -> list[Any]:
    return [item async for item in items]


def _off_loop(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """A thread that is running one event loop cannot run another, so borrow a thread if need be."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1, "auditable") as executor:
            return executor.submit(function, *args, **kwargs).result()
    return function(*args, **kwargs)

"""Record a generator's whole life as one step, whose result is the list of what it yielded.

The generator is stepped in its consumer's own thread and task. Its frame is in
force only while it runs, so nothing leaks to the consumer between items.
"""

import contextlib
import sys
from collections.abc import AsyncGenerator, Generator
from typing import Any

from msgspec import Raw

from auditable_ledger.tlog.record import Marks, Value, encode

from .._context import Frame, current
from .._values.walk import CUT, MAX_CHARACTERS, MAX_ITEMS
from .tool_calls import ToolCall


class _Life:
    def __init__(self, call: ToolCall) -> None:
        self._call = call
        self._frame: Frame | None = call.inner_frame()
        self._items: list[Raw] = []
        self._marks: Marks = []
        self._room = MAX_CHARACTERS
        self._cut = False

    def __enter__(self) -> None:
        self._entered = current.set(self._frame)

    def __exit__(self, *_: object) -> None:
        self._frame = current.get()  # the generator may be suspended inside a step of its own
        # The collector closes an abandoned task in another context, which we never changed.
        with contextlib.suppress(ValueError):
            current.reset(self._entered)

    def yielded(self, item: Any) -> None:
        self._cut = self._room <= 0 or len(self._items) >= MAX_ITEMS
        if not self._cut:
            value = self._call.capture(item)
            self._marks += [[[len(self._items), *path], *rest] for path, *rest in value.marks]
            self._items.append(value.json)
            self._room -= len(value.json) + 16 * len(value.marks)

    def end(self, error: BaseException | None) -> None:
        if self._cut:
            self._items.append(Raw(encode(CUT)))
            self._marks.append([[], "lost", "cut"])
        self._call.end(error, Value(Raw(encode(self._items)), self._marks))


def follow(inner: Generator[Any, Any, Any], call: ToolCall) -> Generator[Any, Any, Any]:
    life = _Life(call)
    resume: Any = inner.send
    given: Any = None
    while True:
        try:
            with life:
                item = resume(given)
        except StopIteration as stop:
            life.end(given if isinstance(given, GeneratorExit) else None)
            return stop.value
        except BaseException as error:
            life.end(error)
            raise
        life.yielded(item)
        try:
            resume, given = inner.send, (yield item)
        except BaseException as error:
            resume, given = inner.throw, error


async def follow_async(inner: AsyncGenerator[Any, Any], call: ToolCall) -> AsyncGenerator[Any, Any]:
    life = _Life(call)
    given: Any = None
    # The event loop must finalise only the outer generator. If it knew of both it would close them at once.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        step = inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
    while True:
        try:
            with life:
                item = await step
        except StopAsyncIteration:
            life.end(given if isinstance(given, GeneratorExit) else None)
            return
        except BaseException as error:
            life.end(error)
            raise
        life.yielded(item)
        try:
            given = yield item
        except BaseException as error:
            given = error
            step = inner.athrow(error)
        else:
            step = inner.asend(given)

"""The server behind the proxy: its process and environment, the requests that await its answer, and its questions."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple

from auditable_ledger import clock
from auditable_ledger.address import JOIN_VARIABLE, STORE_VARIABLE, address_of
from auditable_ledger.clock import OFFSET_VARIABLE

from ...._config.settings import THROWAWAY_VARIABLE
from ..steps import CALL, ELICIT, LIST, SNAPSHOT, Json, is_declined, mapping
from .jsonrpc import (
    CANCELLED,
    LIST_CHANGED,
    Id,
    ToolFailed,
    cleaned,
    encoded,
    from_server,
    id_of,
    raise_if_retry_required,
)

_MOST_PAGES = 100
_RELATED_TASK = "io.modelcontextprotocol/related-task"
# What a server needs to record to the same ledger. Any other variable of ours is taken for a secret.
_SETTINGS = "AUDITABLE_DIR", "AUDITABLE_MODE", "AUDITABLE_EXPECT", JOIN_VARIABLE, STORE_VARIABLE
_OF_TESTS = OFFSET_VARIABLE, THROWAWAY_VARIABLE
_LIBPQ_CREDENTIALS = "PGPASSWORD", "PGPASSFILE", "PGSERVICEFILE", "PGSSLKEY", "PGSSLPASSWORD"
_SHORTEST_TRACED = 16  # a shorter secret, such as "postgres", can be in another variable by chance


class Reply(NamedTuple):
    message: Json
    line: bytes
    declined: bool  # the server put a question to the user meanwhile, and got no yes


class NoReply(Exception):
    """The request may have been carried out, but its answer will not come."""


Waiter = Callable[[Reply | NoReply], None]


class Child:
    """Waiters and `on_other` are called on the reading thread, in the order in which the server wrote."""

    def __init__(
        self,
        command: Sequence[str],
        timeout: float,
        on_other: Callable[[Json, bytes], None],
        *,
        env: Mapping[str, str] | None = None,
        apart: bool = False,
    ) -> None:
        """`env` adds variables. `apart` keeps Ctrl-C from it, so that a sweep can finish the compensation in hand."""
        environment = {**without_secrets(), **(env or {})}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=apart, env=environment
        )
        self._timeout, self._on_other = timeout, on_other
        self._waiters: dict[Id, Waiter] = {}
        self._lock, self._writing, self._delivering = threading.Lock(), threading.Lock(), threading.Lock()
        self._prefix, self._numbers = f"auditable-{clock.new_id()}-", itertools.count()
        self._why_gone: str | None = None
        self._tools: dict[str, Json] = {}
        self.envelope: Json = {}
        self.elicitations = Elicitations()
        self.gone = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)

    def listen(self) -> None:
        self._reader.start()
        threading.Thread(target=self._outlive, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._why_gone is None

    def send(self, line: bytes) -> None:
        assert self._process.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):  # its waiter hears when the server has gone
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def answer(self, message: Json, line: bytes) -> None:
        """Pass on the answer to a request of the server's."""
        self.elicitations.from_client(message)
        self.send(line)

    def request(self, id: Id, line: bytes, waiter: Waiter) -> None:
        with self._lock:
            if (why := self._why_gone) is None:
                self._waiters[id] = waiter
        if why is None:
            self.send(line)
        else:
            waiter(NoReply(why))

    def awaits(self, id: Id) -> bool:
        return id in self._waiters

    def forget(self, id: Id) -> Waiter | None:
        self.elicitations.close(id)
        with self._lock:
            return self._waiters.pop(id, None)

    def start_asking(self, method: str, params: Json, waiter: Waiter, meta: Json | None = None) -> Id:
        """A request of the proxy's own, which the client never sees. It is no read by the agent."""
        id, meta = f"{self._prefix}{next(self._numbers)}", self.envelope | {SNAPSHOT: False} | (meta or {})
        self.request(id, encoded({"id": id, "method": method, "params": params | {"_meta": meta}}), waiter)
        return id

    def ask(self, method: str, params: Json, meta: Json | None = None) -> Json:
        """Returns the whole reply, which holds a `result` or an `error`, unless it asks for a retry or follows a no."""
        answers: SimpleQueue[Reply | NoReply] = SimpleQueue()
        id = self.start_asking(method, params, answers.put, meta)
        try:
            answer = answers.get(timeout=self._timeout)
        except Empty:
            self.forget(id)
            self.send(encoded({"method": CANCELLED, "params": {"requestId": id}}))
            raise NoReply(f"the server did not answer within {self._timeout:g} s") from None
        if isinstance(answer, NoReply):
            raise answer
        raise_if_retry_required(answer.message)
        if answer.declined and method == CALL:
            raise ToolFailed("the server asked a question, and got no yes")
        return answer.message

    def list_tools(self) -> list[Json]:
        tools: list[Json] = []
        params: Json = {}
        for _ in range(_MOST_PAGES):
            page = mapping(self.ask(LIST, params).get("result"))
            tools += map(mapping, listed if isinstance(listed := page.get("tools"), list) else [])
            if not page.get("nextCursor"):
                break
            params = {"cursor": page["nextCursor"]}
        self._tools = {str(tool.get("name")): tool for tool in tools}
        return tools

    def tool(self, name: str) -> Json | None:
        """As the server lists it."""
        return self._tools.get(name) or next((tool for tool in self.list_tools() if tool.get("name") == name), None)

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in map(cleaned, lines):
                with self._delivering:
                    found = from_server(line)
                    if line and not found:
                        print(line.decode(errors="replace"), file=sys.stderr, flush=True)
                    for message, its_line in found:
                        self._deliver(message, its_line)
        self.stop()  # a server that can no longer answer is of no use

    def _deliver(self, message: Json, line: bytes) -> None:
        if message.get("method") == LIST_CHANGED:
            self._tools = {}
        id = None if "method" in message else id_of(message)  # the server numbers its own requests as it likes
        with self._lock:
            self.elicitations.from_server(message, self._waiters)
        declined = id is not None and self.elicitations.close(id)
        if id is not None and (waiter := self.forget(id)):
            waiter(Reply(message, line, declined))
        elif not str(id).startswith(self._prefix):
            self._on_other(message, line)

    def _outlive(self) -> None:
        status = self._process.wait()
        # Its last words come first. A process that it left behind may hold the pipe open for ever.
        self._reader.join(1)
        while self._reader.is_alive() and self._delivering.locked():
            self._reader.join(1)
        with self._lock:
            self._why_gone = why = f"the server exited with status {status}"
            waiters, self._waiters = self._waiters, {}
        try:
            for waiter in waiters.values():
                waiter(NoReply(why))
        finally:
            self.gone.set()

    def stop(self, patience: float = 2) -> int:
        """Close its input, then ask it to end, then end it. Returns its exit status."""
        assert self._process.stdin
        if self._writing.acquire(timeout=patience):
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._writing.release()
        for wait, insist in (patience, self._process.terminate), (2, self._process.kill):
            try:
                return self._process.wait(wait)
            except subprocess.TimeoutExpired:
                insist()
        return self._process.wait()


def task_owner(task_id: object) -> Id:
    return f"task\0{task_id}"


class Elicitations:
    """Which requests the user did not agree to, where the server asks with a request of its own (before 2026-07-28).

    Over stdio such a question does not say which call it belongs to, unless that is a task. So a no counts against
    every request that was open when the question was asked, and still is.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unanswered: dict[Id, set[Id]] = {}  # each question, with the open requests that may have asked it
        self._declined: set[Id] = set()

    def from_server(self, message: Json, open_requests: Iterable[Id]) -> None:
        method, params = message.get("method"), mapping(message.get("params"))
        if method == ELICIT and (id := id_of(message)) is not None:
            task = mapping(mapping(params.get("_meta")).get(_RELATED_TASK)).get("taskId")
            with self._lock:
                self._unanswered[id] = set(open_requests) if task is None else {task_owner(task)}
        elif method == CANCELLED:  # it has stopped waiting
            self._end(id_of(params, "requestId"), declined=True)

    def from_client(self, answer: Json) -> None:
        self._end(id_of(answer), declined="result" not in answer or is_declined(answer["result"]))

    def _end(self, question: Id | None, *, declined: bool) -> None:
        with self._lock:
            if question is not None and (owners := self._unanswered.pop(question, None)) and declined:
                self._declined |= owners

    def close(self, request: Id) -> bool:
        """The request is over. True if it met a no, or leaves a question unanswered that can only be its own."""
        with self._lock:
            declined = request in self._declined or {request} in self._unanswered.values()
            self._declined.discard(request)
            for owners in self._unanswered.values():
                owners.discard(request)
        return declined


def _is_secret(name: str) -> bool:
    return name in _LIBPQ_CREDENTIALS or (name.startswith("AUDITABLE_") and name not in _SETTINGS + _OF_TESTS)


def without_secrets() -> dict[str, str]:
    """The server is being audited, so it gets none of the ledger's secrets to log or pass on. This is no sandbox.

    It also leaves out a copy under another name, as after `AUDITABLE_STORE=$DATABASE_URL`.
    """
    secrets = [value.strip() for name, value in os.environ.items() if _is_secret(name)]
    store = address_of(os.environ.get(STORE_VARIABLE))

    def is_copy(value: str) -> bool:
        if store and (other := address_of(value)) and other.url == store.url != store.bare_url:
            return True
        return any(len(secret) >= _SHORTEST_TRACED and secret in value for secret in secrets)

    kept = {name: value for name, value in os.environ.items() if not (_is_secret(name) or is_copy(value))}
    return kept | {STORE_VARIABLE: store.bare_url} if store else kept

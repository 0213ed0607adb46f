"""`auditable mcp proxy`: record and gate any stdio MCP server, with no change to it. Needs no MCP SDK.

`relay` stands between a client and the server. `connect` reaches the server with no client, for sweeps and reviews.
"""

import atexit
import os
import threading
from collections.abc import Sequence
from importlib.metadata import version
from typing import Self

from ..steps import Json
from . import config as configs
from .jsonrpc import ENVELOPE, METHOD_NOT_FOUND, RetryRequired, encoded, failure_text, id_of
from .rules import Rules
from .upstream import Child, NoReply


class Connection:
    """Starts the server when it is first needed, and again if it has died."""

    def __init__(self, config: configs.Config, command: Sequence[str]) -> None:
        self._command, self._env, self._lock = command, config.env, threading.Lock()
        self._child: Child | None = None
        self._timeout = Rules(config, self._running).timeout
        atexit.register(self.close)

    def _running(self) -> Child:
        with self._lock:
            if self._child is None or not self._child.is_running:
                self._child = child = Child(self._command, self._timeout, self._answer, env=self._env, apart=True)
                child.listen()
                try:
                    _shake_hands(child)
                except BaseException:
                    self.close()
                    raise
            return self._child

    def _answer(self, message: Json, line: bytes) -> None:
        if self._child and "method" in message and (id := id_of(message)) is not None:
            refusal = {"code": METHOD_NOT_FOUND, "message": "This client takes no requests."}
            answer: Json = {"id": id, "result": {}} if message["method"] == "ping" else {"id": id, "error": refusal}
            self._child.answer(answer, encoded(answer))

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _shake_hands(child: Child) -> None:
    us = {"name": "auditable", "version": version("auditable-sdk")}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": us}
    try:
        failure = failure_text(child.ask("initialize", hello))
    except RetryRequired as error:  # with a later version
        failure = str(error)
    if failure is None:
        child.send(encoded({"method": "notifications/initialized"}))
        return
    child.envelope = dict(zip(ENVELOPE, ("2026-07-28", us, {}), strict=True))
    if failure_text(child.ask("server/discover", {})) is not None:
        raise NoReply(f"the server refused the handshake: {failure}")


def connect(config: str | os.PathLike[str], command: Sequence[str]) -> Connection:
    """Define a proxy config's gates in this process, so that `sweep`, `replay` and `review list` know them.

    `command` starts the server when one of them needs it. Close the result, or use it in `with`, to end the server.
    """
    if isinstance(command, str) or not command:
        raise TypeError('command is a list of words, as in ["node", "server.js"].')
    return Connection(configs.load(config), list(command))

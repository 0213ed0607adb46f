"""Ask about the ledger in a process of its own, with limits on time and memory. The MCP server and the console do.

SQLite cannot be interrupted inside a single costly function, and some of its pragmas bind the whole
process. So each question gets a process, which a timer ends. It reads a request and writes a reply, in JSON.
"""

import contextlib
import json
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from auditable_ledger import reader
from auditable_ledger.directory import Directory
from auditable_ledger.errors import LedgerError

from .._config import settings
from .._config.settings import catch_up

Json = dict[str, Any]

_SQL_MEMORY = 512 << 20
_LONGEST_ERROR = 4000
_GRACE = 0.5  # seconds by which PostgreSQL's timer is behind this process's
_STARTING = 60  # seconds that a question's process may take before its own timer starts


async def ask(module: str, request: Json, ledger: Directory, seconds: float) -> Json:
    """Run `module`, which calls `answer`. Raises ValueError if there is no answer."""
    import anyio  # both extras bring it, and the answering process needs none of it

    with anyio.move_on_after(seconds + _STARTING) as waiting:
        place = {"dir": str(ledger.path), "store": ledger.store.url if ledger.store else "sqlite"}
        sent = json.dumps(request | place | {"seconds": seconds, "parent": os.getpid()}).encode()
        # sqlite-utils loads numpy if it is there, whose buffers for each core would use up the memory limit.
        command, environment = [sys.executable, "-P", "-m", module], os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        done = await anyio.run_process(command, input=sent, stderr=None, check=False, env=environment)
    if waiting.cancelled_caught or done.returncode == -signal.SIGALRM:
        raise ValueError(f"it was stopped after {seconds:g} s. Ask for less, or raise the server's --time-limit.")
    if done.returncode:
        raise ValueError(f"the question's process ended with status {done.returncode}. See the server's log.")
    reply = json.loads(done.stdout)
    if "error" in reply:
        raise ValueError(reply["error"])
    return dict(reply["answer"])


def answer(work: Callable[[Json, Directory], Json]) -> None:
    """The whole life of the answering process."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C at the server reaches this process too
    request = json.load(sys.stdin.buffer)
    threading.Thread(target=_end_with, args=[request["parent"]], daemon=True).start()
    try:
        settings.configure(dir=request["dir"], store=request["store"])
        catch_up()
        reader.preload(settings.client().directory)  # which is slow, and no fault of the question
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, request["seconds"])
        reply: Json = {"answer": work(request, settings.client().directory)}
    except (LedgerError, LookupError, ValueError, OSError) as error:
        reply = {"error": str(error)[:_LONGEST_ERROR]}
    except MemoryError:
        reply = {"error": f"it needs more than {_SQL_MEMORY >> 20} MiB of memory. Ask for less."}
    signal.setitimer(signal.ITIMER_REAL, 0)
    json.dump(reply, sys.stdout)


def _end_with(parent: int) -> None:
    """Nobody waits for the answer once the server has gone, however it went."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


@contextlib.contextmanager
def reading(directory: Directory | None, *, is_users_sql: bool) -> Iterator[reader.Query]:
    """For the answering process only, since the limit on memory binds the whole of it."""
    left, _ = signal.getitimer(signal.ITIMER_REAL)
    with reader.reading(directory, left + _GRACE if left else None, by_index=not is_users_sql) as query:
        if is_users_sql:
            if not (directory and directory.store):
                with contextlib.suppress(ValueError):  # it returns no rows, which a query must
                    list(query("PRAGMA temp_store = MEMORY", ()))  # so that a vast sort fills no disk
            with contextlib.suppress(ValueError, OSError):  # a lower limit is in force already
                resource.setrlimit(resource.RLIMIT_DATA, (_SQL_MEMORY, _SQL_MEMORY))
        yield query

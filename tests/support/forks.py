"""Run Python to its end in a fork of a process that has already imported the product.

The fork has its own arguments, environment, working directory, streams and `__main__`, and exits as any process does.
It saves the imports, which are most of a short command's time. What it cannot show is what a program imports, or
that two programs agree though their hash seeds differ: `support.python` and `support.spawn` start afresh for that.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

TIMEOUT = 120
_READ_AT_START = re.compile("PYTHON(?!PATH$).*|LANG|LC_.*|TZ")
_server = None
_in_use = threading.Lock()


def run(*args, cwd=None, env=None, **options):
    """Like `subprocess.run([sys.executable, *args])`, capturing text. It calls that for what a fork cannot do."""
    args, env = [*map(str, args)], dict(os.environ if env is None else env)
    if options or _start_up(env) != _OUR_START_UP or not _in_use.acquire(blocking=False):
        command = [sys.executable, *args]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=TIMEOUT, **options)
    try:
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
            env = {name: os.fspath(value) for name, value in env.items()}
            code = _ask([args, os.path.abspath(cwd or "."), env, out.name, err.name])
            return subprocess.CompletedProcess(args, code, out.read(), err.read())
    finally:
        _in_use.release()


def _start_up(env):
    """The variables that an interpreter reads only once."""
    return {name: value for name, value in env.items() if _READ_AT_START.fullmatch(name)}


_OUR_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
_OUR_START_UP = _start_up(_OUR_ENVIRONMENT)


def _ask(request):
    global _server
    if _server is None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-P", __file__]
        _server = subprocess.Popen(command, cwd="/", env=_OUR_ENVIRONMENT, text=True, process_group=0, **pipes)
    try:
        print(json.dumps(request), file=_server.stdin, flush=True)
        reply = _server.stdout.readline()
        assert reply, "the process that forks has ended: see its errors"
        return int(reply)
    except BaseException:
        stop()
        raise


def stop():
    global _server
    if _server:
        with contextlib.suppress(OSError), _server:
            os.killpg(_server.pid, signal.SIGKILL)
        _server = None


def _preload():
    # sqlite-utils imports these if it finds them, and they would make every fork slower.
    sys.modules.update(numpy=None, pandas=None)
    import sqlite_utils  # noqa: F401

    del sys.modules["numpy"], sys.modules["pandas"]

    import auditable_ledger
    import auditable_sdk.cli  # noqa: F401

    for module in pkgutil.walk_packages(auditable_ledger.__path__, "auditable_ledger."):
        if not module.name.startswith("auditable_ledger.postgres"):  # whose driver is an extra
            importlib.import_module(module.name)
    gc.freeze()


def _serve():
    """Returns only in a fork, with its request."""
    while line := sys.stdin.readline():
        if not (pid := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def _become(args, cwd, env, out, err):
    from auditable_ledger import clock

    signal.alarm(TIMEOUT)
    for number, path in enumerate([os.devnull, out, err]):
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    clock.follow(env.get(clock.OFFSET_VARIABLE))
    sys.path[:0] = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    match args:
        case ["-m", module, *rest]:
            sys.argv[1:], sys.path[:0] = rest, [cwd]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv[:], sys.path[:0] = ["-c", *rest], [""]
            exec(compile(code, "<string>", "exec"), vars(main))
        case [script, *_]:
            sys.argv[:], sys.path[:0] = args, [str(Path(script).resolve().parent)]
            main.__file__ = os.path.abspath(script)
            exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    _preload()
    _become(*_serve())

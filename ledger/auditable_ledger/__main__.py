"""The sidecar's entry point. `client/spawn.py` runs it; people use `auditable ledger serve`."""

import logging
import os
import signal


def main(path: str, idle_timeout: str, start_lock: str) -> None:
    from .address import STORE_VARIABLE
    from .postgres.directory import located
    from .sidecar import Server

    logging.basicConfig(format="%(asctime)s %(message)s")
    directory = located(path, os.environ.get(STORE_VARIABLE))
    if not directory.spool.is_dir():
        return  # the ledger was deleted while this process started, and must stay so
    server = Server(directory, mode="sidecar", idle_timeout=float(idle_timeout))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: server.stop())
    server.serve(ready=lambda: os.close(int(start_lock)))

"""Hosts of a fleet: each has a directory, a sidecar and a network link of its own."""

import contextlib
import os
import re
import selectors
import signal
import socket
import threading

import support
from auditable_ledger.client.client import Client
from auditable_ledger.postgres.directory import located
from support.postgres import execute


class Link:
    """Carries a host's connections to the test's own PostgreSQL, until it is cut."""

    def __init__(self, url):
        self._port = int(re.search(r":(\d+)/", url)[1])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        self.is_up = self._running = True
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def close(self):
        self._running = False
        self._thread.join()

    def _carry(self):
        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while self._running or len(selector.get_map()) > 1:
                if not (self.is_up and self._running):
                    for key in [key for key in selector.get_map().values() if key.data]:
                        selector.unregister(key.fileobj).fileobj.close()
                for key, _ in selector.select(0.01):
                    if key.data is None:
                        self._accept(selector)
                    elif self.is_up:
                        self._pass_on(selector, key.fileobj, key.data)

    def _accept(self, selector):
        with contextlib.suppress(OSError), self._listener.accept()[0] as accepted:
            if self.is_up:
                far, near = socket.create_connection(("127.0.0.1", self._port)), accepted.dup()
                for end, other in (near, far), (far, near):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(end, selectors.EVENT_READ, other)

    def _pass_on(self, selector, end, other):
        with contextlib.suppress(OSError):
            if data := end.recv(1 << 16):
                other.sendall(data)
                return
        for side in end, other:
            if side.fileno() != -1:
                selector.unregister(side).fileobj.close()


class Host:
    def __init__(self, path, url, **variables):
        self.dir, self.url, self.link = path, url, Link(url)
        self.client = Client(located(path, self.link.url))
        self.env = {"AUDITABLE_DIR": str(path), "AUDITABLE_STORE": self.link.url, "AUDITABLE_MODE": "sidecar"}
        self.env |= variables

    def start(self, code, *args):
        return support.start(code, *args, env=os.environ | self.env)

    def run(self, code, *args, exit=0):
        return support.finish(self.start(code, *args), exit)

    def cli(self, *args, exit=0):
        return support.cli(*args, exit=exit, env=os.environ | self.env)

    @property
    def id(self):
        return re.search('"id":"(.*?)"', (self.dir / "host.json").read_text())[1]

    @property
    def key(self):
        return execute(self.url, "select key from hosts where host_id = %s", [self.id])[0][0]

    def signal_sidecar(self, number=signal.SIGKILL):
        pid = int((self.dir / "writer.lock").read_text())
        os.kill(pid, number)
        return pid

    def vanish(self):
        """Cut its link, and make that some time ago."""
        self.link.is_up = False
        sessions = "select count(*) from pg_locks where locktype = 'advisory' and objid = %s"
        support.wait_until(lambda: execute(self.url, sessions, [int(self.id[:8], 16) >> 1 | 1]) == [(0,)])
        execute(self.url, "update hosts set seen_at = seen_at - interval '1 minute' where host_id = %s", [self.id])
        started = "select now() - pg_postmaster_start_time() > interval '5 s'"
        support.wait_until(lambda: execute(self.url, started)[0][0])

    def close(self):
        self.client.stop()
        self.link.close()

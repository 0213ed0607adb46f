"""A real PostgreSQL, started for the tests and the benchmarks in a directory of its own."""

import contextlib
import glob
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import types
from pathlib import Path

import psycopg

from auditable_ledger.postgres.connection import for_postgres

PASSWORD = "s3cret-of-the-tests"


def programs():
    """Where the server's programs are, or None. Debian keeps them off the PATH."""
    found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in reversed(found) if path), None)


class Server:
    """`url` is for an ordinary user who owns the database, as in production."""

    def __init__(self, *settings, parent=None):
        self._settings = [part for setting in settings for part in ("-c", setting)]
        self.home = Path(tempfile.mkdtemp(prefix="postgres-", dir=parent))
        self._as = {"cwd": self.home}
        if os.geteuid() == 0:  # which PostgreSQL refuses
            user = pwd.getpwnam("nobody")
            os.chown(self.home, user.pw_uid, user.pw_gid)
            self._as |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        # Bound but not listening, it lets the server have the port, and keeps it from all others until the end.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"postgresql://ledger:{PASSWORD}@127.0.0.1:{self.port}/ledger"
        self.superuser_url = f"postgresql://admin@/ledger?host={self.home}&port={self.port}"
        self._process, self._names = None, itertools.count()

    def __enter__(self):
        options = ["-U", "admin", "-E", "UTF8", "--no-locale", "--no-sync", "--auth-local=trust", "--auth-host=md5"]
        try:
            subprocess.run([programs() / "initdb", *options, "data"], check=True, capture_output=True, **self._as)
            self.start()
            with self._connect("postgres") as db:
                db.execute(f"set password_encryption = md5; create user ledger password '{PASSWORD}'")
                db.execute("create database ledger owner ledger")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        self._reserved.close()
        shutil.rmtree(self.home)

    def _connect(self, database):
        return psycopg.connect(self.superuser_url, dbname=database, autocommit=True)

    def start(self):
        command = [programs() / "postgres", "-D", "data", "-k", self.home, "-h", "127.0.0.1", "-p", str(self.port)]
        with open(self.home / "log", "ab") as log:
            self._process = subprocess.Popen([*command, *self._settings], stdout=log, stderr=log, **self._as)
        while True:
            assert self._process.poll() is None, (self.home / "log").read_text()
            with contextlib.suppress(psycopg.OperationalError):
                return self._connect("postgres").close()
            time.sleep(0.02)

    def crash(self):
        """Stop at once, with no checkpoint, so that the next start must recover from the WAL."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    @contextlib.contextmanager
    def schema(self):
        """The address of a new, empty place for a ledger."""
        name = f"tenant_{os.getpid()}_{next(self._names)}"
        execute(self.url, f"create schema {name}")
        try:
            yield f"{self.url}?options=-csearch_path%3D{name}"
        finally:
            execute(self.url, f"drop schema if exists {name} cascade")


def execute(url, sql, params=None):
    """As anyone with the password could."""
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(sql, params)
        return cursor.fetchall() if cursor.description else None


@contextlib.contextmanager
def intruder(url):
    """A connection that takes `?` for a parameter, and begins transactions, as SQLite's does."""
    same = {
        "begin": "begin isolation level repeatable read",
        "begin immediate": "begin; lock records in exclusive mode",
    }
    with psycopg.connect(url, autocommit=True, cursor_factory=psycopg.RawCursor) as db:
        yield types.SimpleNamespace(
            execute=lambda sql, params=None: db.execute(same.get(sql) or for_postgres(sql), params)
        )


def all_rows(url):
    with psycopg.connect(url, autocommit=True) as db:
        tables = db.execute("select tablename from pg_tables where schemaname = current_schema()").fetchall()
        rows = [row for (table,) in tables for row in db.execute(f"select * from {table}")]
    return "\n".join(str(value) for row in rows for value in row)

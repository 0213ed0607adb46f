"""What a host's directory may hold beside its fleet."""

import contextlib
import sqlite3

import pytest

from auditable_ledger.errors import Unavailable
from auditable_ledger.postgres.directory import located


def test_the_stub_that_an_earlier_migration_left_is_not_taken_for_a_ledger(tmp_path, postgres_url):
    directory = located(tmp_path, postgres_url)
    with contextlib.closing(sqlite3.connect(directory.database)) as db:
        db.executescript("PRAGMA page_size = 512; PRAGMA user_version = 4")
        assert not directory.holds_sqlite_ledger()
        db.executescript("CREATE TABLE records (seq)")
    with pytest.raises(Unavailable, match="holds a SQLite ledger"):
        directory.require_usable()

"""Hosts of a fleet that take turns in the test's own process, which is far quicker than a process for each."""

import contextlib
import os
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_sdk.testing import throwaway_ledger
from support import allow, stop_ledger
from support.postgres import execute


@contextlib.contextmanager
def host(name, store, **variables):
    with throwaway_ledger(Path(name), store=store) as ledger, pytest.MonkeyPatch.context() as patch:
        for variable, value in variables.items():
            patch.setenv(variable, value)
        yield ledger
        stop_ledger()  # while the variables are still set


def pay(invoice):
    """Returns whether the function ran."""
    ran = []
    audit.gate(policy=allow, key="pay/{invoice}", name="pay")(lambda invoice: ran.append(invoice))(invoice)
    return bool(ran)


def refusal():
    return str(pytest.raises(audit.LedgerUnavailable, pay, os.urandom(4).hex()).value)


def replica(url, name="replica"):
    """Copy the tables. The function that it returns puts them back, as a failover to a replica that lags would."""
    sql = "select tablename from pg_tables where schemaname = current_schema() and tablename not like '%_copy'"
    tables = [row[0] for row in execute(url, sql)]
    execute(url, ";".join(f"create table {table}_{name}_copy as table {table}" for table in tables))
    return lambda: execute(url, ";".join(f"delete from {t}; insert into {t} table {t}_{name}_copy" for t in tables))

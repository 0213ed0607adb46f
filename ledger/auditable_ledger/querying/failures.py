"""What PostgreSQL said of a query, as one of the ledger's errors, with a remedy and without the password."""

import re

import psycopg

from ..address import Address
from ..errors import Busy, LedgerError, QueryError, Unavailable
from . import ONE_SELECT, TABLES, TookTooLong


def explained(address: Address, error: Exception) -> LedgerError:
    said = address.without_password(" ".join(str(error).partition("\n")[0].split())).rstrip(".")
    state = getattr(error, "sqlstate", None) or ("08" if isinstance(error, psycopg.OperationalError) else "")
    if state == "25006" or "data-modifying" in said or "INTO is not allowed" in said:
        return QueryError(ONE_SELECT)
    if missing := re.fullmatch(r'relation "(.*)" does not exist', said):
        return QueryError(f"no such table: {missing[1]}. {TABLES}")
    if state == "42501":
        return Unavailable(f"{address} refuses: {said}. Grant its user SELECT on that table.")
    if state == "57014":
        return TookTooLong(f"the statement was stopped: {said}. Ask for less.")
    if state == "55P03":
        return Busy(f"{address} is locked by another connection. It may be erasing or recovering: try again.")
    if state in ("53200", "53400") or "out of memory" in said or "cannot allocate memory" in said:
        return QueryError(f"the statement needs too much memory or disk: {said}. Ask for less.")
    if state[:2] in ("08", "40", "53", "57") and state != "08P01":
        return Busy(f"{address} cannot be read for now: {said}. Check the server, and try again.")
    if state[:2] in ("58", "XX") or "ledger_version()" in said:
        return LedgerError(f"the ledger in {address} cannot be read: {said}. Try `auditable verify`.")
    if state[:2] == "42" and state != "42703":
        return QueryError(f"{said}. This ledger takes PostgreSQL's dialect.")
    return QueryError(said)

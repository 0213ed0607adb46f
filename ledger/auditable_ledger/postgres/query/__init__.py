"""Read-only SQL on PostgreSQL: `reader.py` is the way in."""

from ...errors import QueryError

ONE_SELECT = "the ledger is read-only: give one SELECT statement"
TABLES = "There are runs, steps, touches, dependencies, actions, reviews and records."


class TookTooLong(QueryError):
    """A statement was stopped at its time limit."""

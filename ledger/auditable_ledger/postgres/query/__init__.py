"""Read-only SQL on PostgreSQL: `reader.py` is the way in."""

from ...errors import QueryError


class TookTooLong(QueryError):
    """A statement was stopped at its time limit."""

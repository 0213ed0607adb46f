"""A ledger in PostgreSQL, which the sidecars of a fleet share."""

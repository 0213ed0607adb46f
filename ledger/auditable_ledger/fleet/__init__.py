"""What a sidecar does when it is one of several that append to a ledger in PostgreSQL."""

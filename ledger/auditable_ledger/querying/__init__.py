"""Read-only SQL on PostgreSQL: `reader.py` is the way in."""

"""A signed, hash-chained log of records in SQLite or PostgreSQL, and the process that writes it.

This package knows records and nothing of decorators or frameworks. Programs
use it through `auditable_sdk`; the stored format is public, these modules are not.
"""

"""The process's settings, and which ledger they select."""

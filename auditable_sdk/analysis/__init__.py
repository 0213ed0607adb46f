"""Questions about what the ledger holds."""

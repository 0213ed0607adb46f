"""Where records are kept. All of the ledger's SQL is in this package."""

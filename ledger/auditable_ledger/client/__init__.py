"""The agent's side of the ledger."""

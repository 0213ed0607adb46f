"""Values: how they are encoded for the ledger, decoded, digested, copied, compared and redacted."""

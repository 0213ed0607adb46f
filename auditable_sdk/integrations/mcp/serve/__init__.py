"""An MCP server for the nine-dimension auditor, and for questions to the ledger. It runs on SDK 1.x and 2.x."""

"""Turn calls into step records: spans, decorators, runs, resource names and sources."""

"""Turn calls into records: decorators, run context, resource names, values and redaction."""

"""The gate. Start with `call.py`, which is the whole of a gated call from top to bottom."""

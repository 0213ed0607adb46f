"""Judge consequential actions on live state, before and after they commit."""

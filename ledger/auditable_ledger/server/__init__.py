"""What the sidecar does whichever store it has: ingest, sequence, sign, answer and publish."""

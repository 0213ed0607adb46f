"""The transparency log: records, the Merkle tree, signed notes and the keys that may sign them. No I/O."""

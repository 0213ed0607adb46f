"""Merkle tree hashing and proofs, as RFC 6962 and RFC 9162 define them. No I/O.

Stored hashes are reached through one function: `nodes(level, index)` gives the
root of the complete subtree over leaves `index << level` up to `(index + 1) << level`.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

Nodes = Callable[[int, int], bytes]
Node = tuple[int, int, bytes]

EMPTY_ROOT = sha256().digest()


class BadProof(ValueError):
    """A proof does not lead to the root that it claims."""


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\x00" + data).digest()


def parent_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def _hashes(prefix: bytes, items: Iterable[bytes]) -> list[bytes]:
    """Copying a hash that has begun costs less than beginning one."""
    begun, found = sha256(prefix).copy, []
    for item in items:
        hasher = begun()
        hasher.update(item)
        found.append(hasher.digest())
    return found


def leaf_hashes(items: Iterable[bytes]) -> list[bytes]:
    return _hashes(b"\x00", items)


class Frontier:
    """The right edge of a growing tree: enough to append leaves and give the root."""

    def __init__(self, size: int = 0, peaks: Sequence[bytes] = ()) -> None:
        self.size = size
        self._peaks = list(peaks)

    @classmethod
    def load(cls, size: int, nodes: Nodes) -> "Frontier":
        levels = [level for level in reversed(range(size.bit_length())) if size >> level & 1]
        return cls(size, [nodes(level, (size >> level) - 1) for level in levels])

    def copy(self) -> "Frontier":
        return Frontier(self.size, self._peaks)

    def append(self, leaf: bytes) -> list[Node]:
        """Add a leaf hash. Returns the interior nodes that it completes."""
        completed = []
        level, index = 0, self.size
        while index & 1:
            leaf = parent_hash(self._peaks.pop(), leaf)
            level, index = level + 1, index >> 1
            completed.append((level, index, leaf))
        self._peaks.append(leaf)
        self.size += 1
        return completed

    def extend(self, leaves: Sequence[bytes], lowest: int = 1) -> list[Node]:
        """Like `append` for each, but a level at a time. Returns only the nodes from level `lowest` up."""
        completed: list[Node] = []
        row, level, index, peaks = list(leaves), 0, self.size, []
        while row:
            if index & 1:
                row.insert(0, self._peaks.pop())
            if len(row) & 1:
                peaks.append(row.pop())
            pairs = iter(row)
            row, level, index = _hashes(b"\x01", map(operator.add, pairs, pairs)), level + 1, index >> 1
            if level >= lowest:
                completed += [(level, position, node) for position, node in enumerate(row, index)]
        self._peaks += reversed(peaks)
        self.size += len(leaves)
        return completed

    def root(self) -> bytes:
        if not self._peaks:
            return EMPTY_ROOT
        root = self._peaks[-1]
        for peak in self._peaks[-2::-1]:
            root = parent_hash(peak, root)
        return root


def _split(count: int) -> int:
    """The largest power of two below `count`."""
    return 1 << (count - 1).bit_length() - 1


def _root_of(start: int, count: int, nodes: Nodes) -> bytes:
    if count & (count - 1) == 0:
        level = count.bit_length() - 1
        return nodes(level, start >> level)
    left = _split(count)
    return parent_hash(_root_of(start, left, nodes), _root_of(start + left, count - left, nodes))


def inclusion_proof(index: int, size: int, nodes: Nodes) -> list[bytes]:
    if not 0 <= index < size:
        raise ValueError(f"a tree of {size} leaves has no leaf {index}")
    downward, start = [], 0
    while size > 1:
        left = _split(size)
        if index - start < left:
            downward.append(_root_of(start + left, size - left, nodes))
            size = left
        else:
            downward.append(_root_of(start, left, nodes))
            start, size = start + left, size - left
    return downward[::-1]


def consistency_proof(old: int, size: int, nodes: Nodes) -> list[bytes]:
    if not 0 < old <= size:
        raise ValueError(f"a tree of {size} leaves does not extend one of {old}")
    downward, start = [], 0
    while old - start != size:
        left = _split(size)
        if old - start <= left:
            downward.append(_root_of(start + left, size - left, nodes))
            size = left
        else:
            downward.append(_root_of(start, left, nodes))
            start, size = start + left, size - left
    if start:
        downward.append(_root_of(start, size, nodes))
    return downward[::-1]


def _climb(index: int, last: int, seed: bytes, proof: Sequence[bytes]) -> tuple[bytes, bytes]:
    """Fold a proof into `seed`. Returns the root, and the root that left siblings alone give."""
    root = left_only = seed
    for sibling in proof:
        if last == 0:
            raise BadProof("the proof is too long")
        if index & 1 or index == last:
            root, left_only = parent_hash(sibling, root), parent_hash(sibling, left_only)
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            root = parent_hash(root, sibling)
        index, last = index >> 1, last >> 1
    if last:
        raise BadProof("the proof is too short")
    return root, left_only


def verify_inclusion(index: int, size: int, leaf: bytes, proof: Sequence[bytes], root: bytes) -> None:
    if not 0 <= index < size or len(leaf) != len(EMPTY_ROOT):
        raise BadProof("the leaf cannot be in a tree of this size")
    if _climb(index, size - 1, leaf, proof)[0] != root:
        raise BadProof("the proof leads to another root")


def verify_consistency(old: int, size: int, old_root: bytes, root: bytes, proof: Sequence[bytes]) -> None:
    if not 0 < old <= size:
        raise BadProof(f"a tree of {size} leaves does not extend one of {old}")
    if old == size:
        if proof or old_root != root:
            raise BadProof("trees of one size need equal roots and no proof")
        return
    if not proof:
        raise BadProof("the proof is empty")
    seed, *rest = [old_root, *proof] if old & (old - 1) == 0 else proof
    index, last = old - 1, size - 1
    while index & 1:
        index, last = index >> 1, last >> 1
    if _climb(index, last, seed, rest) != (root, old_root):
        raise BadProof("the proof leads to other roots")

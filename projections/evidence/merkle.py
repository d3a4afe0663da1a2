"""The Merkle tree of RFC 9162, section 2.1, with SHA-256."""

from collections.abc import Sequence
from hashlib import sha256

HASH_BYTES = 32


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\0" + leaf).digest()


def _node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


class Tree:
    """A tree that only grows. It keeps the hash of every complete subtree: 64 bytes a leaf."""

    def __init__(self) -> None:
        self.size = 0
        self._levels = [bytearray() for _ in range(64)]

    def append(self, leaf: bytes) -> None:
        node, level, index = leaf_hash(leaf), 0, self.size
        self._levels[0] += node
        while index % 2:
            node = _node_hash(self._node(level, index - 1), node)
            level, index = level + 1, index // 2
            self._levels[level] += node
        self.size += 1

    def root(self) -> bytes:
        return self._hash(0, self.size) if self.size else sha256().digest()

    def path(self, index: int) -> list[bytes]:
        """The inclusion proof of a leaf, from its sibling upwards."""
        siblings, start, stop = [], 0, self.size
        while stop - start > 1:
            split = _split(start, stop)
            if index < split:
                siblings.append(self._hash(split, stop))
                stop = split
            else:
                siblings.append(self._hash(start, split))
                start = split
        return siblings[::-1]

    def _hash(self, start: int, stop: int) -> bytes:
        width = stop - start
        if width.bit_count() == 1:
            return self._node(width.bit_length() - 1, start // width)
        split = _split(start, stop)
        return _node_hash(self._hash(start, split), self._hash(split, stop))

    def _node(self, level: int, index: int) -> bytes:
        return bytes(self._levels[level][index * HASH_BYTES : (index + 1) * HASH_BYTES])


def _split(start: int, stop: int) -> int:
    """Where the right subtree begins: after the largest power of two that leaves it a leaf."""
    return start + (1 << ((stop - start - 1).bit_length() - 1))


def is_included(leaf: bytes, index: int, path: Sequence[bytes], size: int, root: bytes) -> bool:
    """Whether `path` proves that the leaf is in the tree, by the check of section 2.1.3.2."""
    if not 0 <= index < size:
        return False
    node, last = leaf_hash(leaf), size - 1
    for sibling in path:
        if last == 0 or len(sibling) != HASH_BYTES:
            return False
        if index % 2 or index == last:
            node = _node_hash(sibling, node)
            while index and index % 2 == 0:  # the levels at which it had no sibling
                index, last = index // 2, last // 2
        else:
            node = _node_hash(node, sibling)
        index, last = index // 2, last // 2
    return last == 0 and node == root

"""Per-block xxh3 checksums. They detect corruption, not tampering."""

from collections.abc import Iterable
from typing import Any

from xxhash import xxh3_64

# Part of format 1.
BLOCK_BYTES = 4 << 20
HASH_STEP_BYTES = 1 << 20
"""A read of this size is still in the CPU core's cache when it is hashed."""


def compute_checksum(data: Any) -> str:
    # Before xxhash 4, the one-shot functions hold the GIL.
    return xxh3_64(data).hexdigest()


def create_hasher() -> xxh3_64:
    """Return an incremental hasher whose `hexdigest` equals `compute_checksum` of its input."""
    return xxh3_64()


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def get_block_range(index: int, size: int) -> tuple[int, int]:
    return index * BLOCK_BYTES, min((index + 1) * BLOCK_BYTES, size)


def compute_content_digest(checksums: Iterable[str]) -> str:
    return compute_checksum("".join(checksums).encode())

"""Random access to the parts of shards, through a bounded cache of verified checksum blocks."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from shardkit.shards.checksums import BLOCK_BYTES, count_blocks
from shardkit.shards.reader.shard_reader import ShardReader

MAX_BLOCKS = 128
_MAX_READ_AHEAD_BLOCKS = 16
_READ_AHEAD_DIVISOR = 4
"""Read-ahead is at most this fraction of the preceding sequential run, which bounds its waste."""

BlockKey = tuple[str, int]
"""A part's name and a block index."""


class BlockCache:
    """A `FileSource` that returns only bytes that matched their checksums. It is thread-safe."""

    def __init__(self, reader: ShardReader) -> None:
        self.read_byte_count = 0
        self._reader = reader
        self._blocks: OrderedDict[BlockKey, Future[memoryview]] = OrderedDict()
        self._run_lengths: dict[BlockKey, int] = {}
        """For each requested block, the count of consecutive requested blocks that end with it."""
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_MAX_READ_AHEAD_BLOCKS)

    def get_cached_path(self, name: str) -> None:
        """Return None, so that no reader bypasses the checksums."""

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        stop_index = count_blocks(offset + length)
        for index in range(offset // BLOCK_BYTES, stop_index):
            block = self._request_block(name, index, stop_index).result()
            start = offset - index * BLOCK_BYTES
            yield block[max(start, 0) : start + length]  # type: ignore[misc]

    def _request_block(self, name: str, index: int, stop_index: int) -> Future[memoryview]:
        """Start to read block `index` and its successors. The caller needs `index:stop_index`."""
        with self._lock:
            run_length = self._run_lengths.get((name, index - 1), 0) + 1
            if self._run_lengths.get((name, index)) != run_length:
                self._run_lengths[name, index] = run_length
                # The parts that are read in turn must not evict each other's read-ahead.
                part_count = len({name, *(part_name for part_name, _ in self._blocks)})
                read_ahead_count = min(
                    max(run_length // _READ_AHEAD_DIVISOR, stop_index - index - 1),
                    _MAX_READ_AHEAD_BLOCKS,
                    MAX_BLOCKS // (2 * part_count),
                    count_blocks(self._reader.manifest.files[name].size) - index - 1,
                )
                for next_index in range(index, index + read_ahead_count + 1):
                    self._submit_block(name, next_index)
            return self._submit_block(name, index)

    def _submit_block(self, name: str, index: int) -> Future[memoryview]:
        key = (name, index)
        if key not in self._blocks:
            size = min(BLOCK_BYTES, self._reader.manifest.files[name].size - index * BLOCK_BYTES)
            buffer = np.empty(size, np.uint8).data
            part = self._reader.open(name)
            self._blocks[key] = self._pool.submit(part.stream_block, index, buffer, True, size)
            self.read_byte_count += size
            if len(self._blocks) > MAX_BLOCKS:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(key)
        return self._blocks[key]

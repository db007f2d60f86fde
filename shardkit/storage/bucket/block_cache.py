"""An in-memory cache for reads of tensor slices, which are small, unordered and overlapping."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

CACHE_BLOCK_BYTES = 4 << 20
MAX_CACHED_BLOCKS = 128
_THREAD_COUNT = 32
_BLOCKS_IN_FLIGHT_PER_READ = 8

RangeReader = Callable[[str, int, int], memoryview]
"""Takes a file name, an offset and a length, which may extend beyond the end of the file."""


class BlockCache:
    """Keeps the most recently used blocks. Concurrent reads of a block share one request."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[str, int], Future[memoryview]] = OrderedDict()
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(_THREAD_COUNT)

    def stream(self, read: RangeReader, name: str, start: int, stop: int) -> Iterator[memoryview]:
        """Yield bytes `start:stop` of the file, in order."""
        offsets = range(start - start % CACHE_BLOCK_BYTES, stop, CACHE_BLOCK_BYTES)
        pending: deque[Future[memoryview]] = deque()
        for index, offset in enumerate(offsets):
            for next_offset in offsets[index + len(pending) : index + _BLOCKS_IN_FLIGHT_PER_READ]:
                pending.append(self._request_block(read, name, next_offset))
            yield pending.popleft().result()[max(start - offset, 0) : stop - offset]

    def _request_block(self, read: RangeReader, name: str, offset: int) -> Future[memoryview]:
        with self._lock:
            future = self._blocks.pop((name, offset), None)
            if future is None or (future.done() and future.exception()):
                future = self._executor.submit(read, name, offset, CACHE_BLOCK_BYTES)
            self._blocks[name, offset] = future
            if len(self._blocks) > MAX_CACHED_BLOCKS:
                self._blocks.popitem(last=False)
            return future

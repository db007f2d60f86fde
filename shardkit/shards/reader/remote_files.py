"""Parts that are not on this machine."""

import mmap
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

from shardkit.errors import ShardkitError, wrap_errors
from shardkit.shards.checksums import BLOCK_BYTES, get_block_range
from shardkit.shards.manifest import FileRecord
from shardkit.shards.reader.shard_reader import BlockReader, PrefetchJob, ShardFile
from shardkit.storage.bucket.storage import BucketStorage
from shardkit.storage.remote import RemoteStorage
from shardkit.tensors.safetensors_header import TensorInfo
from shardkit.utils.page_cache import allocate_aligned_buffer

REQUEST_BYTES = 2 * BLOCK_BYTES


class RemotePart[Remote: RemoteStorage](ShardFile):
    def __init__(
        self, name: str, record: FileRecord, tensors: dict[str, TensorInfo], storage: Remote
    ) -> None:
        super().__init__(name, record, tensors)
        self.storage = storage

    def read_into(self, buffer: memoryview, offset: int) -> None:
        position = 0
        for data in self.storage.stream(self.name, offset, len(buffer)):
            _copy_bytes(buffer[position:], data)
            position += len(data)


class HubPart(RemotePart[RemoteStorage]):
    """A load downloads this part to the Hub cache, and transfers other parts meanwhile."""

    def __init__(
        self,
        name: str,
        record: FileRecord,
        tensors: dict[str, TensorInfo],
        storage: RemoteStorage,
        open_downloaded: Callable[[], ShardFile],
    ) -> None:
        super().__init__(name, record, tensors, storage)
        self._open_downloaded = open_downloaded

    def iter_prefetch_jobs(self) -> Iterator[PrefetchJob]:
        yield PrefetchJob(0, partial(self.storage.fetch_file, self.name))

    def wait_until_readable(self) -> BlockReader:
        # If a prefetch job is downloading the file, this waits for its lock in the cache.
        self.storage.fetch_file(self.name)
        return self._open_downloaded()


class PartDownload:
    """Downloads a part into anonymous memory, each range once and on any thread."""

    def __init__(self, storage: BucketStorage, name: str, size: int) -> None:
        self._storage = storage
        self._name = name
        self._size = size
        # A page takes memory only after it is written.
        with wrap_errors(f"Cannot allocate memory for {name}", OSError, ValueError):
            self.memory = cast(mmap.mmap, allocate_aligned_buffer(size).obj)
        self._locks = {start: threading.Lock() for start in range(0, size, REQUEST_BYTES)}
        self._finished_offsets: set[int] = set()
        self._error: ShardkitError | None = None

    def iter_jobs(self) -> Iterator[PrefetchJob]:
        for start in self._locks:
            yield PrefetchJob(min(REQUEST_BYTES, self._size - start), partial(self.fetch, start))

    def fetch(self, offset: int) -> None:
        """Return when the byte at `offset` is in `memory`."""
        start = offset - offset % REQUEST_BYTES
        with self._locks[start]:
            if start in self._finished_offsets:
                return
            if self._error:  # Its retries are exhausted, so do not wait for more.
                raise self._error
            target = memoryview(self.memory)[start : start + REQUEST_BYTES]
            try:
                _download_range(self._storage, self._name, start, target)
            except ShardkitError as error:
                self._error = error
                raise
            self._finished_offsets.add(start)

    def count_downloaded_bytes(self) -> int:
        return min(len(self._finished_offsets) * REQUEST_BYTES, self._size)

    @property
    def has_failed(self) -> bool:
        return self._error is not None


class BucketPart(RemotePart[BucketStorage]):
    """It never reaches the disk. After `start_download`, each block can be streamed only once."""

    download: PartDownload | None = None

    def start_download(self) -> PartDownload:
        self.download = self.download or PartDownload(self.storage, self.name, self.size)
        return self.download

    def iter_prefetch_jobs(self) -> Iterator[PrefetchJob]:
        return self.start_download().iter_jobs()

    def stream_block(self, index: int, buffer: memoryview, verify: bool, step: int) -> memoryview:
        start, stop = get_block_range(index, self.size)
        block = buffer[: stop - start]
        if self.download:
            self.download.fetch(start)
            _copy_bytes(block, memoryview(self.download.memory)[start:stop])
            self.download.memory.madvise(mmap.MADV_DONTNEED, start, stop - start)
        else:
            _download_range(self.storage, self.name, start, block)
        if verify:
            self.check_block(index, block)
        return block


def _download_range(storage: BucketStorage, name: str, offset: int, target: memoryview) -> None:
    data = storage.read_view(name, offset, len(target))
    if len(data) < len(target):
        raise ShardkitError(f"{name} in {storage.uri} is truncated. Copy or push it again.")
    _copy_bytes(target, data)


def _copy_bytes(target: memoryview, data: bytes | memoryview) -> None:
    import numpy as np  # Commands that read no weights start faster without it.

    # Unlike an assignment to a memoryview, this releases the GIL.
    np.copyto(np.frombuffer(target, np.uint8, len(data)), np.frombuffer(data, np.uint8))

"""Prefetching weights: from a disk to the page cache, from the Hub to its cache, and from a bucket
to host memory.

Errors are ignored here. The code that reads the files afterward reports them.
"""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from shardkit.errors import ShardkitError
from shardkit.shards.checksums import BLOCK_BYTES
from shardkit.shards.manifest import SHARED_DIRECTORY, get_rank_directory
from shardkit.shards.reader.remote_files import BucketPart, PartDownload, RemotePart
from shardkit.shards.reader.resolver import find_shards, get_tp_directory
from shardkit.shards.reader.shard_reader import (
    PREFETCH_RANGE_BYTES,
    BlockReader,
    PrefetchJob,
    iter_blocks,
)
from shardkit.storage.base import Storage
from shardkit.storage.bucket.storage import BucketStorage, import_client
from shardkit.storage.bucket.url import is_bucket_url
from shardkit.storage.registry import Location, is_hub_id, open_storage
from shardkit.utils.memory import get_host_memory
from shardkit.utils.page_cache import is_cached, prefetch_range
from shardkit.utils.thread_pool import get_local_world_size

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FILE_THREAD_COUNT = 4
# One connection to S3 delivers less than 100 MB/s.
_BUCKET_THREAD_COUNT = 32
_BUCKET_DISTANCE_BYTES = 512 << 20
# The share of the host's free memory that its ranks may fill before their memory check.
_EARLY_MEMORY_FRACTION = 1 / 8


class Prefetcher:
    """Runs jobs in order on background threads, at most `distance_bytes` ahead of the reader.

    A path in `jobs` stands for loading that file into the page cache. `jobs` may be a slow
    generator, so it is started on a background thread. All are daemon threads, because a download
    that is no longer needed must not delay the process's exit.
    """

    def __init__(
        self,
        jobs: Iterable[PrefetchJob | Path],
        *,
        thread_count: int = _FILE_THREAD_COUNT,
        distance_bytes: float = math.inf,
    ) -> None:
        self.downloads: dict[str, PartDownload] = {}
        """The parts that the jobs download to memory, by name, for `hand_over`."""
        self._jobs = _expand_paths(jobs)
        self._jobs_lock = threading.Lock()
        self._allowed_bytes = 0.0
        self._queue: deque[Callable[[], object]] = deque()
        self._condition = threading.Condition()
        self._max_thread_count = thread_count
        self._thread_count = 0
        self._is_stopped = False
        self._submit(partial(self.advance, distance_bytes))

    def advance(self, byte_count: float) -> None:
        """Record that the reader has consumed `byte_count` bytes, and start more jobs."""
        with self._jobs_lock:
            self._allowed_bytes += byte_count
            while self._allowed_bytes > 0 and not self._is_stopped:
                if (job := next(self._jobs, None)) is None:
                    return
                self._allowed_bytes -= job.byte_count
                if job.run:
                    self._submit(job.run)

    def stop(self) -> None:
        with self._condition:
            self._is_stopped = True
            self._queue.clear()

    def wait(self) -> None:
        """Wait until no job is running or queued."""
        with self._condition:
            self._condition.wait_for(lambda: self._thread_count == 0)

    def count_downloaded_bytes(self, parts: Sequence[BlockReader]) -> int:
        """Return how many bytes of `parts` are in memory already."""
        downloads = filter(None, (self.downloads.get(part.name) for part in parts))
        return sum(download.count_downloaded_bytes() for download in downloads)

    def hand_over(self, parts: Sequence[BlockReader]) -> None:
        """Stop, and give `parts` what has been downloaded for them."""
        self.stop()
        for part in parts:
            # A part's name contains the digest of its content.
            download = self.downloads.get(part.name)
            if isinstance(part, BucketPart) and download and not download.has_failed:
                part.download = download
        self.downloads.clear()
        # The caller would repeat the disk reads in progress. Downloads have their own locks.
        if not any(isinstance(part, RemotePart) for part in parts):
            self.wait()

    def _submit(self, run: Callable[[], object]) -> None:
        with self._condition:
            if self._is_stopped:
                return
            self._queue.append(run)
            if self._thread_count < self._max_thread_count:
                self._thread_count += 1
                threading.Thread(target=self._run_queue, daemon=True).start()

    def _run_queue(self) -> None:
        while True:
            with self._condition:
                if not self._queue:
                    self._thread_count -= 1
                    self._condition.notify_all()
                    return
                run = self._queue.popleft()
            with suppress(Exception):
                run()


def _expand_paths(jobs: Iterable[PrefetchJob | Path]) -> Iterator[PrefetchJob]:
    for job in jobs:
        if isinstance(job, PrefetchJob):
            yield job
            continue
        size = job.stat().st_size
        for start in range(0, size, PREFETCH_RANGE_BYTES):
            length = min(PREFETCH_RANGE_BYTES, size - start)
            yield PrefetchJob(length, partial(_prefetch_path_range, job, start, length))


def _prefetch_path_range(path: Path, start: int, length: int) -> None:
    with open(path, "rb") as file:
        if not is_cached(file.fileno(), start + length - 1):
            prefetch_range(file.fileno(), start, length)


@contextmanager
def prefetch_blocks(
    parts: Sequence[BlockReader], raise_if_cancelled: Callable[[], None], *, disk_thread_count: int
) -> Iterator[Iterator[tuple[BlockReader, int]]]:
    """Yield an iterator over the blocks of `parts`, which are prefetched ahead of it.

    Readers that each wait for one block leave the disk partly idle, so `disk_thread_count` threads
    prefetch local files. If it is 0, only remote parts are prefetched.
    """
    remote_parts = [part for part in parts if isinstance(part, RemotePart)]
    prefetched_parts = remote_parts or (parts if disk_thread_count else [])
    thread_count = _FILE_THREAD_COUNT if remote_parts else disk_thread_count
    # Limit the distance, or a small page cache would evict ranges before they are used.
    distance_bytes = 2 * thread_count * PREFETCH_RANGE_BYTES
    if any(isinstance(part, BucketPart) for part in parts):
        thread_count = _BUCKET_THREAD_COUNT
        distance_bytes = _BUCKET_DISTANCE_BYTES
    jobs = chain.from_iterable([part.iter_prefetch_jobs() for part in prefetched_parts])
    prefetcher = Prefetcher(jobs, thread_count=thread_count, distance_bytes=distance_bytes)

    def iter_blocks_and_advance() -> Iterator[tuple[BlockReader, int]]:
        readers = (part.wait_until_readable() for part in parts)
        for part, index in iter_blocks(readers, raise_if_cancelled):
            prefetcher.advance(min(BLOCK_BYTES, part.size - index * BLOCK_BYTES))
            yield part, index

    try:
        yield iter_blocks_and_advance()
    finally:
        prefetcher.stop()
        if not remote_parts:  # The jobs use the files' descriptors, which the caller may close.
            prefetcher.wait()


@contextmanager
def prefetch_rank_files(
    location: Location, group: "ProcessGroup | None", *, revision: str | None = None
) -> Iterator[Prefetcher]:
    """Prefetch the files that this rank is likely to load, for the duration of the block."""
    prefetcher = Prefetcher([])
    with suppress(AttributeError, TypeError, ValueError, ShardkitError):  # The load reports these.
        prefetcher = _start_rank_prefetcher(location, revision, *_guess_rank(group))
    try:
        yield prefetcher
    finally:
        prefetcher.stop()


def _guess_rank(group: "ProcessGroup | None") -> tuple[int, int]:
    """Return the rank and the world size, without importing torch."""
    distributed = sys.modules.get("torch.distributed")
    if group is None and distributed and distributed.is_initialized():
        group = distributed.group.WORLD
    if group is None:
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return group.rank(), group.size()


def _start_rank_prefetcher(
    location: Location, revision: str | None, rank: int, tp: int
) -> Prefetcher:
    """Libraries are imported on this thread, because two threads that import one can fail."""
    if is_hub_id(location):
        from shardkit.storage.hub.repository import HubRepository

        open_repository = partial(HubRepository, os.fspath(location), revision)
        return Prefetcher(_iter_remote_jobs(open_repository, rank, tp, {}))
    if not is_bucket_url(location):
        return Prefetcher(_iter_local_paths(Path(location).expanduser(), rank, tp))
    import_client()
    import_module("numpy")
    downloads: dict[str, PartDownload] = {}
    free_bytes = get_host_memory().free_bytes / get_local_world_size()
    prefetcher = Prefetcher(
        _iter_remote_jobs(partial(open_storage, location, revision), rank, tp, downloads),
        thread_count=_BUCKET_THREAD_COUNT,
        distance_bytes=free_bytes * _EARLY_MEMORY_FRACTION,
    )
    prefetcher.downloads = downloads
    return prefetcher


def _iter_local_paths(root: Path, rank: int, tp: int) -> Iterator[Path]:
    for directory in (root, root / get_tp_directory(tp)):
        yield from sorted(filter(Path.is_file, (directory / get_rank_directory(rank)).glob("*")))


def _iter_remote_jobs(
    open_root: Callable[[], Storage], rank: int, tp: int, downloads: dict[str, PartDownload]
) -> Iterator[PrefetchJob]:
    """Yield the jobs for the parts of `rank`, and add those in a bucket to `downloads`."""
    shards = find_shards(open_root(), lambda _: tp)
    if not (shards and shards.repository and shards.reader.manifest.tp == tp):
        return
    storage = shards.repository
    manifest = shards.reader.manifest
    for directory in (get_rank_directory(rank), SHARED_DIRECTORY):
        for name in manifest.list_parts(directory):
            if isinstance(storage, BucketStorage):
                download = PartDownload(storage, name, manifest.files[name].size)
                downloads[name] = download
                yield from download.iter_jobs()
            else:
                yield PrefetchJob(0, partial(storage.fetch_file, name))

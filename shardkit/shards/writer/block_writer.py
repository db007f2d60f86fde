"""Writing parts block by block on threads, with one block of memory per thread."""

import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np

from shardkit.errors import wrap_errors
from shardkit.shards.block_order import (
    order_blocks_by_tensor,
    order_ranges_by_request,
    split_at_blocks,
)
from shardkit.shards.checksums import BLOCK_BYTES, compute_checksum, count_blocks, get_block_range
from shardkit.shards.manifest import FileRecord
from shardkit.shards.writer.part_files import PartFilePool
from shardkit.shards.writer.staging import Staging, sync_path
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from shardkit.utils.page_cache import allocate_aligned_buffer
from shardkit.utils.thread_pool import ProgressCallback, get_cores_per_rank, run_in_threads

MAX_THREADS = 16
_Job = Callable[[np.ndarray], int]
"""A job takes the thread's buffer and returns the number of bytes that it wrote."""


class _PartWriter:
    """Writes one part's ranges, in any order and from any thread, and marks it finished."""

    def __init__(self, part: SafetensorsLayout, staging: Staging, pool: PartFilePool) -> None:
        self.part = part
        self.record: FileRecord | None = None
        self._staging = staging
        self._pool = pool
        self._path = staging.create_file(part.stem)
        self._lock = threading.Lock()
        self._written_bytes = [0] * count_blocks(part.size)
        self._checksums = [""] * count_blocks(part.size)
        self._pending_count = count_blocks(part.size)

    def write_range(self, start: int, stop: int, buffer: np.ndarray) -> int:
        """Write bytes `start:stop`, which lie within one block, and return the byte count."""
        buffer = buffer[: stop - start]
        index = start // BLOCK_BYTES
        block_start, block_stop = get_block_range(index, self.part.size)
        block_length = block_stop - block_start
        self.part.fill(start, buffer)
        with self._pool.open_file(self._path) as file:
            if len(buffer) == block_length:
                self._checksums[index] = compute_checksum(buffer)
                file.write_block(buffer.data, start)
            else:
                file.write_buffered(buffer.data, start)
                with self._lock:
                    self._written_bytes[index] += len(buffer)
                    if self._written_bytes[index] < block_length:
                        return len(buffer)
                self._checksums[index] = compute_checksum(file.read(block_start, block_length))
                file.start_write_back(block_start, block_length)
        self.resolve_dependency()
        return len(buffer)

    def add_dependency(self) -> None:
        """Require one more call of `resolve_dependency` before the part is marked finished."""
        self._pending_count += 1

    def resolve_dependency(self) -> None:
        with self._lock:
            self._pending_count -= 1
            if self._pending_count:
                return
        self._pool.close_file(self._path)
        self.record = FileRecord(size=self.part.size, checksums=tuple(self._checksums))
        self._staging.mark_finished(self.part.stem, self.record)


def write_parts(
    parts: Sequence[SafetensorsLayout],
    staging: Staging,
    progress: ProgressCallback | None,
    reserved_bytes: int,
    download_buffer: DownloadBuffer | None = None,
) -> dict[str, FileRecord]:
    """Stage each part that is not yet finished, and return the records of all parts by stem.

    `reserved_bytes` is the additional disk space that the caller needs. A part that is read through
    `download_buffer` is marked finished only after its source files match their SHA-256.
    """
    records = {
        part.stem: record
        for part in parts
        if (record := staging.get_finished_record(part.stem, part.size))
    }
    pool = PartFilePool()
    writers = [_PartWriter(part, staging, pool) for part in parts if part.stem not in records]
    total_bytes = sum(writer.part.size for writer in writers)
    staging.check_space(
        total_bytes + reserved_bytes + (download_buffer.disk_bytes if download_buffer else 0)
    )

    def run_jobs(jobs: Iterator[_Job]) -> None:
        buffer = np.frombuffer(allocate_aligned_buffer(BLOCK_BYTES), np.uint8)
        for job in jobs:
            if (length := job(buffer)) and progress:
                progress(length, total_bytes)

    jobs = (
        _plan_streamed_jobs(writers, download_buffer)
        if download_buffer and download_buffer.disk_bytes
        else _plan_local_jobs(writers)
    )
    with closing(pool):
        run_in_threads(jobs, run_jobs, min(MAX_THREADS, 2 * get_cores_per_rank()))
    records |= {writer.part.stem: writer.record for writer in writers if writer.record}
    return {part.stem: records[part.stem] for part in parts}


def _plan_local_jobs(writers: Sequence[_PartWriter]) -> Iterator[_Job]:
    blocks = order_blocks_by_tensor(
        (writer, writer.part.offsets, writer.part.slices) for writer in writers
    )
    for writer, index in blocks:
        yield partial(writer.write_range, *get_block_range(index, writer.part.size))


def _plan_streamed_jobs(
    writers: Sequence[_PartWriter], download_buffer: DownloadBuffer
) -> list[_Job]:
    """Return the jobs in download order.

    A block whose tensors are far apart in the source is written as several ranges, so that
    `download_buffer` does not have to keep the first tensor until the last one arrives.
    """

    def await_verification(writer: _PartWriter, request_index: int, _: np.ndarray) -> int:
        download_buffer.wait_for_request(request_index)
        writer.resolve_dependency()
        return 0

    download_buffer.start(tensor_slice for writer in writers for tensor_slice in writer.part.slices)
    ranges = [
        (-1, writer, *byte_range)
        for writer in writers
        for byte_range in split_at_blocks(0, len(writer.part.header))
    ]
    ranges += order_ranges_by_request(
        ((writer, writer.part.offsets, writer.part.slices) for writer in writers), download_buffer
    )
    jobs = [
        (request_index, partial(writer.write_range, start, stop))
        for request_index, writer, start, stop in ranges
    ]
    for writer in writers:
        for request_index in download_buffer.find_verifying_requests(writer.part.slices):
            writer.add_dependency()
            jobs.append((request_index, partial(await_verification, writer, request_index)))
    return [job for _, job in sorted(jobs, key=itemgetter(0))]


def copy_file(source: Path, target: Path) -> FileRecord:
    with wrap_errors(f"Cannot read {source.name}", OSError):
        source_file = source.open("rb")
    with source_file, target.open("wb") as target_file:
        shutil.copyfileobj(source_file, target_file)
    sync_path(target)
    return compute_file_record(target)


def compute_file_record(path: Path) -> FileRecord:
    with path.open("rb") as file:
        checksums = tuple(map(compute_checksum, iter(partial(file.read, BLOCK_BYTES), b"")))
        return FileRecord(size=file.tell(), checksums=checksums)

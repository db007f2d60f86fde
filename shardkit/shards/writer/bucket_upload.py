"""Uploading parts while they are computed, with no local file.

A part's final name contains the digest of its content, so it is uploaded under a temporary name and
then copied within the server. Threads compute blocks concurrently and append them in order. Memory
use is one block per thread and a few upload chunks per unfinished part.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from shardkit.errors import ShardkitError
from shardkit.shards.block_order import order_sequential_blocks
from shardkit.shards.checksums import BLOCK_BYTES, compute_checksum
from shardkit.shards.manifest import FileRecord
from shardkit.shards.reader.shard_reader import BlockReader
from shardkit.shards.reader.virtual_file import create_virtual_part
from shardkit.shards.writer.bucket_staging import BucketStaging
from shardkit.shards.writer.commit import get_staged_name
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from shardkit.utils.page_cache import allocate_aligned_buffer
from shardkit.utils.thread_pool import ProgressCallback, run_in_threads

_THREAD_COUNT = 16

NameFormatter = Callable[[str, FileRecord], str]
"""Returns the final name of a file from its reader's name and its record."""


class _FileUpload:
    def __init__(self, staging: BucketStaging) -> None:
        self.name = staging.create_upload_name()
        self.writer = staging.client.start_upload(self.name)
        self.checksums: list[str] = []
        """The checksums of the blocks that have been appended."""
        self.byte_count = 0


class _Uploader:
    def __init__(
        self,
        staging: BucketStaging,
        format_name: NameFormatter,
        report_progress: Callable[[int], object],
    ) -> None:
        self.records: dict[str, FileRecord] = {}
        self._staging = staging
        self._format_name = format_name
        self._report_progress = report_progress
        self._uploads: dict[BlockReader, _FileUpload] = {}
        self._condition = threading.Condition()
        self._has_failed = False

    def upload_blocks(self, blocks: Iterator[tuple[BlockReader, int]]) -> None:
        """Run on each thread."""
        buffer = allocate_aligned_buffer(BLOCK_BYTES)
        try:
            for file, index in blocks:
                self._append_block(file, index, file.stream_block(index, buffer, True, BLOCK_BYTES))
        except BaseException:
            with self._condition:
                self._has_failed = True
                self._condition.notify_all()
            raise

    def _append_block(self, file: BlockReader, index: int, block: memoryview) -> None:
        checksum = compute_checksum(block)
        with self._condition:
            if file not in self._uploads:
                self._uploads[file] = _FileUpload(self._staging)
            upload = self._uploads[file]
            self._condition.wait_for(lambda: self._has_failed or len(upload.checksums) == index)
            if self._has_failed:
                return
        upload.writer.write(block)
        upload.byte_count += len(block)
        is_last_block = upload.byte_count == file.size
        with self._condition:
            upload.checksums.append(checksum)
            self._condition.notify_all()
        if is_last_block:
            del self._uploads[file]
            upload.writer.finish()
            record = FileRecord(size=file.size, checksums=tuple(upload.checksums))
            name = self._format_name(file.name, record)
            self._staging.move_upload(upload.name, name, record)
            self.records[name] = record
        self._report_progress(len(block))

    def discard_unfinished_uploads(self) -> None:
        """obstore cannot abort a multipart upload, whose chunks would be billed indefinitely."""
        with suppress(ShardkitError):
            for upload in self._uploads.values():
                upload.writer.finish()
                self._staging.client.delete([upload.name])


def upload_files(
    files: Sequence[BlockReader],
    blocks: Iterable[tuple[BlockReader, int]],
    staging: BucketStaging,
    format_name: NameFormatter,
    progress: ProgressCallback | None,
) -> dict[str, FileRecord]:
    """Upload `blocks`, which has each file's blocks in order, and return records by final name."""
    total_bytes = sum(file.size for file in files)
    uploader = _Uploader(
        staging, format_name, lambda size: progress and progress(size, total_bytes)
    )
    try:
        run_in_threads(blocks, uploader.upload_blocks, _THREAD_COUNT)
    finally:
        uploader.discard_unfinished_uploads()
    return uploader.records


def upload_parts(
    parts: Sequence[SafetensorsLayout],
    staging: BucketStaging,
    format_name: NameFormatter,
    progress: ProgressCallback | None,
    download_buffer: DownloadBuffer | None = None,
) -> dict[str, FileRecord]:
    """Upload each part that is not yet finished, and return the records of all parts by stem.

    A part that is read through `download_buffer` is finished only after its source files match
    their SHA-256.
    """
    records = _key_by_stem(staging.list_finished_uploads())
    pending_parts = {part.stem: part for part in parts if part.stem not in records}
    files = {stem: create_virtual_part(part) for stem, part in pending_parts.items()}
    if download_buffer:
        download_buffer.start(each for part in pending_parts.values() for each in part.slices)
        format_name = partial(
            _format_name_when_verified, format_name, download_buffer, pending_parts
        )
    layout = [(files[stem], part.offsets, part.slices) for stem, part in pending_parts.items()]
    blocks = order_sequential_blocks(layout, download_buffer)
    records |= _key_by_stem(upload_files([*files.values()], blocks, staging, format_name, progress))
    return {part.stem: records[part.stem] for part in parts}


def _format_name_when_verified(
    format_name: NameFormatter,
    download_buffer: DownloadBuffer,
    parts: dict[str, SafetensorsLayout],
    stem: str,
    record: FileRecord,
) -> str:
    for request_index in download_buffer.find_verifying_requests(parts[stem].slices):
        download_buffer.wait_for_request(request_index)
    return format_name(stem, record)


def _key_by_stem(records: dict[str, FileRecord]) -> dict[str, FileRecord]:
    return {get_staged_name(name): record for name, record in records.items()}

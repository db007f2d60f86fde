"""Verifying every file in a shard directory, in parallel and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shardkit.errors import ShardkitError
from shardkit.shards.checksums import BLOCK_BYTES
from shardkit.shards.manifest import SHARED_DIRECTORY, UNUSED_DIRECTORY, get_rank_directory
from shardkit.shards.reader.shard_reader import LocalShardFile, ShardFile, ShardReader, iter_blocks
from shardkit.storage.bucket.errors import BucketError
from shardkit.utils.page_cache import allocate_aligned_buffer
from shardkit.utils.thread_pool import ProgressCallback, get_cores_per_rank, run_in_threads

MAX_THREADS = 16


class OpenResult(NamedTuple):
    files: list[ShardFile]
    valid_files: dict[tuple[str, int], list[ShardFile]]
    """The non-empty parts by directory and rank, if the directory's headers match the manifest."""
    errors: list[str]


def list_present_ranks(reader: ShardReader) -> list[int]:
    """Return the ranks whose directory exists. A directory with missing parts is corrupt."""
    return [
        rank for rank in range(reader.manifest.tp) if reader.has_directory(get_rank_directory(rank))
    ]


def can_open_all_files(reader: ShardReader) -> bool:
    try:
        reader.open_files(reader.manifest.files)
    except BucketError:
        raise
    except ShardkitError:
        return False
    return True


def verify_files(reader: ShardReader, progress: ProgressCallback | None = None) -> list[str]:
    """Return one error message for each missing or corrupt file."""
    files, _, errors = open_present_files(reader)
    return errors + scan_blocks(files, iter_blocks(files), progress)


def open_present_files(reader: ShardReader) -> OpenResult:
    """Open the files of the ranks that are present, collecting errors instead of raising."""
    manifest = reader.manifest
    ranks = list_present_ranks(reader)
    directories = {get_rank_directory(rank): rank for rank in ranks} | {SHARED_DIRECTORY: 0}
    # A copy for a subset of the ranks may omit the unused tensors.
    if len(ranks) == manifest.tp or reader.has_directory(UNUSED_DIRECTORY):
        directories[UNUSED_DIRECTORY] = 0
    errors: list[str] = []
    files = _open_files(reader, manifest.auxiliary_files, errors)
    valid_files: dict[tuple[str, int], list[ShardFile]] = {}
    for directory, rank in directories.items():
        names = manifest.list_parts(directory)
        parts = _open_files(reader, names, errors)
        files += parts
        try:
            reader.check_contents(directory, rank, parts, complete=len(parts) == len(names))
            valid_files[directory, rank] = [part for part in parts if part.names]
        except ShardkitError as error:
            errors.append(str(error))
    return OpenResult(files, valid_files, errors)


def _open_files(reader: ShardReader, names: list[str], errors: list[str]) -> list[ShardFile]:
    files = []
    for name in names:
        try:
            files.append(reader.open(name))
        except BucketError:
            raise
        except ShardkitError as error:
            errors.append(str(error))
    return files


def scan_blocks(
    files: list[ShardFile],
    blocks: Iterable[tuple[ShardFile, int]],
    progress: ProgressCallback | None,
    compare: Callable[[ShardFile, int, memoryview], None] | None = None,
) -> list[str]:
    """Verify `blocks`, and return one error message for each file with a checksum mismatch.

    `compare` is called with each valid block.
    """
    total_bytes = sum(file.size for file in files)
    corrupt_blocks: dict[ShardFile, set[int]] = {file: set() for file in files}

    def verify_blocks(thread_blocks: Iterator[tuple[ShardFile, int]]) -> None:
        # `compare` overwrites the buffer of `get_block_buffer` if its source is also shards.
        buffer = allocate_aligned_buffer(BLOCK_BYTES)
        for file, index in thread_blocks:
            try:
                block = file.scan_block(index, buffer)
            except BucketError:  # A failed request says nothing about the file's content.
                raise
            except ShardkitError:
                corrupt_blocks[file].add(index)
                continue
            if compare:
                compare(file, index, block)
            if progress:
                progress(len(block), total_bytes)

    is_local = all(isinstance(file, LocalShardFile) for file in files)
    thread_count = min(MAX_THREADS, 2 * get_cores_per_rank()) if is_local else MAX_THREADS
    run_in_threads(blocks, verify_blocks, thread_count)
    return [
        file.format_checksum_error(indices, max_names=len(file.names))
        for file, indices in corrupt_blocks.items()
        if indices
    ]

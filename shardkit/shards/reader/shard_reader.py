"""Opening a shard directory and validating it against its manifest, without importing torch."""

import os
import re
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import BinaryIO, NamedTuple

from shardkit.errors import ShardkitError, format_error, format_names, wrap_errors
from shardkit.limits import read_bounded
from shardkit.shards.checksums import (
    BLOCK_BYTES,
    HASH_STEP_BYTES,
    compute_checksum,
    count_blocks,
    create_hasher,
    get_block_range,
)
from shardkit.shards.manifest import (
    MANIFEST_FILE,
    SHARED_DIRECTORY,
    UNUSED_DIRECTORY,
    FileRecord,
    get_rank_directory,
    is_part,
    parse_manifest,
)
from shardkit.shards.reader.git_corruption import check_line_endings, check_not_lfs_pointer
from shardkit.storage.base import Storage
from shardkit.storage.local import LocalStorage
from shardkit.tensors.safetensors_header import TensorInfo, read_header
from shardkit.utils.page_cache import CacheProbe, is_cached, prefetch_range, read_direct
from shardkit.utils.paths import parse_local_path

_RECOPY_ADVICE = "Copy or pull it again."
# What `save_pretrained` writes, for a model, a variant of it or a PEFT adapter.
_CHECKPOINT_WEIGHTS_PATTERN = re.compile(
    r"(pytorch_|adapter_)?model([.-].+)?\.(safetensors|bin)(\.index(\..+)?\.json)?"
)
# Large, because a thread must reacquire the GIL between reads.
PREFETCH_RANGE_BYTES = 32 << 20
_thread_local = threading.local()


def get_block_buffer() -> memoryview:
    """Return the calling thread's reusable buffer of `BLOCK_BYTES`."""
    if not hasattr(_thread_local, "buffer"):
        _thread_local.buffer = memoryview(bytearray(BLOCK_BYTES))
    return _thread_local.buffer


def _get_repair_advice(name: str) -> str:
    if is_part(name):
        return _RECOPY_ADVICE
    return f"{_RECOPY_ADVICE} To modify it, edit the source's file and convert again."


class PrefetchJob(NamedTuple):
    byte_count: int
    """The memory that the result takes until it is read."""
    run: Callable[[], object] | None
    """None if the range needs no prefetching."""


class BlockReader:
    """A file of tensors that can be read block by block."""

    def __init__(self, name: str, size: int, tensors: dict[str, TensorInfo]) -> None:
        self.name = name
        self.size = size
        self.tensors = tensors
        self.names = list(tensors)
        self.offsets = [*(info.offset for info in tensors.values()), size]

    def read_block(self, index: int, buffer: memoryview) -> memoryview:
        raise NotImplementedError

    def stream_block(self, index: int, buffer: memoryview, verify: bool, step: int) -> memoryview:
        """Read a block and, if `verify` is true and it has a checksum, verify it.

        Reading and hashing alternate every `step` bytes.
        """
        return self.read_block(index, buffer)

    def iter_prefetch_jobs(self) -> Iterator[PrefetchJob]:
        """Return the jobs, in file order, after which the blocks can be read without waiting."""
        return iter(())

    def wait_until_readable(self) -> "BlockReader":
        """Return the reader from which a load takes the blocks."""
        return self


class ShardFile(BlockReader):
    """A file that the manifest lists, with its checksums."""

    def __init__(self, name: str, record: FileRecord, tensors: dict[str, TensorInfo]) -> None:
        super().__init__(name, record.size, tensors)
        self.checksums = record.checksums

    def read_into(self, buffer: memoryview, offset: int) -> None:
        raise NotImplementedError

    def read_block(self, index: int, buffer: memoryview) -> memoryview:
        start, stop = get_block_range(index, self.size)
        block = buffer[: stop - start]
        self.read_into(block, start)
        return block

    def stream_block(self, index: int, buffer: memoryview, verify: bool, step: int) -> memoryview:
        block = self.read_block(index, buffer)
        if verify:
            self.check_block(index, block)
        return block

    def scan_block(self, index: int, buffer: memoryview, *, verify: bool = True) -> memoryview:
        """Read and verify a block that will not be read again."""
        return self.stream_block(index, buffer, verify, HASH_STEP_BYTES)

    def check_block(self, index: int, block: memoryview) -> None:
        self.check_checksum(index, compute_checksum(block))

    def check_checksum(self, index: int, actual_checksum: str) -> None:
        if actual_checksum != self.checksums[index]:
            raise ShardkitError(self.format_checksum_error({index}))

    def format_checksum_error(self, block_indices: set[int], *, max_names: int = 4) -> str:
        affected_tensors = [
            name
            for name, info in self.tensors.items()
            if not block_indices.isdisjoint(
                range(info.offset // BLOCK_BYTES, count_blocks(info.offset + info.nbytes))
            )
        ]
        detail = (
            f" in the 4 MiB blocks that contain {format_names(affected_tensors, max_names)}"
            if affected_tensors
            else ""
        )
        return (
            f"{self.name} is corrupt or was edited: its bytes do not match their checksums{detail}."
            f" {_get_repair_advice(self.name)}"
        )


class LocalShardFile(ShardFile):
    def __init__(
        self, name: str, record: FileRecord, file: BinaryIO, tensors: dict[str, TensorInfo]
    ) -> None:
        super().__init__(name, record, tensors)
        self.file = file
        self.cache_probe = CacheProbe(file.fileno(), self.size)

    def stream_block(self, index: int, buffer: memoryview, verify: bool, step: int) -> memoryview:
        if not verify:
            return self.read_block(index, buffer)
        start, stop = get_block_range(index, self.size)
        block = buffer[: stop - start]
        hasher = create_hasher()
        for offset in range(0, len(block), step):
            chunk = block[offset : offset + step]
            self.read_into(chunk, start + offset)
            hasher.update(chunk)
        self.check_checksum(index, hasher.hexdigest())
        return block

    def scan_block(self, index: int, buffer: memoryview, *, verify: bool = True) -> memoryview:
        """Read and verify a block, using direct I/O unless it is in the page cache.

        A load uses this only if its files could not stay cached for the next start anyway.
        """
        start, stop = get_block_range(index, self.size)
        block = buffer[: stop - start]
        is_evicted = self.cache_probe.is_evicted(stop - 1)
        if is_evicted and read_direct(self.file.fileno(), buffer, start) == len(block):
            if verify:
                self.check_block(index, block)
            return block
        return self.stream_block(index, buffer, verify, HASH_STEP_BYTES)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            byte_count = os.preadv(self.file.fileno(), [buffer], offset)
        except OSError as error:
            raise ShardkitError(f"Cannot read {self.name}: {format_error(error)}") from error
        if byte_count < len(buffer):
            raise ShardkitError(
                f"{self.name} was truncated while it was being read. {_RECOPY_ADVICE}"
            )

    def iter_prefetch_jobs(self) -> Iterator[PrefetchJob]:
        for start in range(0, self.size, PREFETCH_RANGE_BYTES):
            length = min(PREFETCH_RANGE_BYTES, self.size - start)
            # None means unknown: the file system may have no cache, and would be read twice.
            is_evicted = is_cached(self.file.fileno(), start + length - 1) is False
            run = partial(self._prefetch_range, start, length) if is_evicted else None
            yield PrefetchJob(length, run)

    def _prefetch_range(self, start: int, length: int) -> None:
        # The kernel tracks readahead per open file description, so each call opens its own.
        with open(f"/proc/self/fd/{self.file.fileno()}", "rb") as file:
            prefetch_range(file.fileno(), start, length)


class ShardReader:
    """Opens files on demand, and closes them when a `with` block ends or it is collected."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.root = parse_local_path(location)
        self._open_files: dict[str, ShardFile] = {}
        weakref.finalize(self, _close_files, self._open_files)
        if not os.path.isdir(self.root):
            raise ShardkitError(f"There is no directory {self.root}.")
        if not os.path.lexists(self.root / MANIFEST_FILE):
            raise ShardkitError(
                f"{self.root} has no {MANIFEST_FILE}, so it contains no finished shards. "
                "Create them with `shardkit convert`."
            )
        data = read_bounded(self.root / MANIFEST_FILE)
        with wrap_errors(f"Cannot read {self.root}", OSError):
            check_unambiguous(str(self.root), os.listdir(self.root))
            check_not_lfs_pointer(self.root, MANIFEST_FILE)
        self.manifest, self.digest = parse_manifest(data)

    def __enter__(self) -> "ShardReader":
        return self

    def __exit__(self, *_: object) -> None:
        _close_files(self._open_files)

    @property
    def location(self) -> str:
        """Where another process can open these shards. For a bucket, `root` has no parts."""
        return str(self.root)

    @property
    def storage(self) -> Storage:
        """The files that the manifest lists."""
        return LocalStorage(self.root)

    def has_directory(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def fetch(self, ranks: Collection[int] | None) -> None:
        """Download the files that `ranks` need, or every file. A directory has them already."""

    def open(self, name: str) -> ShardFile:
        """Open a file that the manifest lists, and check its size and, for a part, its header."""
        if name in self._open_files:
            return self._open_files[name]
        return self._open_files.setdefault(name, self._open_file(name))

    def open_files(self, names: Iterable[str]) -> list[ShardFile]:
        return [self.open(name) for name in names]

    def _open_file(self, name: str) -> ShardFile:
        record = self.manifest.files[name]
        path = self.root / name
        if not os.path.isfile(path):
            raise self._create_missing_error(name, self.location)
        with wrap_errors(f"Cannot read {name}", OSError), ExitStack() as on_failure:
            file = on_failure.enter_context(path.open("rb", buffering=0))
            size = os.fstat(file.fileno()).st_size
            tensors = {}
            if size != record.size:
                check_not_lfs_pointer(self.root, name)
                check_line_endings(self.root, name, self.manifest.files)
            self._check_size(name, size)
            if is_part(name):
                tensors = read_header(
                    name, size, lambda offset, length: os.pread(file.fileno(), length, offset)
                )
            on_failure.pop_all()
        return LocalShardFile(name, record, file, tensors)

    def _create_missing_error(self, name: str, location: str) -> ShardkitError:
        return ShardkitError(f"{name} is missing from {location}. {_RECOPY_ADVICE}")

    def _check_size(self, name: str, size: int) -> None:
        if size != (expected_size := self.manifest.files[name].size):
            raise ShardkitError(
                f"{name} is {size:,} bytes; the manifest expects {expected_size:,}. "
                f"{_get_repair_advice(name)}"
            )

    def check_files(self, names: Iterable[str]) -> None:
        for file, index in iter_blocks(self.open_files(names)):
            file.check_block(index, file.read_block(index, get_block_buffer()))

    def open_rank(self, rank: int) -> list[ShardFile]:
        """Return the parts of `rank` and the shared parts, with their headers validated."""
        if not 0 <= rank < self.manifest.tp:
            raise ShardkitError(
                f"rank={rank} is out of range: these shards have ranks 0 to {self.manifest.tp - 1}."
            )
        return self._open_directories({get_rank_directory(rank): rank, SHARED_DIRECTORY: 0})

    def open_unused(self) -> list[ShardFile]:
        return self._open_directories({UNUSED_DIRECTORY: 0})

    def _open_directories(self, ranks: dict[str, int]) -> list[ShardFile]:
        """`ranks` has the rank of each directory. Remote files are all opened concurrently."""
        names = {directory: self.manifest.list_parts(directory) for directory in ranks}
        parts = self.open_files(chain.from_iterable(names.values()))
        for directory, rank in ranks.items():
            self.check_contents(directory, rank, [self.open(name) for name in names[directory]])
        return parts

    def check_contents(
        self, directory: str, rank: int, parts: list[ShardFile], *, complete: bool = True
    ) -> None:
        """Raise if a tensor in `parts` differs from the manifest or, if `complete`, is missing."""
        records = self.manifest.get_directory_tensors(directory)
        expected = {
            name: (record.dtype, record.get_local_shape(rank)) for name, record in records.items()
        }
        for part in parts:
            for name, info in part.tensors.items():
                if expected.pop(name, None) != (info.dtype, info.shape):
                    raise ShardkitError(
                        f"{part.name} is corrupt: {name} does not match the manifest. "
                        f"{_RECOPY_ADVICE}"
                    )
        if expected and complete:
            raise ShardkitError(
                f"The parts in {directory} lack {format_names(expected)}. Convert again."
            )


def list_checkpoint_weights(file_names: Iterable[str]) -> list[str]:
    return [name for name in file_names if _CHECKPOINT_WEIGHTS_PATTERN.fullmatch(name)]


def check_unambiguous(location: str, file_names: Iterable[str]) -> None:
    """Raise if the top-level `file_names` of a shard directory include a checkpoint's weights."""
    if weights := list_checkpoint_weights(file_names):
        raise ShardkitError(
            f"{location} is ambiguous: it contains both shards ({MANIFEST_FILE}) and checkpoint "
            f"weights ({format_names(weights)}), which may differ. To use the checkpoint, delete "
            f"{MANIFEST_FILE}. To use the shards, move the checkpoint to another directory."
        )


def _close_files(open_files: dict[str, ShardFile]) -> None:
    while open_files:
        _, shard_file = open_files.popitem()
        if isinstance(shard_file, LocalShardFile):
            shard_file.cache_probe.close()
            shard_file.file.close()


def iter_blocks[File: BlockReader](
    files: Iterable[File], raise_if_cancelled: Callable[[], None] = lambda: None
) -> Iterator[tuple[File, int]]:
    """Yield `(file, block_index)` for each block, calling `raise_if_cancelled` before each."""
    for file in files:
        for index in range(count_blocks(file.size)):
            raise_if_cancelled()
            yield file, index

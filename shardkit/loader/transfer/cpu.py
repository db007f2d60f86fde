"""Reading shard files as CPU tensors. Files on disk are memory-mapped, not copied."""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from shardkit.errors import wrap_errors
from shardkit.loader.transfer.prefetch import prefetch_blocks
from shardkit.shards.checksums import get_block_range
from shardkit.shards.reader.remote_files import BucketPart
from shardkit.shards.reader.shard_reader import BlockReader, LocalShardFile, ShardFile
from shardkit.tensors.cast import cast_into
from shardkit.utils.page_cache import prefetch_range
from shardkit.utils.thread_pool import get_cores_per_rank, run_in_threads

if TYPE_CHECKING:  # `open_shard` does not import transformers.
    from shardkit.loader.load_plan import TensorSpec

MAX_THREADS = 8


def get_reader_thread_count() -> int:
    return min(MAX_THREADS, 1 + get_cores_per_rank())


def read_to_host(
    parts: Sequence[BlockReader],
    specs: "Mapping[str, TensorSpec]",
    verify: bool,
    raise_if_cancelled: Callable[[], None],
) -> dict[str, torch.Tensor]:
    """Map the tensors of `parts`, and copy those that `specs` gives another dtype."""
    tensors = map_parts(parts, verify, raise_if_cancelled)
    for name, spec in specs.items():
        stored = tensors[name]
        if stored.dtype != (dtype := getattr(torch, spec.dtype)):
            tensors[name] = torch.empty(spec.shape, dtype=dtype, device="cpu")
            cast_into(tensors[name], stored, name)
    return tensors


def _map_part(part: BlockReader) -> mmap.mmap:
    if isinstance(part, BucketPart):
        return part.start_download().memory
    descriptor = part.file.fileno() if isinstance(part, LocalShardFile) else -1
    with wrap_errors(f"Cannot map {part.name}", OSError, ValueError):
        return mmap.mmap(descriptor, part.size, access=mmap.ACCESS_COPY)


def map_parts(
    parts: Sequence[BlockReader],
    verify: bool,
    raise_if_cancelled: Callable[[], None] = lambda: None,
) -> dict[str, torch.Tensor]:
    """Return the tensors of `parts`. The mappings are copy-on-write, so no file is ever changed."""
    mappings: dict[str, mmap.mmap] = {}

    def iter_blocks_to_read(
        blocks: Iterator[tuple[BlockReader, int]],
    ) -> Iterator[tuple[BlockReader, int]]:
        for part, index in blocks:
            if index == 0:
                mappings[part.name] = _map_part(part)
            if verify or not isinstance(part, LocalShardFile):
                yield part, index

    def read_blocks(blocks: Iterator[tuple[BlockReader, int]]) -> None:
        for part, index in blocks:
            start, stop = get_block_range(index, part.size)
            block = memoryview(mappings[part.name])[start:stop]
            if isinstance(part, BucketPart):
                part.start_download().fetch(start)
            elif not isinstance(part, LocalShardFile):
                part.read_block(index, block)
            elif part.cache_probe.is_evicted(stop - 1):
                # One large read instead of many page faults.
                prefetch_range(part.file.fileno(), start, stop - start)
            if verify and isinstance(part, ShardFile):
                part.check_block(index, block)

    # With no copy to overlap, prefetching from the disk slows a cold load down.
    with prefetch_blocks(parts, raise_if_cancelled, disk_thread_count=0) as blocks:
        run_in_threads(iter_blocks_to_read(blocks), read_blocks, get_reader_thread_count())
    tensors = {}
    for part in parts:
        for name, info in part.tensors.items():
            dtype = getattr(torch, info.dtype)
            element_count = info.nbytes // dtype.itemsize
            flat = (
                torch.frombuffer(
                    mappings[part.name],
                    dtype=dtype,
                    count=element_count,
                    offset=info.offset,
                )
                if element_count
                else torch.empty(0, dtype=dtype, device="cpu")
            )
            tensors[name] = flat.view(info.shape)
    return tensors

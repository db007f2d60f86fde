"""Shards as unsharded lazy tensors, for merging them or resharding them to another TP size."""

from collections.abc import Callable, Iterator

from shardkit import dtypes
from shardkit.shards.checksums import BLOCK_BYTES, count_blocks
from shardkit.shards.manifest import TensorRecord
from shardkit.shards.reader.shard_reader import ShardFile, ShardReader, get_block_buffer
from shardkit.tensors.lazy_tensor import LazyTensor, StorageChunk, get_contiguous_strides
from shardkit.tensors.placement import invert_placements
from shardkit.utils.garbage_collection import disable_gc


def get_lazy_tensors(
    reader: ShardReader, verify: bool = True, unused: bool = True
) -> dict[str, LazyTensor]:
    """Return each unsharded tensor by name, including the unused tensors if `unused` is true.

    If `verify` is true, each block is verified when it is first read, so that corrupt data is never
    copied into new files with valid checksums.
    """
    manifest = reader.manifest
    storage = reader.storage
    # For each rank, the part that stores each tensor. Index -1 has the unused tensors.
    parts_by_rank: list[dict[str, ShardFile]] = []
    for parts in [
        *map(reader.open_rank, range(manifest.tp)),
        reader.open_unused() if unused else [],
    ]:
        parts_by_rank.append({name: part for part in parts for name in part.tensors})
    parts_by_name = {
        part.name: part for rank_parts in parts_by_rank for part in rank_parts.values()
    }
    verifiers = {
        name: _create_range_verifier(reader, part) for name, part in parts_by_name.items() if verify
    }

    def iter_chunks(name: str, record: TensorRecord, ranks: range) -> Iterator[StorageChunk]:
        covered_stop = 0
        for start, stop, rank, position in sorted(_iter_split_ranges(record, ranks)):
            if stop <= covered_stop and record.split:  # A replicated KV head.
                continue
            overlap = max(covered_stop - start, 0)  # A scale group that two ranks share.
            covered_stop = stop
            part = parts_by_rank[rank][name]
            info = part.tensors[name]
            origin = [0] * len(record.shape)
            shape = list(record.shape)
            strides = get_contiguous_strides(info.shape)
            offset = info.offset
            if record.split:
                axis = record.split.axis
                origin[axis] = start + overlap
                shape[axis] = stop - origin[axis]
                offset += (position + overlap) * strides[axis] * dtypes.SIZES[record.dtype]
            verify_range = verifiers.get(part.name)
            yield StorageChunk(
                storage, part.name, offset, strides, tuple(origin), tuple(shape), verify_range
            )

    record_groups = [
        (manifest.tensors, range(manifest.tp)),
        (manifest.unused if unused else {}, range(-1, 0)),
    ]
    return {
        name: LazyTensor(record.dtype, record.shape, tuple(iter_chunks(name, record, ranks)))
        for records, ranks in record_groups
        for name, record in records.items()
    }


@disable_gc()
def get_source_tensors(reader: ShardReader) -> dict[str, LazyTensor]:
    """Return the tensors of the original checkpoint, by its keys."""
    tensors = get_lazy_tensors(reader)
    records = reader.manifest.tensors | reader.manifest.unused
    untransformed = {
        key: tensors[name]
        for name, record in records.items()
        if record.placements is None
        for key in record.source_keys
    }
    placements = {name: record.placements for name, record in records.items() if record.placements}
    return untransformed | invert_placements(placements, tensors)


def _iter_split_ranges(record: TensorRecord, ranks: range) -> Iterator[tuple[int, int, int, int]]:
    """Yield `(start, stop, rank, position)` for each range along the split axis.

    `position` is the index at which the range begins in the local tensor of `rank`.
    """
    if record.split is None:
        yield 0, 0, ranks[0], 0
        return
    for rank in ranks:
        position = 0
        for start, stop in record.split.ranges[rank]:
            yield start, stop, rank, position
            position += stop - start


def _create_range_verifier(reader: ShardReader, part: ShardFile) -> Callable[[int, int], None]:
    verified_blocks: set[int] = set()

    # The reference to `reader` stops its finalizer from closing `part`.
    def verify_range(offset: int, length: int, _reader: ShardReader = reader) -> None:
        for index in range(offset // BLOCK_BYTES, count_blocks(offset + length)):
            if index not in verified_blocks:
                part.check_block(index, part.read_block(index, get_block_buffer()))
                verified_blocks.add(index)

    return verify_range

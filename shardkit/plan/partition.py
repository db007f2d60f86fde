"""Partitions attention heads and tensor dimensions across ranks."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

from shardkit.errors import ShardkitError
from shardkit.plan.sharding_spec import HeadAssignment, Range, Ranges, RankHeads

# Tensor cores and the fused kernels both need widths that are multiples of 8.
ALIGNMENT = 8
# The largest partition that whole scale groups may cause, relative to the mean.
_MAX_IMBALANCE = 1.07


def partition_range(count: int, tp: int) -> list[Range]:
    """Return `tp` consecutive ranges whose lengths differ by at most one, longest first."""
    quotient, remainder = divmod(count, tp)
    return list(
        pairwise(accumulate((quotient + (rank < remainder) for rank in range(tp)), initial=0))
    )


def partition_aligned(width: int, tp: int, group_size: int = 1) -> list[Range]:
    """Return `tp` consecutive ranges, aligned to `ALIGNMENT` if `width` is large enough.

    They are aligned further, to `group_size` or the largest power-of-two fraction of it, as far as
    that keeps them balanced. Quantized kernels need equal groups of columns.
    """
    alignment = ALIGNMENT if width >= ALIGNMENT * tp else 1
    while group_size % (2 * ALIGNMENT) == 0:
        sizes = [stop - start for start, stop in _partition_in_units(width, tp, group_size)]
        if min(sizes) > 0 and max(sizes) <= _MAX_IMBALANCE * width / tp:
            alignment = group_size
            break
        group_size //= 2
    return _partition_in_units(width, tp, alignment)


def _partition_in_units(width: int, tp: int, unit: int) -> list[Range]:
    unit_ranges = partition_range(-(-width // unit), tp)
    return [(start * unit, min(stop * unit, width)) for start, stop in unit_ranges]


def partition_heads(query_count: int, kv_count: int, head_size: int, tp: int) -> HeadAssignment:
    """Partition on KV group boundaries, so that no rank caches more than ceil(kv / tp) KV heads."""
    if tp > query_count:
        raise ShardkitError(
            f"tp={tp} exceeds num_attention_heads={query_count}. Use --tp {query_count} or lower."
        )
    if query_count % kv_count:
        raise ShardkitError(
            f"num_attention_heads={query_count} is not a multiple of "
            f"num_key_value_heads={kv_count}."
        )
    group_size = query_count // kv_count
    if tp <= kv_count:
        ranks = [
            RankHeads(query=(start * group_size, stop * group_size), kv=tuple(range(start, stop)))
            for start, stop in partition_range(kv_count, tp)
        ]
    else:
        # Several ranks replicate each KV head. The smaller rank counts go first, so that rank 0 has
        # the most query heads, just as it has the largest partition of every other tensor.
        rank_counts = sorted(stop - start for start, stop in partition_range(tp, kv_count))
        ranks = [
            RankHeads(query=(head * group_size + start, head * group_size + stop), kv=(head,))
            for head, rank_count in enumerate(rank_counts)
            for start, stop in partition_range(group_size, rank_count)
        ]
    return HeadAssignment(query=query_count, kv=kv_count, size=head_size, ranks=tuple(ranks))


def merge_unit_ranges(units: Iterable[int], width: int, offset: int = 0) -> Ranges:
    """Return the ranges of the `units` indices, each `width` long, with adjacent ranges merged."""
    merged: list[Range] = []
    for unit in units:
        start = offset + unit * width
        if merged and merged[-1][1] == start:
            merged[-1] = (merged[-1][0], start + width)
        else:
            merged.append((start, start + width))
    return tuple(merged)

"""Tracks which stored chunks each element of a tensor depends on.

A computed tensor may read a chunk any number of times, depending on how its regions are requested.
`DownloadBuffer` therefore counts the produced elements that depend on a chunk, not its reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from operator import attrgetter

from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.tensor_source import Region, TensorSource, get_region_shape


def collect_dependencies(
    tensor: TensorSource,
    sources: Sequence[TensorSource],
    get_dependent_region: Callable[[int, Region], Region],
) -> LazyTensor:
    """Return the `dependencies` of a `tensor` that is computed from `sources`.

    `get_dependent_region(index, region)` returns the elements of `tensor`, if any, whose
    computation may read `region` of `sources[index]`.
    """
    chunks = []
    for index, source in enumerate(sources):
        for chunk in filter(attrgetter("on_read"), source.dependencies.chunks):
            region = get_dependent_region(index, chunk.region)
            if 0 not in (shape := get_region_shape(region)):
                origin = tuple(start for start, _ in region)
                chunks.append(replace(chunk, origin=origin, shape=shape))
    return LazyTensor(tensor.dtype, tensor.shape, tuple(chunks))


def release_dependencies(tensor: TensorSource, region: Region) -> None:
    """Report to the chunks that `region` of `tensor` depends on that it has been read."""
    dependencies = tensor.dependencies
    for chunk in dependencies.find_chunks_in_rows(*region[0]) if region else dependencies.chunks:
        if chunk.on_read:
            element_count = prod(
                max(0, min(stop, chunk_stop) - max(start, chunk_start))
                for (start, stop), (chunk_start, chunk_stop) in zip(
                    region, chunk.region, strict=True
                )
            )
            if element_count:
                chunk.on_read(element_count)

"""Locating a strided view of a contiguous tensor in that tensor's own axes."""

from operator import mul
from typing import NamedTuple

from shardkit.tensors.lazy_tensor import get_contiguous_strides
from shardkit.tensors.tensor_source import Region, Shape, get_region_shape


class StridedRegion(NamedTuple):
    """A region that contains a view, and the view's layout in a contiguous copy of the region."""

    region: Region
    strides: Shape
    offset: int


def locate_view(base_shape: Shape, shape: Shape, strides: Shape, offset: int) -> StridedRegion:
    """Locate the non-empty view (`shape`, `strides`, `offset`) of a tensor of `base_shape`."""
    first_index = _unravel_offset(offset, base_shape)
    steps = [_unravel_offset(stride, base_shape) for stride in strides]
    region: list[tuple[int, int]] = []
    carry = 0
    for axis in reversed(range(len(base_shape))):
        extent = sum((size - 1) * step[axis] for size, step in zip(shape, steps, strict=True))
        carry, last = divmod(first_index[axis] + extent + carry, base_shape[axis])
        # An axis that wraps around is kept whole, so it wraps in the copy at the same elements.
        region.insert(0, (0, base_shape[axis]) if carry else (first_index[axis], last + 1))
    region_strides = get_contiguous_strides(get_region_shape(tuple(region)))
    corner = [index - start for index, (start, _) in zip(first_index, region, strict=True)]
    return StridedRegion(
        tuple(region),
        tuple(sum(map(mul, step, region_strides)) for step in steps),
        sum(map(mul, corner, region_strides)),
    )


def _unravel_offset(offset: int, shape: Shape) -> Shape:
    strides = get_contiguous_strides(shape)
    return tuple(offset // stride % size for size, stride in zip(shape, strides, strict=True))

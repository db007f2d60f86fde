"""Reads any byte range of a tensor slice into a caller's buffer.

A slice is a list of ranges along one axis, concatenated in order. The caller requests a range of
the slice's row-major bytes, so memory use is the caller's buffer (plus one of the same element
count for a cast), regardless of the tensor's size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from shardkit import dtypes
from shardkit.errors import NotResumableError
from shardkit.tensors.dependencies import release_dependencies
from shardkit.tensors.tensor_source import Region, Shape, TensorSource, TensorValueError

_COMPARE_BATCH_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class TensorSlice:
    name: str
    tensor: TensorSource
    dtype: str
    axis: int = 0
    ranges: Sequence[tuple[int, int]] | None = None
    """The half-open ranges along `axis`. None selects the full tensor."""
    order: int = 0
    """A sort key that all slices of one tensor share, so that they are read at about one time."""

    @property
    def shape(self) -> Shape:
        shape = self.tensor.shape
        if self.ranges is None:
            return shape
        width = sum(stop - start for start, stop in self.ranges)
        return (*shape[: self.axis], width, *shape[self.axis + 1 :])

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.SIZES[self.dtype]


def read_slice_into(tensor_slice: TensorSlice, offset: int, out: np.ndarray) -> None:
    """Fill the uint8 array `out` with the bytes of `tensor_slice`, beginning at `offset`."""
    item_size = dtypes.SIZES[tensor_slice.dtype]
    try:
        _read_elements(tensor_slice, offset // item_size, out.view(f"u{item_size}"))
    except TensorValueError as error:
        raise NotResumableError(f"{tensor_slice.name} {error}") from None


def has_equal_values(first: TensorSource, second: TensorSource) -> bool:
    """Return whether two tensors are bitwise equal, compared as float64 if their dtypes differ."""
    if first == second:  # A pickle stores a tied tensor once, under both keys.
        return True
    dtype = first.dtype if first.dtype == second.dtype else "float64"
    slices = [TensorSlice("a tied tensor", tensor, dtype) for tensor in (first, second)]
    batch_bytes = _COMPARE_BATCH_ELEMENTS * dtypes.SIZES[dtype]
    for offset in range(0, slices[0].nbytes, batch_bytes):
        buffers = np.empty((2, min(batch_bytes, slices[0].nbytes - offset)), np.uint8)
        for tensor_slice, buffer in zip(slices, buffers, strict=True):
            read_slice_into(tensor_slice, offset, buffer)
        if not np.array_equal(*buffers):
            return False
    return True


def _read_elements(tensor_slice: TensorSlice, start: int, out: np.ndarray) -> None:
    tensor = tensor_slice.tensor.cast(tensor_slice.dtype)

    def read_region(region: Region, target: np.ndarray) -> None:
        tensor.read_region(region, target)
        release_dependencies(tensor_slice.tensor, region)

    axis = tensor_slice.axis
    filled_count = 0
    for region in _iter_regions(tensor_slice.shape, start, start + len(out)):
        shape = [stop - begin for begin, stop in region]
        target = out[filled_count : filled_count + prod(shape)].reshape(shape)
        filled_count += target.size
        if tensor_slice.ranges is None:
            read_region(region, target)
            continue
        region_start, region_stop = region[axis]
        position = 0
        for begin, stop in tensor_slice.ranges:
            low, high = max(region_start, position), min(region_stop, position + stop - begin)
            if low < high:
                source_range = (begin + low - position, begin + high - position)
                target_index = (slice(None),) * axis + (
                    slice(low - region_start, high - region_start),
                )
                read_region(
                    (*region[:axis], source_range, *region[axis + 1 :]),
                    target[target_index],
                )
            position += stop - begin


def _iter_regions(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Yield the regions that make up the row-major elements `start:stop`.

    They are a partial first row, a run of full rows and a partial last row, each if present.
    """
    if not shape:
        yield ()
        return
    row_size = prod(shape[1:])
    while start < stop:
        row_index, row_offset = divmod(start, row_size)
        if row_offset == 0 and stop - start >= row_size:
            row_count = (stop - start) // row_size
            yield ((row_index, row_index + row_count), *((0, size) for size in shape[1:]))
            start += row_count * row_size
        else:
            row_stop = min(row_size, row_offset + stop - start)
            yield from (
                ((row_index, row_index + 1), *region)
                for region in _iter_regions(shape[1:], row_offset, row_stop)
            )
            start += row_stop - row_offset

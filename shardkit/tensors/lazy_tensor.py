"""A tensor described by the strided file regions that store it. It holds no tensor data."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import mul
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from shardkit import dtypes
from shardkit.tensors.tensor_source import Region, TensorSource
from shardkit.tensors.tensor_source import Shape as Shape

if TYPE_CHECKING:
    import numpy as np


class FileSource(Protocol):
    def get_cached_path(self, name: str) -> Path | None:
        """Return the path of the file `name` if it is on this machine, or else None."""

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]: ...


@dataclass(frozen=True)
class StorageChunk:
    """A region of a tensor, given by `origin` and `shape`, and its location in a file."""

    source: FileSource
    file: str
    offset: int
    strides: Shape
    """The strides in the file, in elements."""
    origin: Shape
    shape: Shape
    verify_range: Callable[[int, int], None] | None = None
    """Called with the byte offset and length before each read. Raises if the range is corrupt."""
    on_read: Callable[[int], None] | None = None
    """Called with the number of elements, of those that depend on it, that a slice has read."""

    @property
    def region(self) -> Region:
        return tuple(
            (start, start + size) for start, size in zip(self.origin, self.shape, strict=True)
        )


@dataclass(frozen=True)
class LazyTensor:
    """The `TensorSource` of stored values. Parsing a manifest imports this module, so numpy and
    torch are imported only when they are needed."""

    dtype: str
    shape: Shape
    chunks: tuple[StorageChunk, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.SIZES[self.dtype]

    @property
    def stored(self) -> "LazyTensor":
        return self

    @property
    def inputs(self) -> tuple["LazyTensor", ...]:
        return (self,)

    @property
    def dependencies(self) -> "LazyTensor":
        return self

    def read_region(self, region: Region, out: "np.ndarray") -> None:
        from shardkit.tensors.chunk_reader import read_stored_region

        read_stored_region(self, region, out)

    def cast(self, dtype: str) -> TensorSource:
        if dtype == self.dtype:
            return self
        from shardkit.tensors.cast import CastTensor

        return CastTensor(self, dtype)

    def replace_inputs(self, inputs: tuple["LazyTensor", ...]) -> "LazyTensor":
        return inputs[0]

    def find_chunks_in_rows(self, start: int, stop: int) -> Sequence[StorageChunk]:
        """Return a superset of the chunks that overlap rows `start:stop`.

        This uses binary search, because stacked experts have hundreds of chunks.
        """
        chunks, start_rows, max_stop_rows = self._row_index
        return chunks[bisect_right(max_stop_rows, start) : bisect_left(start_rows, stop)]

    @cached_property
    def _row_index(self) -> tuple[list[StorageChunk], list[int], list[int]]:
        """The chunks sorted by start row, their start rows, and the running maximum stop row."""
        chunks = sorted(self.chunks, key=lambda chunk: chunk.origin[0])
        stop_rows = (chunk.origin[0] + chunk.shape[0] for chunk in chunks)
        return chunks, [chunk.origin[0] for chunk in chunks], list(accumulate(stop_rows, max))


def count_spanned_elements(shape: Shape, strides: Shape) -> int:
    """Return the element count from a strided region's first element to its last, with gaps."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def get_contiguous_strides(shape: Shape) -> Shape:
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1]

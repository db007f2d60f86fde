"""Shard files that are computed on demand from a checkpoint or from shards of another TP size."""

from collections.abc import Callable

import numpy as np

from shardkit import dtypes
from shardkit.shards.checksums import get_block_range
from shardkit.shards.reader.shard_reader import BlockReader
from shardkit.tensors.safetensors_header import TensorInfo
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from shardkit.tensors.slice_reader import TensorSlice, read_slice_into


class VirtualFile(BlockReader):
    def __init__(
        self,
        name: str,
        size: int,
        tensors: dict[str, TensorInfo],
        fill: Callable[[int, np.ndarray], None],
    ) -> None:
        """`fill(offset, buffer)` writes the file's bytes from `offset` into a uint8 array."""
        super().__init__(name, size, tensors)
        self._fill = fill

    def read_block(self, index: int, buffer: memoryview) -> memoryview:
        start, stop = get_block_range(index, self.size)
        self._fill(start, np.frombuffer(buffer, np.uint8, stop - start))
        return buffer[: stop - start]


def create_virtual_part(part: SafetensorsLayout) -> VirtualFile:
    slice_offsets = zip(part.slices, part.offsets, strict=False)
    tensors = {
        tensor_slice.name: TensorInfo(tensor_slice.dtype, tensor_slice.shape, offset)
        for tensor_slice, offset in slice_offsets
    }
    return VirtualFile(part.stem, part.size, tensors, part.fill)


def create_virtual_range(tensor_slice: TensorSlice, start_index: int, count: int) -> VirtualFile:
    """Return a file of one flat tensor: `count` elements of `tensor_slice` from `start_index`."""
    info = TensorInfo(tensor_slice.dtype, (count,), 0)
    offset = start_index * dtypes.SIZES[tensor_slice.dtype]

    def fill(start: int, buffer: np.ndarray) -> None:
        read_slice_into(tensor_slice, offset + start, buffer)

    return VirtualFile(tensor_slice.name, info.nbytes, {tensor_slice.name: info}, fill)

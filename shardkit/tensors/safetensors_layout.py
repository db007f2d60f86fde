"""Lays out tensor slices in safetensors files. Every offset is fixed before any write."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from shardkit import dtypes
from shardkit.tensors.slice_reader import TensorSlice, read_slice_into

MAX_FILE_BYTES = 5_000_000_000
_MAX_HEADER_ENTRY_BYTES = 1_000  # An upper bound on the size of one tensor's header entry.
DATA_ALIGNMENT = 4096
_CACHE_LINE_BYTES = 64


class SafetensorsLayout:
    """The layout of one safetensors file, which can produce any byte range on demand."""

    def __init__(self, stem: str, slices: Iterable[TensorSlice]) -> None:
        self.stem = stem
        # The format allows no gaps, so order is the only way to keep tensors aligned.
        self.slices = sorted(
            slices,
            key=lambda tensor_slice: (
                -dtypes.SIZES[tensor_slice.dtype],
                tensor_slice.nbytes % _CACHE_LINE_BYTES > 0,
            ),
        )
        offsets = list(accumulate((tensor_slice.nbytes for tensor_slice in self.slices), initial=0))
        fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
        for index, tensor_slice in enumerate(self.slices):
            fields[tensor_slice.name] = {
                "dtype": dtypes.CODES[tensor_slice.dtype],
                "shape": tensor_slice.shape,
                "data_offsets": offsets[index : index + 2],
            }
        header_json = json.dumps(fields, separators=(",", ":")).encode()
        header_json += b" " * (-(8 + len(header_json)) % DATA_ALIGNMENT)
        self.header = len(header_json).to_bytes(8, "little") + header_json
        self.offsets = [len(self.header) + offset for offset in offsets]
        self.size = self.offsets[-1]

    def fill(self, start: int, out: np.ndarray) -> None:
        """Fill the uint8 array `out` with the file's bytes, beginning at offset `start`."""
        header = self.header[start : start + len(out)]
        out[: len(header)] = np.frombuffer(header, np.uint8)
        for index, low, high in iter_overlaps(self.offsets, start, start + len(out)):
            read_slice_into(
                self.slices[index], low - self.offsets[index], out[low - start : high - start]
            )


def iter_overlaps(offsets: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield `(tensor index, start, stop)` for each tensor's overlap with bytes `start:stop`.

    `offsets` holds each tensor's file offset, followed by the file size.
    """
    for index in range(max(bisect_right(offsets, start) - 1, 0), len(offsets) - 1):
        low, high = max(start, offsets[index]), min(stop, offsets[index + 1])
        if low >= stop:
            return
        if low < high:
            yield index, low, high


def pack_slices(slices: Iterable[TensorSlice], limit: int) -> list[list[TensorSlice]]:
    """Group `slices`, in order, into files of at most `limit` bytes.

    A slice that exceeds `limit` gets a file of its own.
    """
    groups: list[list[TensorSlice]] = []
    remaining_bytes = 0
    for tensor_slice in slices:
        required_bytes = tensor_slice.nbytes + _MAX_HEADER_ENTRY_BYTES
        if required_bytes > remaining_bytes:
            groups.append([])
            remaining_bytes = limit - DATA_ALIGNMENT
        groups[-1].append(tensor_slice)
        remaining_bytes -= required_bytes
    return groups

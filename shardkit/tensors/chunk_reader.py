"""Copies a region of a stored tensor from the files that hold its chunks."""

import mmap
import os
from functools import lru_cache
from typing import Any

import numpy as np

from shardkit.errors import NotResumableError, wrap_errors
from shardkit.tensors.lazy_tensor import (
    LazyTensor,
    StorageChunk,
    count_spanned_elements,
    get_contiguous_strides,
)
from shardkit.tensors.tensor_source import Region, Shape

_MAX_COPY_BYTES = 128 << 10  # Up to this span, reading the gaps too is cheaper than mmap.


def read_stored_region(tensor: LazyTensor, region: Region, target: np.ndarray) -> None:
    for chunk in tensor.find_chunks_in_rows(*region[0]) if region else tensor.chunks:
        target_index: list[Any] = []
        element_offset = 0
        for (begin, stop), origin, size, stride in zip(
            region, chunk.origin, chunk.shape, chunk.strides, strict=True
        ):
            low, high = max(begin, origin), min(stop, origin + size)
            if low >= high:
                break
            target_index.append(slice(low - begin, high - begin))
            element_offset += (low - origin) * stride
        else:
            overlap = target[(*target_index, ...)]
            _read_chunk(chunk, chunk.offset + element_offset * target.itemsize, overlap)


def _read_chunk(chunk: StorageChunk, offset: int, target: np.ndarray) -> None:
    span, strides, is_contiguous = _get_byte_layout(target.shape, chunk.strides, target.itemsize)
    if chunk.verify_range:
        chunk.verify_range(offset, span)
    if (path := chunk.source.get_cached_path(chunk.file)) is None:
        data = b"".join(chunk.source.stream(chunk.file, offset, span))
        np.copyto(target, np.ndarray(target.shape, target.dtype, data, 0, strides))
        return
    with wrap_errors(f"Cannot read {chunk.file}", OSError), open(path, "rb", 0) as file:
        if is_contiguous and target.flags.c_contiguous:
            if os.preadv(file.fileno(), [target.data], offset) < span:
                raise _create_truncation_error(chunk)
            return
        raw_bytes = _read_or_map_range(chunk, file.fileno(), offset, span)
    np.copyto(target, np.ndarray(target.shape, target.dtype, raw_bytes, 0, strides))


def _read_or_map_range(
    chunk: StorageChunk, descriptor: int, offset: int, span: int
) -> bytes | memoryview:
    """Return `span` bytes of the file at `offset`, as a copy if small and as a mapping if large."""
    if span <= _MAX_COPY_BYTES:
        if len(data := os.pread(descriptor, span, offset)) < span:
            raise _create_truncation_error(chunk)
        return data
    # Only this range is mapped, so page tables stay small regardless of the file's size.
    page_offset = offset % mmap.ALLOCATIONGRANULARITY
    try:
        mapped = mmap.mmap(
            descriptor, page_offset + span, offset=offset - page_offset, prot=mmap.PROT_READ
        )
    except ValueError as error:
        raise _create_truncation_error(chunk) from error
    return memoryview(mapped)[page_offset:]


@lru_cache(1024)
def _get_byte_layout(shape: Shape, strides: Shape, item_size: int) -> tuple[int, Shape, bool]:
    """Return a strided region's span and strides in bytes, and whether it is contiguous."""
    dimensions = zip(shape, strides, get_contiguous_strides(shape), strict=True)
    is_contiguous = all(
        length == 1 or stride == contiguous_stride
        for length, stride, contiguous_stride in dimensions
    )
    return (
        count_spanned_elements(shape, strides) * item_size,
        tuple(stride * item_size for stride in strides),
        is_contiguous,
    )


def _create_truncation_error(chunk: StorageChunk) -> NotResumableError:
    return NotResumableError(
        f"{chunk.file} was truncated while it was being read. Run the command again."
    )

"""Lazy tensors that are backed by memory instead of a file, such as padding."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardkit.tensors.lazy_tensor import LazyTensor, Shape, StorageChunk, get_contiguous_strides

NO_FILE = ""


@dataclass(frozen=True)
class _InMemorySource:
    data: bytes

    def get_cached_path(self, name: str) -> None:
        return None

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        yield self.data[offset : offset + length]


def create_constant_tensor(dtype: str, shape: Shape, element: bytes) -> LazyTensor:
    """Return a tensor that repeats one `element`, by using strides of zero."""
    return create_in_memory_tensor(dtype, shape, element, (0,) * len(shape))


def create_in_memory_tensor(
    dtype: str, shape: Shape, data: bytes, strides: Shape | None = None
) -> LazyTensor:
    strides = strides or get_contiguous_strides(shape)
    origin = (0,) * len(shape)
    chunk = StorageChunk(_InMemorySource(data), NO_FILE, 0, strides, origin, shape)
    return LazyTensor(dtype, shape, (chunk,))

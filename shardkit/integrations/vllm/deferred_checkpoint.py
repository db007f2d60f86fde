"""Shards as deferred tensors under the keys of the checkpoint that they were converted from."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from shardkit import dtypes
from shardkit.integrations.vllm.block_cache import BlockCache
from shardkit.integrations.vllm.deferred_tensor import DeferredTensor, create_deferred_tensor
from shardkit.shards.manifest import is_part
from shardkit.shards.reader.lazy_tensors import get_source_tensors
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.segments import split_chunk
from shardkit.tensors.tensor_source import Region, get_region_shape

_MAX_CHUNK_BYTES = 16 << 20
"""Each chunk is copied through a temporary buffer, which malloc reuses if it is this small."""


class DeferredCheckpoint:
    def __init__(self, reader: ShardReader) -> None:
        self._manifest = reader.manifest
        self._tensors = get_source_tensors(reader)
        self._cache = BlockCache(reader)

    @property
    def read_byte_count(self) -> int:
        return self._cache.read_byte_count

    @property
    def total_byte_count(self) -> int:
        return sum(file.size for name, file in self._manifest.files.items() if is_part(name))

    def iter_tensors(self) -> Iterator[tuple[str, DeferredTensor]]:
        """Yield each key and its tensor in storage order, so that each block is read once."""
        records = (self._manifest.tensors | self._manifest.unused).values()
        indices = {key: index for index, record in enumerate(records) for key in record.source_keys}

        def get_position(key: str) -> tuple[int, int]:
            chunks = self._tensors[key].chunks
            return indices[key], chunks[
                0
            ].offset if chunks else 0  # Stacked experts share an index.

        for key in sorted(self._tensors, key=get_position):
            yield key, self._defer_tensor(self._tensors[key])

    def _defer_tensor(self, tensor: LazyTensor) -> DeferredTensor:
        chunks = tuple(
            replace(subchunk, source=self._cache, verify_range=None)
            for chunk in tensor.chunks
            for subchunk in split_chunk(chunk, dtypes.SIZES[tensor.dtype], _MAX_CHUNK_BYTES)
        )
        read_region = partial(_read_region, replace(tensor, chunks=chunks))
        return create_deferred_tensor(tensor.shape, getattr(torch, tensor.dtype), read_region)


def _read_region(tensor: LazyTensor, region: Region) -> torch.Tensor:
    # Unlike torch, numpy requests huge pages, which are much faster to fault in.
    bits = np.empty(get_region_shape(region), f"u{dtypes.SIZES[tensor.dtype]}")
    if bits.size:
        tensor.read_region(region, bits)
    return torch.from_numpy(bits).view(getattr(torch, tensor.dtype))

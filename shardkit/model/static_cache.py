"""Preallocated storage behind a `DynamicCache`, for decode steps whose shapes must not change.

`generate` keeps its `DynamicCache`, whose tensors become views of the storage. Code that reorders,
crops or extends the cache replaces those views, and the cache is then copied in again.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

_MIN_BUCKET_SIZE = 256
_START_ALIGNMENT = 16  # torch's attention kernels copy a mask whose length is not aligned.


class LayerLayout(NamedTuple):
    """One cache layer's format. The shapes omit the token axis."""

    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None

    def get_start(self, bucket: range) -> int:
        """Return the index of the first token that is stored for the lengths in `bucket`."""
        start = max(0, bucket.start - self.window) if self.window else 0
        return start - start % _START_ALIGNMENT

    def count_bytes(self, bucket: range) -> int:
        token_size = sum(torch.Size(shape).numel() for shape in (self.key_shape, self.value_shape))
        return token_size * (bucket.stop - self.get_start(bucket)) * self.dtype.itemsize


def get_cache_layout(cache: Cache) -> tuple[LayerLayout, ...] | None:
    """Return the layout of `cache`, or None unless it is a plain, non-empty `DynamicCache`."""
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    length = cache.get_seq_length()
    layouts = []
    layer: Any
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return None
        if not length or layer.get_seq_length() != length or getattr(layer, "record_past", False):
            return None
        window = layer.sliding_window if layer.is_sliding else None
        stored_count = min(length, window - 1) if window else length
        shapes = layer.keys.shape, layer.values.shape
        if any(len(shape) != 4 or shape[2] != stored_count for shape in shapes):
            return None
        key_shape, value_shape = ((*shape[:2], shape[3]) for shape in shapes)
        layouts.append(LayerLayout(key_shape, value_shape, layer.keys.dtype, window))
    return tuple(layouts) or None


def find_bucket(length: int, layouts: Sequence[LayerLayout]) -> range:
    """Return the cache lengths that share their storage size with `length`.

    Beyond the first buckets, at most a fifth of the storage is unused. A bucket also ends where a
    sliding window fills, so that one step is representative of the whole bucket.
    """
    size = max(_MIN_BUCKET_SIZE, 1 << length.bit_length() >> 3)
    start = length - length % size
    bounds = {start, start + size, *(layout.window for layout in layouts if layout.window)}
    return range(
        max(bound for bound in bounds if bound <= length),
        min(bound for bound in bounds if bound > length),
    )


class KVStorage:
    """The keys and values of a cache whose length is in `bucket`, at fixed addresses."""

    def __init__(self, layouts: Sequence[LayerLayout], bucket: range, device: torch.device) -> None:
        self._layouts = layouts
        self._starts = [layout.get_start(bucket) for layout in layouts]
        self._tensors = [
            [
                torch.empty(
                    (batch_size, head_count, bucket.stop - start, head_size),
                    dtype=layout.dtype,
                    device=device,
                )
                for batch_size, head_count, head_size in (layout.key_shape, layout.value_shape)
            ]
            for layout, start in zip(layouts, self._starts, strict=True)
        ]
        self._views: list[torch.Tensor] = []
        self.length = torch.zeros((), dtype=torch.long, device=device)
        """The number of tokens before the current step."""

    def create_step_cache(self) -> "StepCache":
        """Return a cache for one forward pass of one token."""
        layers = zip(self._tensors, self._starts, self._layouts, strict=True)
        return StepCache(
            layers=[
                _StepLayer(tensors, self.length, start, is_sliding=bool(layout.window))
                for tensors, start, layout in layers
            ]
        )

    def is_attached(self, cache: DynamicCache) -> bool:
        """Return whether `cache` still holds exactly the views that `attach` gave it."""
        tensors = _list_tensors(cache)
        return len(tensors) == len(self._views) > 0 and all(map(is_, tensors, self._views))

    def copy_from(self, cache: DynamicCache, *, fill_value: float = 0) -> None:
        """Copy `cache` in, and set every other slot to `fill_value`."""
        length = cache.get_seq_length()
        layer: Any
        for layer, tensors, start in zip(cache.layers, self._tensors, self._starts, strict=True):
            stop = length - start
            for source, tensor in zip((layer.keys, layer.values), tensors, strict=True):
                # `source` may be a view of `tensor`.
                padding = (0, 0, stop - source.shape[2], tensor.shape[2] - stop)
                tensor.copy_(torch.nn.functional.pad(source, padding, value=fill_value))

    def attach(self, cache: DynamicCache, length: int) -> None:
        """Make `cache` a view of the first `length` tokens."""
        layer: Any
        for layer, tensors, start in zip(cache.layers, self._tensors, self._starts, strict=True):
            count = length
            if layer.is_sliding:
                layer.cumulative_length = length
                count = min(length, layer.sliding_window - 1)
            layer.keys = tensors[0].narrow(2, length - count - start, count)
            layer.values = tensors[1].narrow(2, length - count - start, count)
        self._views = _list_tensors(cache)

    def detach(self, cache: DynamicCache | None) -> None:
        """Give `cache`, unless it has been freed, its own memory."""
        layer: Any
        for layer in cache.layers if cache is not None and self._views else ():
            if layer.is_initialized:
                layer.keys = layer.keys.clone()
                layer.values = layer.values.clone()
        self._views = []


def _list_tensors(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class StepCache(Cache):
    """The view of a `KVStorage` that the model receives. It copies the states that it is given."""


class _StepLayer(CacheLayerMixin):
    """Reports its length as a device tensor, so that a graph cannot record it as a constant."""

    is_compileable = True

    def __init__(
        self, tensors: Sequence[torch.Tensor], length: torch.Tensor, start: int, *, is_sliding: bool
    ) -> None:
        self.keys: torch.Tensor = tensors[0]
        self.values: torch.Tensor = tensors[1]
        self.is_initialized = True
        self.is_sliding = is_sliding
        self._length = length
        self._start = start
        self._is_updated = False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Do nothing, because the storage is preallocated."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._is_updated:
            raise RuntimeError("The model updates one cache layer twice in a step.")
        self._is_updated = True
        index = self.get_slot_index()
        self.keys.index_copy_(2, index, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, index, value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_slot_index(self) -> torch.Tensor:
        """Return the current token's index in `keys` and `values`, with shape [1]."""
        return (self._length - self._start if self._start else self._length).view(1)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], self._start

    def get_seq_length(self) -> Any:
        return self._length + int(self._is_updated)

    def get_max_length(self) -> int:
        return self._start + self.keys.shape[2]

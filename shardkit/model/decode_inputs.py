"""The inputs of continuous batching's decode steps, padded to a few shapes at fixed addresses.

A padding request has one query and no keys. It writes to the cache slot that transformers reserves
for padding.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardkit.model.packed_attention import PackedLayout

_MIN_KEY_COUNT = 1024


class DecodeShape(NamedTuple):
    request_count: int
    key_counts: tuple[int, ...]
    """For each type of layer, the keys of all requests."""


def get_decode_shape(inputs: Mapping[str, Any]) -> DecodeShape | None:
    """Return the padded shape of a step, or None unless it appends one token to each cache."""
    key_counts = list(map(len, inputs["read_index"]))
    if inputs["max_length_q"] > 1 or not all(key_counts):
        return None
    return DecodeShape(
        _round_up(inputs["input_ids"].shape[1]),
        tuple(_round_up(max(count, _MIN_KEY_COUNT)) for count in key_counts),
    )


def _round_up(count: int) -> int:
    """Return the first of 1, 2, 3, 4, 6, 8, 12, 16, 24... that is at least `count`."""
    return count + -count % max(1, 1 << count.bit_length() >> 2)


class DecodeInputs:
    def __init__(self, shape: DecodeShape, inputs: Mapping[str, Any]) -> None:
        """`inputs` are those of any step with this `shape`."""
        self._allocators = inputs["cache"].cache_allocators
        count = shape.request_count
        input_ids = inputs["input_ids"]
        query_offsets = torch.arange(count + 1, dtype=input_ids.dtype, device=input_ids.device)
        key_offsets = {name: torch.empty_like(query_offsets) for name in self._allocators}
        self.arguments = {
            **inputs,
            "input_ids": input_ids.new_empty(1, count),
            "position_ids": input_ids.new_empty(1, count),
            "logits_indices": input_ids.new_empty(count),
            "cu_seq_lens_q": query_offsets,
            "cu_seq_lens_k": key_offsets,
            "write_index": [indices.new_empty(count) for indices in inputs["write_index"]],
            "read_index": [
                indices.new_empty(key_count)
                for indices, key_count in zip(inputs["read_index"], shape.key_counts, strict=True)
            ],
            "packed_layouts": {
                layer_index: PackedLayout([], query_offsets, key_offsets[name])
                for name, allocator in self._allocators.items()
                for layer_index in allocator.layer_indices
            },
        }
        if "logits_to_keep" in inputs:
            self.arguments["logits_to_keep"] = self.arguments["logits_indices"]

    def copy_from(self, inputs: Mapping[str, Any]) -> None:
        for name in ("input_ids", "position_ids", "logits_indices"):
            _copy_and_pad(self.arguments[name], inputs[name], 0)
        for layer_type, allocator in self._allocators.items():
            offsets = inputs["cu_seq_lens_k"][layer_type]
            _copy_and_pad(self.arguments["cu_seq_lens_k"][layer_type], offsets, offsets[-1])
            for name, padding in (
                ("write_index", allocator.write_trash_index),
                ("read_index", allocator.read_trash_index),
            ):
                index = allocator.index
                _copy_and_pad(self.arguments[name][index], inputs[name][index], padding)


def _copy_and_pad(buffer: torch.Tensor, values: torch.Tensor, padding: torch.Tensor | int) -> None:
    buffer[..., : values.shape[-1]] = values
    buffer[..., values.shape[-1] :] = padding

"""One decode step's arguments, and the static buffers that a graph reads them from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shardkit.model.patching import Method
from shardkit.model.static_cache import KVStorage, LayerLayout, find_bucket, get_cache_layout
from shardkit.runtime.decode.attention import DecodeAttentionMode

if TYPE_CHECKING:
    from transformers import DynamicCache

_MAX_BATCH_SIZE = 256
_INPUT_NAMES = ("input_ids", "position_ids", "attention_mask", "cache")
_OPTION_NAMES = ("use_cache", "return_dict", "logits_to_keep")


class StepSignature(NamedTuple):
    """The values that a graph records as constants. Steps with equal signatures share a graph."""

    batch_size: int
    bucket: range
    layouts: tuple[LayerLayout, ...]
    has_position_ids: bool
    options: dict[str, Any]

    @property
    def shape(self) -> tuple[int, range]:
        return self.batch_size, self.bucket

    def count_cache_bytes(self) -> int:
        return sum(layout.count_bytes(self.bucket) for layout in self.layouts)


class DecodeStep(NamedTuple):
    signature: StepSignature
    input_ids: torch.Tensor
    position_ids: torch.Tensor | None
    attention_mask: torch.Tensor | None
    cache: "DynamicCache"
    cache_length: int


def parse_step(arguments: Mapping[str, Any], buffers: "StepBuffers | None") -> DecodeStep | None:
    """Return None unless `arguments` append one token to each sequence, and request only logits.

    `buffers` are those of the previous step.
    """
    input_ids, position_ids, mask, cache = (arguments.get(name) for name in _INPUT_NAMES)
    options = {name: value for name, value in arguments.items() if name not in _INPUT_NAMES}
    if not all(
        type(value) in (int, bool) if name in _OPTION_NAMES else value is None or value is False
        for name, value in options.items()
    ):
        return None
    if input_ids is None or cache is None or not options.get("use_cache"):
        return None
    batch_size = len(input_ids)
    if input_ids.shape != (batch_size, 1) or batch_size > _MAX_BATCH_SIZE:
        return None
    if position_ids is not None and (
        position_ids.shape not in ((batch_size, 1), (1, 1)) or position_ids.is_floating_point()
    ):
        return None
    is_attached = buffers is not None and buffers.storage.is_attached(cache)
    layouts = buffers.signature.layouts if buffers and is_attached else get_cache_layout(cache)
    if layouts is None:
        return None
    length = cache.get_seq_length()
    if mask is not None and getattr(mask, "shape", None) != (batch_size, length + 1):
        return None
    signature = StepSignature(
        batch_size, find_bucket(length, layouts), layouts, position_ids is not None, options
    )
    return DecodeStep(signature, input_ids, position_ids, mask, cache, length)


class StepBuffers:
    """The inputs of all steps with one signature, at fixed addresses."""

    # A later call outside inference mode could not write to inference tensors.
    @torch.inference_mode(False)
    def __init__(self, signature: StepSignature, device: torch.device) -> None:
        self.signature = signature
        self.storage = KVStorage(signature.layouts, signature.bucket, device)
        self._input_ids = torch.zeros(signature.batch_size, 1, dtype=torch.long, device=device)
        self._position_ids = torch.zeros_like(self._input_ids)
        self._attention_mask = self._input_ids.new_zeros(
            signature.batch_size, signature.bucket.stop
        )

    def copy_from(self, step: DecodeStep, *, fill_value: float = 0) -> None:
        """Copy the step's inputs in. Unused cache slots are set to `fill_value`."""
        if not self.storage.is_attached(step.cache):
            self.storage.copy_from(step.cache, fill_value=fill_value)
            self._attention_mask.zero_()
        self.storage.length.fill_(step.cache_length)
        self._input_ids.copy_(step.input_ids)
        if step.position_ids is not None:
            self._position_ids.copy_(step.position_ids)
        mask = 1 if step.attention_mask is None else step.attention_mask
        self._attention_mask[:, : step.cache_length + 1] = mask

    def compute_logits(self, forward: Method) -> torch.Tensor:
        """Run the step, and write its keys and values to the storage."""
        positions = {"position_ids": self._position_ids} if self.signature.has_position_ids else {}
        with DecodeAttentionMode():
            output = forward(
                input_ids=self._input_ids,
                attention_mask=self._attention_mask,
                cache=self.storage.create_step_cache(),
                **positions,
                **self.signature.options,
            )
        logits: torch.Tensor = output.logits
        return logits

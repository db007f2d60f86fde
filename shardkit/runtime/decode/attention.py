"""Masked attention for few queries over many keys.

Given a mask, torch selects a kernel that runs one thread block per sequence and KV head. In a small
batch, most of the GPU is then idle, and 4,000 keys take as long as reading a 7B model's weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_MIN_KEY_COUNT = 512
_MAX_THREAD_BLOCKS = 128


class DecodeAttentionMode(TorchFunctionMode):
    """In this thread, computes such calls of `scaled_dot_product_attention` as matrix products."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is scaled_dot_product_attention:
            function = _compute_attention
        return function(*args, **kwargs or {})


def _compute_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    scale: float | None = None,
    **options: Any,
) -> torch.Tensor:
    batch_shape = query.shape[:-2]
    if (
        attn_mask is None
        or any((*args, *options.values()))
        or not batch_shape == key.shape[:-2] == value.shape[:-2]
        or key.shape[-2] < _MIN_KEY_COUNT
        or batch_shape.numel() > _MAX_THREAD_BLOCKS
    ):
        options["scale"] = scale
        return scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    query, key, value = (states.flatten(0, -3) for states in (query, key, value))
    # Real scores exceed the range and the precision of 16 bits.
    if query.itemsize == 2:
        scores = torch.bmm(query, key.mT, out_dtype=torch.float32)
    else:
        scores = torch.bmm(query, key.mT)
    scores = scores.unflatten(0, batch_shape)
    if attn_mask.dtype == torch.bool:
        scores = torch.where(attn_mask, scores * scale, -torch.inf)
    else:
        scores = torch.add(attn_mask, scores, alpha=scale)
    weights = scores.softmax(-1).to(value.dtype).flatten(0, -3)
    return torch.bmm(weights, value).unflatten(0, batch_shape)

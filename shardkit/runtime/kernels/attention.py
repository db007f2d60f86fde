"""Attention between the fused projections.

DeepSpeed's attention kernel is not used because it silently produces wrong tokens. It rounds scores
to 16 bits and masks with -10,000, while real scores can be far lower (pythia-70m: -170,000), and
its sliding window is one token too short when decoding. torch's kernels keep scores in float32.
They also let the fused layers share transformers' cache, masks and rotary embeddings with the TP
layers.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention

from shardkit.model.static_cache import StepCache
from shardkit.plan.family import DecoderLayerSpec
from shardkit.plan.sharding_spec import HeadAssignment
from shardkit.runtime.parallel.attention import slice_local_heads

if TYPE_CHECKING:
    from transformers import Cache

Rotation = tuple[tuple[torch.Tensor, ...], tuple[int, ...]]
"""`((cos, sin), (rotary_dim,))`, or two empty tuples for a model without rotary embeddings."""
SUPPORTED_ATTENTION_IMPLEMENTATIONS = ("sdpa", "eager")
"""The transformers attention implementations that `SelfAttention` is equivalent to."""
_SHARED_ARGUMENTS = ("attention_mask", "position_embeddings", "alibi")


@cache  # Never evicted, because CUDA graphs hold pointers to these tensors.
def _get_rotary_pair_indices(
    head_size: int, rotary_dim: int, is_adjacent: bool, device: torch.device
) -> torch.Tensor:
    """Return, for each dimension of a head, the index of the dimension that it is rotated with."""
    pair_indices = [
        index ^ 1 if is_adjacent else (index + rotary_dim // 2) % rotary_dim
        for index in range(rotary_dim)
    ]
    return torch.tensor([*pair_indices, *range(rotary_dim, head_size)], device=device)


class ForwardContext:
    """The values that all layers of one forward pass share, so that they are computed once."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.arguments: list[Any] = [arguments.get(name) for name in _SHARED_ARGUMENTS]
        self.mask, self.position_embeddings, self.alibi = self.arguments
        self.bias_by_window: dict[int | None, torch.Tensor | None] = {}
        self.rotation: Rotation | None = None

    def matches(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether a layer's `arguments` hold the same objects as this context."""
        return all(map(is_, map(arguments.get, _SHARED_ARGUMENTS), self.arguments))


class SelfAttention:
    """Computes one layer's attention for this rank's heads from the fused QKV projection."""

    def __init__(
        self,
        head_assignment: HeadAssignment,
        layer_spec: DecoderLayerSpec,
        *,
        rank: int,
        is_interleaved: bool,
        layer_index: int,
    ) -> None:
        """If `is_interleaved`, the QKV output is ordered by head, with q, k and v inside each.
        Otherwise all queries come first, then all keys, then all values."""
        self.head_assignment = head_assignment
        self.rank = rank
        self.is_interleaved = is_interleaved
        self.layer_spec = layer_spec
        self.layer_index = layer_index
        self.head_count = head_assignment.ranks[rank].count
        self.kv_head_count = len(head_assignment.ranks[rank].kv)
        self.head_size = head_assignment.size

    def split_qkv(self, qkv: torch.Tensor, *rotation: Any) -> tuple[torch.Tensor, ...]:
        """Return q, k and v, each [batch, heads, tokens, head_size], from `qkv` of shape [batch,
        tokens, QKV width]. Head norms and `rotation` are applied to q and k."""
        batch_size, token_count, _ = qkv.shape
        head_count = self.head_count
        kv_head_count = self.kv_head_count
        layer_spec = self.layer_spec
        if self.is_interleaved:
            qkv = (
                qkv.view(batch_size, token_count, head_count, 3, self.head_size)
                .transpose(2, 3)
                .flatten(2)
            )
        qkv = qkv.view(batch_size, token_count, -1, self.head_size).transpose(1, 2)
        query_key, value = qkv.split_with_sizes((head_count + kv_head_count, kv_head_count), 1)
        if layer_spec.head_norms:
            pairs = zip(
                query_key.split_with_sizes((head_count, kv_head_count), 1),
                layer_spec.head_norms,
                strict=True,
            )
            normalized = [
                rms_norm(states, (self.head_size,), norm.weight, norm.variance_epsilon)
                for states, norm in pairs
            ]
            query_key = torch.cat(normalized, dim=1)
        if rotation:
            cos, sin, rotary_dim = rotation
            pair_indices = _get_rotary_pair_indices(
                self.head_size, rotary_dim, bool(layer_spec.paired_rotary), qkv.device
            )
            query_key = torch.addcmul(
                query_key * cos, query_key.index_select(-1, pair_indices), sin
            )
        return *query_key.split_with_sizes((head_count, kv_head_count), 1), value

    def compute_attention(
        self, qkv: Sequence[torch.Tensor], context: ForwardContext, kv_cache: "Cache | None"
    ) -> torch.Tensor:
        """Return [batch, tokens, query heads * head_size] from the result of `split_qkv`."""
        query, key, value = qkv
        (batch_size, head_count, token_count, _) = query.shape
        kv_head_count = self.kv_head_count
        layer_spec = self.layer_spec
        if kv_cache is not None:
            key, value = kv_cache.update(key, value, self.layer_index)
        if layer_spec.window not in context.bias_by_window:
            context.bias_by_window[layer_spec.window] = self._compute_bias(
                context, query, key.shape[2], kv_cache
            )
        bias = context.bias_by_window[layer_spec.window]
        if token_count == 1 and (bias is None or bias.shape[1] == 1):
            # Treat the query heads of a group as tokens, to avoid repeating the KV cache.
            query = query.reshape(batch_size, kv_head_count, -1, self.head_size)
            output = scaled_dot_product_attention(query, key, value, bias, scale=layer_spec.scale)
            return output.reshape(batch_size, 1, -1)
        if head_count != kv_head_count:
            key, value = (
                states.repeat_interleave(head_count // kv_head_count, 1) for states in (key, value)
            )
        output = scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=layer_spec.scale
        )
        return output.transpose(1, 2).reshape(batch_size, token_count, -1)

    def compute_rotation(self, context: ForwardContext, hidden_states: torch.Tensor) -> Rotation:
        """Return `(cos, sin)` and `rotary_dim` for `x * cos + x[..., pair_indices] * sin`.

        `sin` is already negated for the first element of each pair.
        """
        if rotary_dim := self.layer_spec.paired_rotary:
            sin, cos = context.position_embeddings  # GPT-J passes sin first.
            cos = cos.repeat_interleave(2, dim=-1)
            sin = torch.stack([-sin, sin], dim=-1).flatten(-2)
        elif context.position_embeddings is not None:
            cos, sin = context.position_embeddings
            rotary_dim = cos.shape[-1]
            sin = torch.cat([-sin[..., : rotary_dim // 2], sin[..., rotary_dim // 2 :]], dim=-1)
        else:
            return (), ()
        if unrotated_dim := self.head_size - rotary_dim:
            cos = pad(cos, (0, unrotated_dim), value=1.0)
            sin = pad(sin, (0, unrotated_dim))
        return (cos[:, None].to(hidden_states.dtype), sin[:, None].to(hidden_states.dtype)), (
            rotary_dim,
        )

    def _compute_bias(
        self, context: ForwardContext, query: torch.Tensor, key_count: int, kv_cache: "Cache | None"
    ) -> torch.Tensor | None:
        """Return the bias to add to the attention scores, or None for plain causal attention."""
        bias = context.mask
        window = self.layer_spec.window
        query_count = query.shape[2]
        exceeds_window = window is not None and key_count > window
        if bias is None and not exceeds_window and context.alibi is None:
            return None
        key_positions = torch.arange(key_count, device=query.device)
        query_positions = key_positions[-query_count:, None]
        if isinstance(kv_cache, StepCache):  # Its last slots are unused.
            query_positions = kv_cache.layers[self.layer_index].get_slot_index()[:, None]
        if bias is None:
            bias = (key_positions <= query_positions)[None, None]
        if bias.dtype == torch.bool:
            bias = torch.where(bias, 0.0, -torch.inf)
        bias = bias[..., :key_count].to(query.dtype)
        # Mask with -inf, because even the lowest float16 value may not outweigh a real score.
        bias = bias.masked_fill(bias <= torch.finfo(query.dtype).min, -torch.inf)
        if window is not None and exceeds_window:
            bias = bias.masked_fill(query_positions - key_positions >= window, -torch.inf)
        # A padding token attends to no key, so its row must be made finite.
        bias = bias.masked_fill(bias.amax(-1, keepdim=True).isneginf(), 0)
        if context.alibi is not None:
            alibi = slice_local_heads(context.alibi, 0, self.head_assignment, self.rank)
            bias = bias + alibi.reshape(-1, self.head_count, 1, key_count)
        return bias

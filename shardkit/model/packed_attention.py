"""Attention over requests that are packed along one axis, as in continuous batching.

Without flash attention, transformers compares every query with every key of the batch under a
mask. Here a query meets only its own request's keys. On a GPU, one kernel serves all decoding
requests, and reads nothing to the host, as CUDA graphs require.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from shardkit.errors import ShardkitError
from shardkit.model.kernel_check import can_use_kernel, run_checked_kernel

ATTENTION_NAME = "shardkit_packed"
_QUERY_CHUNK_SIZE = 128
_MIN_SCORE = torch.finfo(torch.float32).min


class Prefill(NamedTuple):
    """A request with several queries, which belong to its last keys."""

    queries: slice
    keys: slice
    mask: torch.Tensor | None
    """Which keys each query sees. None if the request has no cache, and no key leaves a window."""


class PackedLayout(NamedTuple):
    """The requests of one forward pass, for all layers with the same window."""

    prefills: list[Prefill]
    query_offsets: torch.Tensor
    """The cumulative query counts of all requests, starting with 0."""
    key_offsets: torch.Tensor


def create_layout(
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    lengths: Sequence[tuple[int, int]],
    *,
    window: int | None,
) -> PackedLayout:
    """The offsets are on the device. `lengths` holds each request's query and key count."""
    prefills = []
    query_start = 0
    key_start = 0
    for query_length, key_length in lengths:
        if query_length > 1:
            mask = None
            if key_length > query_length or key_length > (window or key_length):
                mask = _create_causal_mask(query_length, key_length, window, key_offsets.device)
            queries = slice(query_start, query_start + query_length)
            prefills.append(Prefill(queries, slice(key_start, key_start + key_length), mask))
        query_start += query_length
        key_start += key_length
    return PackedLayout(prefills, query_offsets, key_offsets)


def _create_causal_mask(
    query_length: int, key_length: int, window: int | None, device: torch.device
) -> torch.Tensor:
    cache_length = key_length - query_length
    mask = torch.ones(query_length, key_length, dtype=torch.bool, device=device).tril_(cache_length)
    return mask if window is None else mask.triu_(cache_length - window + 1)


def compute_packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_layouts: Mapping[int, PackedLayout] | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """A function for transformers' `AttentionInterface`. The states are [1, heads, tokens, width].

    `packed_layouts` is indexed by layer. `s_aux` holds each head's attention sink.
    """
    if packed_layouts is None:
        raise ShardkitError(
            f"{type(module).__name__} was called outside continuous batching, or does not receive "
            "the model's keyword arguments. Stop the manager, and call generate()."
        )
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ShardkitError(
            f"{type(module).__name__} uses its own attention mask or bias, which continuous "
            "batching does not support. Call generate() with a padded batch."
        )
    layout = packed_layouts[vars(module)["layer_idx"]]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = _Scoring(scale, softcap, None if s_aux is None else s_aux.float())
    # [KV heads, query heads per KV head, tokens, width]
    queries = query[0].unflatten(0, (key.shape[1], -1))
    if not layout.prefills:
        output = _attend_in_decode(queries, key[0], value[0], layout, scoring)
        return output.flatten(1, 2)[None], None
    output = query.new_empty(query.shape[2], *queries.shape[:2], value.shape[-1])
    if len(layout.prefills) < len(layout.query_offsets) - 1:
        decode_output = _attend_in_decode(queries, key[0], value[0], layout, scoring)
        output[layout.query_offsets[:-1]] = decode_output
    for prefill in layout.prefills:
        states = queries[:, :, prefill.queries], key[0, :, prefill.keys], value[0, :, prefill.keys]
        output[prefill.queries] = _attend_in_request(*states, prefill.mask, scoring)
    return output.flatten(1, 2)[None], None


class _Scoring(NamedTuple):
    scale: float
    softcap: float | None
    sinks: torch.Tensor | None


def _attend_in_decode(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    layout: PackedLayout,
    scoring: _Scoring,
) -> torch.Tensor:
    """Return one output for each request, which is 0 unless it has one query and some keys."""
    run_reference = partial(_attend_in_each_request, queries, keys, values, layout, scoring)
    if not can_use_kernel(queries, keys, values):
        return run_reference()

    def run_kernel() -> torch.Tensor:
        from shardkit.model.decode_attention_kernel import compute_decode_attention

        offsets = layout.query_offsets, layout.key_offsets
        return compute_decode_attention(queries, keys, values, *offsets, **scoring._asdict())

    constants = (queries.shape[1], keys.shape[-1], values.shape[-1], scoring.softcap)
    return run_checked_kernel(
        run_kernel, run_reference, name="attention", constants=constants, inputs=queries
    )


def _attend_in_each_request(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    layout: PackedLayout,
    scoring: _Scoring,
) -> torch.Tensor:
    """Reading the offsets fails in a capture, which would record the lengths as constants."""
    query_bounds = list(pairwise(layout.query_offsets.tolist()))
    key_bounds = pairwise(layout.key_offsets.tolist())
    output = values.new_zeros(len(query_bounds), *queries.shape[:2], values.shape[-1])
    for index, ((query_start, query_stop), (start, stop)) in enumerate(
        zip(query_bounds, key_bounds, strict=True)
    ):
        if query_stop == query_start + 1 and stop > start:
            states = (
                queries[:, :, query_start:query_stop],
                keys[:, start:stop],
                values[:, start:stop],
            )
            output[index] = _attend_in_request(*states, None, scoring)
    return output


def _attend_in_request(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: _Scoring,
) -> torch.Tensor:
    """Return [tokens, KV heads, query heads per KV head, width]."""
    keys, values = (
        states[:, None].expand(-1, queries.shape[1], -1, -1) for states in (keys, values)
    )
    if scoring.softcap is None and scoring.sinks is None:
        is_causal = mask is None and queries.shape[2] > 1
        output = scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=is_causal, scale=scoring.scale
        )
    else:
        output = _attend_explicitly(queries, keys, values, mask, scoring)
    return output.movedim(2, 0)


def _attend_explicitly(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: _Scoring,
) -> torch.Tensor:
    """torch's kernels have no soft cap or sinks. Chunks of queries bound the size of the scores."""
    if mask is None:
        mask = _create_causal_mask(queries.shape[2], keys.shape[2], None, keys.device)
    outputs = []
    for chunk, chunk_mask in zip(
        queries.split(_QUERY_CHUNK_SIZE, 2), mask.split(_QUERY_CHUNK_SIZE), strict=True
    ):
        # Real scores exceed the range and the precision of 16 bits.
        scores = (chunk.float() * scoring.scale) @ keys.float().mT
        if scoring.softcap is not None:
            scores = scoring.softcap * (scores / scoring.softcap).tanh()
        normalizers = scores.masked_fill_(~chunk_mask, _MIN_SCORE).logsumexp(-1, keepdim=True)
        if scoring.sinks is not None:
            normalizers = normalizers.logaddexp(scoring.sinks.view(len(keys), -1, 1, 1))
        outputs.append((scores - normalizers).exp_().to(values.dtype) @ values)
    return torch.cat(outputs, 2)


AttentionInterface.register(ATTENTION_NAME, compute_packed_attention)

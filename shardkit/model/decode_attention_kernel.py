"""Attention of one query per request over packed keys, as a Triton kernel.

It takes the requests' lengths from device memory, so a CUDA graph of it holds for any lengths.
"""

import torch
import triton
import triton.language as tl

from shardkit.model.kernel_check import COMPILER_OPTIONS, MIN_BLOCK_COUNT

_MAX_SPLIT_COUNT = 16
_MIN_TILE_SIZE = 16  # Of a matrix product.
_KEY_TILE_ELEMENTS = 8192
_MIN_SCORE = tl.constexpr(-1e30)


def compute_decode_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    *,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Return [requests, KV heads, group, width], which is 0 for a request with several queries.

    `queries` is [KV heads, group, tokens, width], and `keys` and `values` are [KV heads, tokens,
    width]. A request's keys are split among several blocks, whose results are weighted here.
    """
    head_count, group_size, _, key_width = queries.shape
    value_width = values.shape[-1]
    request_count = len(query_offsets) - 1
    split_count = min(triton.cdiv(MIN_BLOCK_COUNT, request_count * head_count), _MAX_SPLIT_COUNT)
    shape = request_count, head_count, split_count, group_size
    outputs = queries.new_empty(*shape, value_width, dtype=torch.float32)
    normalizers = outputs.new_empty(shape)
    tile_group, tile_key_width, tile_value_width = (
        max(_MIN_TILE_SIZE, triton.next_power_of_2(size))
        for size in (group_size, key_width, value_width)
    )
    _attend_to_split[shape[:3]](
        queries,
        keys,
        values,
        queries.stride(),
        keys.stride(),
        values.stride(),
        query_offsets,
        key_offsets,
        outputs,
        normalizers,
        float(scale),
        softcap,
        group_size,
        key_width,
        value_width,
        tile_group,
        tile_key_width,
        tile_value_width,
        tile_keys=max(_MIN_TILE_SIZE, _KEY_TILE_ELEMENTS // max(128, tile_key_width)),
        **COMPILER_OPTIONS,
    )
    if sinks is not None:  # A sink is a split whose output is 0.
        sinks = sinks.view(head_count, 1, group_size).expand(request_count, -1, -1, -1)
        normalizers = torch.cat([normalizers, sinks], 2)
    weights = normalizers.softmax(2)[:, :, :split_count, :, None]
    return (outputs * weights).sum(2).to(values.dtype)


@triton.jit
def _attend_to_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    outputs: tl.tensor,
    normalizers: tl.tensor,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    group_size: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile_group: tl.constexpr,
    tile_key_width: tl.constexpr,
    tile_value_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Write one split's attention output, and the logarithm of its softmax denominator."""
    request = tl.program_id(0)
    head = tl.program_id(1).to(tl.int64)
    split_index = tl.program_id(2)
    split_count = tl.num_programs(2)
    query_index = tl.load(query_offsets + request)
    key_start = tl.load(key_offsets + request)
    key_count = tl.load(key_offsets + request + 1) - key_start
    key_count = tl.where(tl.load(query_offsets + request + 1) == query_index + 1, key_count, 0)
    split_size = tl.cdiv(key_count, split_count * tile_keys) * tile_keys
    split_stop = tl.minimum((split_index + 1) * split_size, key_count)

    group = tl.arange(0, tile_group)
    key_features = tl.arange(0, tile_key_width)
    value_features = tl.arange(0, tile_value_width)
    query = tl.load(
        queries
        + head * query_strides[0]
        + group[:, None] * query_strides[1]
        + query_index * query_strides[2]
        + key_features[None, :] * query_strides[3],
        (group < group_size)[:, None] & (key_features < key_width)[None, :],
        0,
    )
    keys += head * key_strides[0] + key_features[:, None] * key_strides[2]
    values += head * value_strides[0] + value_features[None, :] * value_strides[2]

    maxima = tl.full((tile_group,), _MIN_SCORE, tl.float32)
    sums = tl.full((tile_group,), 0, tl.float32)
    output = tl.full((tile_group, tile_value_width), 0, tl.float32)
    for first_position in range(split_index * split_size, split_stop, tile_keys):
        positions = first_position + tl.arange(0, tile_keys)
        is_key = positions < split_stop
        indices = (key_start + positions).to(tl.int64)
        key_mask = (key_features < key_width)[:, None] & is_key[None, :]
        scores = tl.dot(query, tl.load(keys + indices[None, :] * key_strides[1], key_mask, 0))
        scores *= scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)  # A hyperbolic tangent.
        scores = tl.where(is_key[None, :], scores, _MIN_SCORE)

        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        decay = tl.exp(maxima - new_maxima)
        weights = tl.exp(scores - new_maxima[:, None])
        maxima = new_maxima
        sums = sums * decay + tl.sum(weights, 1)
        value_mask = is_key[:, None] & (value_features < value_width)[None, :]
        value = tl.load(values + indices[:, None] * value_strides[1], value_mask, 0)
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None])

    sums = tl.where(sums == 0, 1, sums)  # The split is empty.
    rows = ((request * tl.num_programs(1) + head) * split_count + split_index) * group_size + group
    tl.store(normalizers + rows, maxima + tl.log(sums), group < group_size)
    tl.store(
        outputs + rows[:, None] * value_width + value_features[None, :],
        output / sums[:, None],
        (group < group_size)[:, None] & (value_features < value_width)[None, :],
    )

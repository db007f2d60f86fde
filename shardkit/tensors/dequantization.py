"""The reference decoder of every `QuantizationScheme`.

It is elementwise, so a value does not depend on the slice that is decoded. It neither reads a
tensor on the host nor copies one to the device, so a CUDA graph can capture it.
"""

from collections.abc import Mapping
from math import gcd

import torch

from shardkit.plan.quantization import BIT_COUNTS, Encoding, FeatureAxis, QuantizationScheme
from shardkit.plan.sharding_spec import Ranges


def dequantize(
    scheme: QuantizationScheme,
    tensors: Mapping[str, torch.Tensor],
    rows: Ranges,
    columns: Ranges,
    *,
    batch_axis_count: int = 0,
) -> torch.Tensor:
    """Return the `rows` and `columns` of a matrix in float32, after any batch axes.

    `tensors` holds, by suffix, the indices that `FeatureAxis.map_ranges` gives for those ranges
    along each of `scheme.get_split_axes`.
    """
    values = {}
    for suffix, layout in scheme.tensors.items():
        if layout.role == "metadata":
            continue
        grid = _arrange_as_grid(tensors[suffix], layout.rows, batch_axis_count)
        packed_axis = -2 if layout.rows and layout.rows.packing > 1 else -1
        grid = _decode(grid.movedim(packed_axis, -1), layout.encoding).movedim(-1, packed_axis)
        row_axis, column_axis = scheme.get_split_axes(suffix)
        if row_axis:
            grid = _select_features(grid, -2, row_axis, rows, step=1)
        if column_axis:
            step = gcd(column_axis.group_size, *(bound for each in columns for bound in each))
            grid = _select_features(grid, -1, column_axis, columns, step=step)
        if layout.role == "zero_point":
            grid = grid.float() + scheme.zero_offset
            if layout.encoding != "plain":
                grid %= 2 ** BIT_COUNTS[layout.encoding]
        values[layout.role] = grid

    weight = values["codes"].to(torch.float32, memory_format=torch.contiguous_format)
    scale = values["scale"].float()
    if "global_scale" in values:
        scale = scale / values["global_scale"].float()
    if scheme.scale_divisor != 1:
        scale = scale / scheme.scale_divisor
    zero_point = values.get("zero_point")
    if "group_index" in values:
        group_index = values["group_index"].long().expand(weight.shape)
        scale = scale.gather(-1, group_index)
        zero_point = None if zero_point is None else zero_point.gather(-1, group_index)
    groups = weight.unflatten(-1, (scale.shape[-1], -1))
    if zero_point is not None:
        groups -= zero_point[..., None]
    elif scheme.zero_offset:
        groups -= scheme.zero_offset
    groups *= scale[..., None]
    return weight


def _arrange_as_grid(
    tensor: torch.Tensor, rows: FeatureAxis | None, batch_axis_count: int
) -> torch.Tensor:
    """Return `tensor` with exactly two axes after the batch axes, for the rows and the columns."""
    if rows:
        tensor = tensor.movedim(batch_axis_count + rows.axis, batch_axis_count)
    row_count = tensor.shape[batch_axis_count] if rows else 1
    return tensor.reshape(*tensor.shape[:batch_axis_count], row_count, -1)


def _decode(words: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """Return the numbers that `words` encodes along its last axis."""
    if encoding == "plain":
        return words
    # torch rejects a view of another dtype if an axis of size 1 has an arbitrary stride.
    data = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    if encoding == "uint8":
        return data
    if encoding == "e8m0":
        return torch.exp2(data.float() - 127)
    nibbles = torch.stack((data & 15, data >> 4), -1).flatten(-2)
    if encoding == "uint4":
        return nibbles
    if encoding == "interleaved_uint4":
        return nibbles.unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(-3)
    # Moved to the sign, the lowest exponent bits and the highest significand bit of a float16, the
    # bits of an e2m1 represent its value times 2**-14. That includes the subnormal value.
    bits = nibbles.to(torch.int16)
    return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float().mul_(2**14)


def _select_features(
    grid: torch.Tensor, dim: int, axis: FeatureAxis, ranges: Ranges, *, step: int
) -> torch.Tensor:
    """Return one value along `dim` for every `step` features of `ranges`."""
    if all(bound % axis.divisor == 0 for each in ranges for bound in each):
        return _repeat_values(grid, dim, axis.group_size // step)
    stored_ranges = axis.map_ranges(ranges)
    sections = grid.split([(stop - start) * axis.packing for start, stop in stored_ranges], dim)
    selected = [
        _repeat_values(section, dim, axis.group_size // step).narrow(
            dim, start % axis.divisor // step, (stop - start) // step
        )
        for section, (start, stop) in zip(sections, ranges, strict=True)
    ]
    return torch.cat(selected, dim)


def _repeat_values(grid: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    return grid if count == 1 else grid.repeat_interleave(count, dim)

"""Where the matrix product kernel finds each value of a rank's quantized matrix.

These records are compile-time constants of the kernel. They follow from a `QuantizationScheme`, so
a new format needs no kernel of its own.
"""

from collections.abc import Mapping
from math import gcd, prod
from typing import NamedTuple

import torch

from shardkit.plan.quantization import BIT_COUNTS, FeatureAxis, QuantizationScheme
from shardkit.plan.sharding_spec import Ranges

_MAX_GROUP_ALIGNMENT = 1 << 20
_MAX_ELEMENT_COUNT = 2**31 - 1  # The kernel indexes a matrix with 32 bits.


class AxisLayout(NamedTuple):
    """Feature `i` has the value with the index `(offset + i) // group_size`, and each element of
    the tensor holds `packing` consecutive values. The default is one value for all features."""

    stride: int = 0
    group_size: int = 1
    packing: int = 1
    offset: int = 0


class TensorLayout(NamedTuple):
    suffix: str
    encoding: str
    """An `Encoding`, or "e4m3" for 8-bit floats, which the kernel reads as bytes."""
    expert_stride: int
    rows: AxisLayout
    columns: AxisLayout


class MatrixLayout(NamedTuple):
    """Consecutive rows of a matrix."""

    codes: TensorLayout
    scale: TensorLayout
    zero_point: TensorLayout | None
    global_scale: TensorLayout | None
    group_index: TensorLayout | None
    row_count: int
    column_count: int
    group_alignment: int
    """A power of two. Scales and zero points change only at multiples of this many columns."""
    zero_offset: int
    scale_divisor: int

    @property
    def tensor_layouts(self) -> tuple[TensorLayout | None, ...]:
        return self.codes, self.scale, self.zero_point, self.global_scale, self.group_index


KernelMatrix = tuple[MatrixLayout, Mapping[str, torch.Tensor]]
"""A layout, and the tensors that it describes by suffix."""


def create_matrix_layouts(
    scheme: QuantizationScheme,
    tensors: Mapping[str, torch.Tensor],
    rows: Ranges,
    columns: Ranges,
    *,
    has_experts: bool,
) -> list[MatrixLayout]:
    """Return a layout for each range of `rows`, or no layout if the kernel cannot read the matrix.

    The arguments are those of `dequantize`.
    """
    matrix_sizes = (
        prod(each.shape[1:] if has_experts else each.shape) for each in tensors.values()
    )
    if len(columns) > 1 or max(matrix_sizes) > _MAX_ELEMENT_COUNT:
        return []
    [(column_start, column_stop)] = columns
    layouts = []
    for index, (row_start, row_stop) in enumerate(rows):
        by_role = {
            scheme.tensors[suffix].role: _create_tensor_layout(
                scheme, suffix, tensor, rows[: index + 1], columns, has_experts=has_experts
            )
            for suffix, tensor in tensors.items()
        }
        codes = by_role["codes"]
        if any(axis.offset % axis.packing for axis in (codes.rows, codes.columns)):
            return []
        group_axes = [by_role[role].columns for role in by_role.keys() & {"scale", "zero_point"}]
        alignments = [gcd(axis.group_size, axis.offset) for axis in group_axes if axis.stride]
        layouts.append(
            MatrixLayout(
                codes,
                by_role["scale"],
                by_role.get("zero_point"),
                by_role.get("global_scale"),
                by_role.get("group_index"),
                row_count=row_stop - row_start,
                column_count=column_stop - column_start,
                group_alignment=gcd(_MAX_GROUP_ALIGNMENT, *alignments),
                zero_offset=scheme.zero_offset,
                scale_divisor=scheme.scale_divisor,
            )
        )
    return layouts


def _create_tensor_layout(
    scheme: QuantizationScheme,
    suffix: str,
    tensor: torch.Tensor,
    rows: Ranges,
    columns: Ranges,
    *,
    has_experts: bool,
) -> TensorLayout:
    """Return the layout of the last range of `rows`. `tensor` must be contiguous."""
    stored = scheme.tensors[suffix]
    shape = tensor.shape[1:] if has_experts else tensor.shape
    element_bits = 8 * tensor.itemsize
    packing = element_bits // BIT_COUNTS.get(stored.encoding, element_bits)

    def create_axis_layout(
        axis: FeatureAxis | None, ranges: Ranges, *, is_split: bool
    ) -> AxisLayout:
        if axis is None:
            return AxisLayout()
        offset = 0
        if is_split:
            preceding_count = sum(stop - start for start, stop in axis.map_ranges(ranges[:-1]))
            offset = preceding_count * axis.divisor + ranges[-1][0] % axis.divisor
        stride = prod(shape[axis.axis + 1 :])
        if axis.packing == 1:
            return AxisLayout(stride, axis.group_size, 1, offset)
        # If an index of the axis has several elements, they are the tensor's last axis.
        return AxisLayout(stride * packing // axis.packing, axis.group_size, packing, offset)

    row_axis, column_axis = scheme.get_split_axes(suffix)
    return TensorLayout(
        suffix,
        "e4m3" if tensor.dtype == torch.float8_e4m3fn else stored.encoding,
        prod(shape) if has_experts else 0,
        create_axis_layout(stored.rows, rows, is_split=bool(row_axis)),
        create_axis_layout(stored.columns, columns, is_split=bool(column_axis)),
    )

"""The codes and scales of a weight that is quantized while it is read.

A scale comes from a maximum, and a code from one division, so neither depends on the requested
region, the thread count or the CPU. A thread holds one tile of the weight at a time.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Literal

import numpy as np
import torch

from shardkit import dtypes
from shardkit.plan.quantization_presets import QuantizationPreset
from shardkit.tensors.cast import read_as_torch, view_as_torch
from shardkit.tensors.dependencies import collect_dependencies
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.tensor_source import Region, Shape, TensorSource, TensorValueError

_TILE_ELEMENTS = 1 << 18  # 16 threads then use about 200 MB.
_MAX_CACHED_TILES = 1 << 14  # About 10 MB of scales, for 8 GB of 16-bit weights.
_ZERO_GROUP_SCALE = 2.0**-24  # The smallest number that is positive in every dtype.
_Range = tuple[int, int]


class ScaleCache:
    """The scales of the most recently computed tiles of rows.

    Without it, each rank that stores some columns of a row would read all of the row.
    """

    def __init__(self) -> None:
        self._scales: dict[object, np.ndarray] = {}
        self._lock = threading.Lock()

    def get(self, key: object) -> np.ndarray | None:
        return self._scales.get(key)

    def add(self, key: object, scales: np.ndarray) -> None:
        with self._lock:
            self._scales[key] = scales
            if len(self._scales) > _MAX_CACHED_TILES:
                del self._scales[next(iter(self._scales))]


@dataclass(frozen=True)
class WeightMatrix:
    """Some rows of the matrix in the last two axes of `source`. Other axes index experts."""

    name: str
    """The name of `source` in the model."""
    source: TensorSource
    rows: range
    transposed: bool = False
    """Whether the rows are along the last axis of `source`."""

    @property
    def shape(self) -> Shape:
        *stack_shape, _, column_count = self.swap_axes(self.source.shape)
        return (*stack_shape, len(self.rows), column_count)

    def swap_axes[Item](self, items: tuple[Item, ...]) -> tuple[Item, ...]:
        """Convert one item per axis between the axis order of `source` and that of this matrix."""
        return (*items[:-2], items[-1], items[-2]) if self.transposed else items

    def read_tile(self, stack_index: Shape, rows: _Range, columns: _Range) -> torch.Tensor:
        """Return a contiguous float32 matrix that the caller may overwrite."""
        source_rows = (self.rows.start + rows[0], self.rows.start + rows[1])
        region = (*((index, index + 1) for index in stack_index), source_rows, columns)
        values = read_as_torch(self.source, self.swap_axes(region))
        values = values.view(values.shape[-2:])
        return (values.T if self.transposed else values).float().contiguous()


@dataclass(frozen=True)
class QuantizedTensor:
    """The `TensorSource` of the codes or the scales of `matrix`.

    The scales are rounded to the dtype of `matrix.source` before the codes are computed.
    """

    matrix: WeightMatrix
    preset: QuantizationPreset
    role: Literal["codes", "scale"]
    cache: ScaleCache = field(compare=False)

    @property
    def dtype(self) -> str:
        return self.preset.codes_dtype if self.role == "codes" else self.matrix.source.dtype

    @cached_property
    def shape(self) -> Shape:
        *row_shape, column_count = self.matrix.shape
        return (*row_shape, column_count // self._columns_per_element)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.SIZES[self.dtype]

    @property
    def stored(self) -> LazyTensor:
        return self.matrix.source.stored

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return self.matrix.source.inputs

    @cached_property
    def dependencies(self) -> LazyTensor:
        return collect_dependencies(self, [self.matrix.source], self._get_dependent_region)

    def cast(self, dtype: str) -> "QuantizedTensor":
        if dtype == self.dtype:
            return self
        if self.role == "codes":
            raise TensorValueError(f"holds {self.dtype} codes, which cannot be cast to {dtype}.")
        return self._replace_source(self.matrix.source.cast(dtype))

    def replace_inputs(self, inputs: tuple[LazyTensor, ...]) -> "QuantizedTensor":
        return self._replace_source(self.matrix.source.replace_inputs(inputs))

    def read_region(self, region: Region, out: np.ndarray) -> None:
        *stack_region, (row_start, row_stop), (start, stop) = region
        columns = (start * self._columns_per_element, stop * self._columns_per_element)
        for offsets in product(*map(range, out.shape[:-2])):
            stack_index = tuple(
                first + offset for (first, _), offset in zip(stack_region, offsets, strict=True)
            )
            for rows in self._iter_tile_rows(row_start, row_stop):
                target = out[offsets][rows[0] - row_start : rows[1] - row_start]
                if self.role == "codes":
                    _encode(self._read_scaled(stack_index, rows, columns), self.preset, target)
                else:
                    scales = self._read_scales(stack_index, rows, columns)
                    view_as_torch(target, self.dtype).copy_(scales)

    @property
    def _group_size(self) -> int:
        return self.preset.group_size or self.matrix.shape[-1]

    @cached_property
    def _columns_per_element(self) -> int:
        return self.preset.pack_factor if self.role == "codes" else self._group_size

    @cached_property
    def _tile_row_count(self) -> int:
        return max(1, _TILE_ELEMENTS // self.matrix.shape[-1])

    def _replace_source(self, source: TensorSource) -> "QuantizedTensor":
        return replace(self, matrix=replace(self.matrix, source=source))

    def _align_to_tiles(self, rows: _Range) -> _Range:
        start, stop = _align_range(rows, self._tile_row_count)
        return start, min(stop, self.shape[-2])

    def _iter_tile_rows(self, start: int, stop: int) -> Iterator[_Range]:
        step = self._tile_row_count
        for tile_start in range(start - start % step, stop, step):
            yield max(tile_start, start), min(tile_start + step, stop)

    def _get_dependent_region(self, _: int, region: Region) -> Region:
        *stack_region, (start, stop), _columns = self.matrix.swap_axes(region)
        start = max(start - self.matrix.rows.start, 0)
        stop = min(stop - self.matrix.rows.start, self.shape[-2])
        rows = self._align_to_tiles((start, stop)) if start < stop else (0, 0)
        return (*stack_region, rows, (0, self.shape[-1]))

    def _read_scales(self, stack_index: Shape, rows: _Range, columns: _Range) -> torch.Tensor:
        if self.preset.group_size:
            return self._compute_scales(self.matrix.read_tile(stack_index, rows, columns))
        return self._read_row_scales(stack_index, rows)[0]

    def _read_scaled(self, stack_index: Shape, rows: _Range, columns: _Range) -> torch.Tensor:
        """Return the weights of a region within one tile, divided by their scales."""
        if group_size := self.preset.group_size:
            start, stop = _align_range(columns, group_size)
            values = self.matrix.read_tile(stack_index, rows, (start, stop))
            values.view(len(values), -1, group_size).div_(self._compute_scales(values)[..., None])
            return values[:, columns[0] - start : columns[1] - start]
        scales, full_rows = self._read_row_scales(stack_index, rows)
        if full_rows is None:
            return self.matrix.read_tile(stack_index, rows, columns).div_(scales)
        return full_rows[:, slice(*columns)].div_(scales)

    def _read_row_scales(
        self, stack_index: Shape, rows: _Range
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the scales of `rows`, which are in one tile, and their weights if it was read."""
        matrix = self.matrix
        tile_rows = self._align_to_tiles(rows)
        index = slice(rows[0] - tile_rows[0], rows[1] - tile_rows[0])
        key = (matrix.name, matrix.source.dtype, matrix.rows.start, stack_index, tile_rows[0])
        if (cached_scales := self.cache.get(key)) is not None:
            return torch.from_numpy(cached_scales[index]), None
        values = matrix.read_tile(stack_index, tile_rows, (0, matrix.shape[-1]))
        scales = self._compute_scales(values)
        self.cache.add(key, scales.numpy().copy())
        return scales[index], values[index]

    def _compute_scales(self, values: torch.Tensor) -> torch.Tensor:
        """Return the float32 scale of each group of `values`, exact in the dtype of the scales."""
        dtype_name = self.matrix.source.dtype
        dtype = getattr(torch, dtype_name)
        magnitudes = values.abs().view(len(values), -1, self._group_size).amax(-1)
        # The margin covers a code and a scale that were both rounded away from zero.
        if not (max_magnitude := magnitudes.max().item()) <= torch.finfo(dtype).max / 1.125:
            raise TensorValueError(_describe_invalid_weight(max_magnitude, dtype_name))
        exact = (magnitudes / self.preset.max_code).clamp_(min=torch.finfo(torch.float32).tiny)
        exact.masked_fill_(magnitudes == 0, _ZERO_GROUP_SCALE)
        # Rounding up keeps every code in range, even if the scale is a subnormal float16.
        scales = exact.to(dtype)
        bit_patterns = scales.view(getattr(torch, f"int{8 * dtype.itemsize}"))
        bit_patterns += scales.float() < exact
        return scales.float()


def _describe_invalid_weight(magnitude: float, dtype: str) -> str:
    if np.isfinite(magnitude):
        return (
            f"cannot be computed: a weight has the magnitude {magnitude:g}, which can overflow "
            f"{dtype} when it is dequantized. Use a dtype with a wider range, or omit --quantize."
        )
    return (
        f"cannot be computed: the source's weight contains {magnitude}, which has no quantized "
        "value. Check that the checkpoint is intact, or omit --quantize."
    )


def _align_range(bounds: _Range, alignment: int) -> _Range:
    start, stop = bounds
    return start - start % alignment, stop + -stop % alignment


def _encode(scaled: torch.Tensor, preset: QuantizationPreset, out: np.ndarray) -> None:
    """Round `scaled`, which is overwritten, and store it in `out` as compressed-tensors does."""
    if preset.is_float:
        view_as_torch(out, preset.codes_dtype).copy_(scaled)
        return
    offset = 1 << (preset.bit_count - 1)
    scaled.round_()
    if preset.max_code > offset - 1:
        scaled.clamp_(-offset, offset - 1)
    codes = scaled.to(torch.int8).numpy().view(np.uint8)
    # A word's lowest bits hold its first code, so its little-endian bytes are in column order.
    target = out.view(np.uint8)
    if preset.bit_count == 8:
        np.add(codes, offset, out=target)
    else:
        codes += offset
        pairs = codes.view(np.uint16)
        np.copyto(target, pairs | (pairs >> 4), casting="unsafe")

"""A stored tensor plus low-rank updates, as in LoRA and DoRA, computed region by region.

A BLAS library's summation order depends on the matrix shape, the thread count and the CPU. The
factors are therefore rounded to a precision at which their float64 product is exact in any order.
That precision is about float32's. The remaining operations are elementwise, except for DoRA's
norms, which are summed over tiles of a fixed size.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod

import numpy as np
import torch

from shardkit.tensors.cast import (
    ComputedTensor,
    copy_without_overflow,
    read_as_torch,
    view_as_torch,
)
from shardkit.tensors.dependencies import collect_dependencies
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.tensor_source import Region, Shape, TensorValueError, get_region_shape

_TILE_ELEMENTS = 1 << 17  # The intermediate values of a tile fit in a core's cache.
_NORM_TILE_ELEMENTS = 1 << 20  # Changing this value changes the rounding of DoRA's norms.
_FLOAT64_SIGNIFICAND_BITS = 53


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds `scale * left @ right` to a block of a matrix."""

    left: LazyTensor
    """Its shape is `(rows, rank)`."""
    right: LazyTensor
    """Its shape is `(rank, *columns)`. A bias has no column axis, and a convolution has several."""
    scale: float
    origin: Shape
    """The index of the block's first element in the matrix."""

    @property
    def shape(self) -> Shape:
        return (self.left.shape[0], *self.right.shape[1:])

    def read_factors(self, region: Region) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two float64 matrices whose exact product is the block's `region`."""
        rank = self.right.shape[0]
        left = read_as_torch(self.left, (region[0], (0, rank))).double().numpy()
        right = read_as_torch(self.right, ((0, rank), *region[1:])).double().numpy()
        bit_count = (_FLOAT64_SIGNIFICAND_BITS - (rank - 1).bit_length()) // 2
        return (
            _round_to_fixed_point(left * self.scale, 1, bit_count),
            _round_to_fixed_point(right.reshape(rank, -1), 0, bit_count),
        )


@dataclass(frozen=True)
class Magnitude:
    """DoRA's norm for each output feature of the updated matrix."""

    values: LazyTensor
    axis: int
    """The matrix's axis of output features."""


@dataclass
class _Multipliers:
    """The ratio of each magnitude to its norm, which the first reader computes."""

    values: torch.Tensor | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class MergedTensor(ComputedTensor):
    """The `TensorSource` of `stored` plus `updates`, rescaled to `magnitude` if that is set."""

    updates: Mapping[Shape, Sequence[LowRankUpdate]]
    """Each matrix's disjoint updates, by its index: `(expert,)` in stacked experts, else `()`."""
    magnitude: Magnitude | None = None
    _multipliers: _Multipliers = field(default_factory=_Multipliers, compare=False)

    @cached_property
    def dependencies(self) -> LazyTensor:
        if self.magnitude is None:
            return self.stored
        # The first read computes the norms from all of `stored`.
        full_region = tuple((0, size) for size in self.shape)
        return collect_dependencies(self, self.inputs, lambda *_: full_region)

    def cast(self, dtype: str) -> "MergedTensor":
        return replace(self, dtype=dtype)

    def replace_inputs(self, inputs: tuple[LazyTensor, ...]) -> "MergedTensor":
        return replace(self, stored=inputs[0], _multipliers=_Multipliers())

    def read_region(self, region: Region, out: np.ndarray) -> None:
        multipliers = self._get_multipliers(self.magnitude) if self.magnitude else None
        target = view_as_torch(out, self.dtype)
        if self.dtype == self.stored.dtype:
            self.stored.read_region(region, out)
            base = target
        else:
            base = read_as_torch(self.stored, region)
        if multipliers is not None:
            multipliers = multipliers[tuple(slice(*bounds) for bounds in region)]
        for index, tile in self._iter_merged_tiles(region, base):
            if multipliers is not None:
                tile *= multipliers[index]
            copy_without_overflow(target[index], tile)

    def _iter_merged_tiles(
        self, region: Region, base: torch.Tensor
    ) -> Iterator[tuple[tuple[int | slice, ...], torch.Tensor]]:
        """Yield the index in `base` and the updated float32 values of each tile of `region`."""
        stack_axis_count = len(next(iter(self.updates)))
        stack_region = region[:stack_axis_count]
        for offsets in product(*map(range, get_region_shape(stack_region))):
            matrix_index = tuple(
                start + offset for (start, _), offset in zip(stack_region, offsets, strict=True)
            )
            updates = self.updates.get(matrix_index, ())
            for rows, tile in _merge_matrix(base[offsets], region[stack_axis_count:], updates):
                yield (*offsets, rows), tile

    def _get_multipliers(self, magnitude: Magnitude) -> torch.Tensor:
        with self._multipliers.lock:
            if self._multipliers.values is None:
                self._multipliers.values = self._compute_multipliers(magnitude)
            return self._multipliers.values

    def _compute_multipliers(self, magnitude: Magnitude) -> torch.Tensor:
        """Read all of `stored`, and return the multipliers broadcast to its shape."""
        row_count, *column_counts = self.shape
        input_axes = tuple(axis for axis in range(len(self.shape)) if axis != magnitude.axis)
        shape = [size if axis == magnitude.axis else 1 for axis, size in enumerate(self.shape)]
        square_sums = np.zeros(shape)
        for rows in _split_rows(row_count, prod(column_counts), _NORM_TILE_ELEMENTS):
            region = ((rows.start, rows.stop), *((0, size) for size in column_counts))
            values = read_as_torch(self.stored, region).float()
            for index, tile in self._iter_merged_tiles(region, values):
                values[index] = tile.square_()
            sums = square_sums[rows] if magnitude.axis == 0 else square_sums
            sums += values.numpy().sum(input_axes, np.float64, keepdims=True)
        values = read_as_torch(magnitude.values, ((0, square_sums.size),)).double().view(shape)
        multipliers = (values / torch.from_numpy(np.sqrt(square_sums))).float()
        if not multipliers.isfinite().all():
            raise TensorValueError(
                "has a DoRA magnitude that is not finite, or an output feature whose norm is 0."
            )
        return multipliers.expand(self.shape)


def _merge_matrix(
    base: torch.Tensor, region: Region, updates: Sequence[LowRankUpdate]
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield the rows and the updated values of each tile of `base`, which is a matrix's `region`.

    The tiles share one buffer.
    """
    blocks = [
        (overlap[0], *update.read_factors(overlap[1]))
        for update in updates
        if (overlap := _find_overlap(region, update))
    ]
    tile_rows = _split_rows(len(base), base[0].numel(), _TILE_ELEMENTS)
    tile_buffer = torch.empty_like(base[tile_rows[0]], dtype=torch.float32)
    delta_buffer = torch.empty_like(tile_buffer).flatten()
    exact_buffer = torch.empty_like(delta_buffer, dtype=torch.float64)
    for rows in tile_rows:
        tile = tile_buffer[: rows.stop - rows.start].copy_(base[rows])
        for (block_rows, *block_columns), left, right in blocks:
            start = max(rows.start, block_rows.start)
            stop = min(rows.stop, block_rows.stop)
            if start < stop:
                block = tile[(slice(start - rows.start, stop - rows.start), *block_columns)]
                exact = exact_buffer[: block.numel()]
                left_rows = left[start - block_rows.start : stop - block_rows.start]
                torch.mm(left_rows, right, out=exact.view(stop - start, -1))
                block += delta_buffer[: block.numel()].copy_(exact).view(block.shape)
        yield rows, tile


def _find_overlap(region: Region, update: LowRankUpdate) -> tuple[list[slice], Region] | None:
    """Return the overlap relative to `region` and relative to the update's block, if any."""
    index = []
    block_region = []
    for (start, stop), origin, size in zip(region, update.origin, update.shape, strict=True):
        low = max(start, origin)
        high = min(stop, origin + size)
        if low >= high:
            return None
        index.append(slice(low - start, high - start))
        block_region.append((low - origin, high - origin))
    return index, tuple(block_region)


def _split_rows(row_count: int, row_elements: int, tile_elements: int) -> list[slice]:
    step = max(1, tile_elements // row_elements)
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def _round_to_fixed_point(factor: np.ndarray, axis: int, bit_count: int) -> torch.Tensor:
    """Round each vector along `axis` to `bit_count`-bit integers times one power of two."""
    max_values = np.abs(factor).max(axis, keepdims=True)
    if not np.isfinite(max_values).all():
        raise TensorValueError("has a LoRA factor that contains NaN or infinity.")
    unit = np.ldexp(1.0, np.frexp(max_values)[1] - bit_count)
    return torch.from_numpy(np.rint(factor / unit) * unit)

"""Casting that never turns a finite weight into infinity."""

from dataclasses import dataclass
from math import prod

import numpy as np
import torch

from shardkit import dtypes
from shardkit.dtypes import get_dtype_name
from shardkit.errors import NotResumableError
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.tensor_source import (
    Region,
    Shape,
    TensorSource,
    TensorValueError,
    get_region_shape,
)


@dataclass(frozen=True)
class ComputedTensor:
    """The base of a `TensorSource` whose values, in `dtype`, are computed from `stored`."""

    stored: LazyTensor
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.SIZES[self.dtype]

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return (self.stored,)

    @property
    def dependencies(self) -> LazyTensor:
        return self.stored


@dataclass(frozen=True)
class CastTensor(ComputedTensor):
    """The `TensorSource` of `stored` in another dtype."""

    def read_region(self, region: Region, out: np.ndarray) -> None:
        copy_without_overflow(view_as_torch(out, self.dtype), read_as_torch(self.stored, region))

    def cast(self, dtype: str) -> TensorSource:
        return self.stored.cast(dtype)

    def replace_inputs(self, inputs: tuple[LazyTensor, ...]) -> TensorSource:
        return CastTensor(inputs[0], self.dtype)


def view_as_torch(bit_patterns: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.from_numpy(bit_patterns).view(getattr(torch, dtype))


def read_as_torch(tensor: TensorSource, region: Region) -> torch.Tensor:
    """Return `region` of `tensor` in new memory."""
    bit_patterns = np.empty(get_region_shape(region), f"u{dtypes.SIZES[tensor.dtype]}")
    tensor.read_region(region, bit_patterns)
    return view_as_torch(bit_patterns, tensor.dtype)


def cast_into(target: torch.Tensor, values: torch.Tensor, name: str) -> None:
    """Like `copy_without_overflow`, with the tensor's `name` in the error."""
    try:
        copy_without_overflow(target, values)
    except TensorValueError as error:
        raise NotResumableError(f"{name} {error}") from None


def copy_without_overflow(target: torch.Tensor, values: torch.Tensor) -> None:
    """Copy `values` into `target`, and raise if a finite value overflows `target.dtype`."""
    target.copy_(values)
    if not (target.is_floating_point() and values.is_floating_point() and values.numel()):
        return
    target_max = torch.finfo(target.dtype).max
    if target_max >= torch.finfo(values.dtype).max:
        return
    min_value, max_value = torch.aminmax(values)
    if -target_max <= min_value.item() and max_value.item() <= target_max:
        return
    overflowed = values[target.isinf() & values.isfinite()]
    if overflowed.numel():
        raise TensorValueError(
            f"contains {overflowed[0].item():g}, which overflows {get_dtype_name(target.dtype)}. "
            f"Keep it in {get_dtype_name(values.dtype)}."
        )

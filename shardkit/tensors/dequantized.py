"""The `TensorSource` of a weight that is assembled from quantized matrices, as plain values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
import torch

from shardkit import dtypes
from shardkit.tensors.cast import copy_without_overflow, read_as_torch, view_as_torch
from shardkit.tensors.dependencies import collect_dependencies
from shardkit.tensors.dequantization import dequantize
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.placement import Placement
from shardkit.tensors.quantized_matrix import QuantizedMatrix
from shardkit.tensors.tensor_source import Region, Shape


@dataclass(frozen=True)
class DequantizedTensor:
    dtype: str
    shape: Shape
    placements: tuple[Placement, ...]
    sources: Mapping[str, QuantizedMatrix | LazyTensor]
    """By the placements' keys. A checkpoint may leave some experts unquantized."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.SIZES[self.dtype]

    @property
    def stored(self) -> LazyTensor:
        return self.inputs[0]

    @property
    def inputs(self) -> tuple[LazyTensor, ...]:
        return tuple(tensor for source in self.sources.values() for tensor in _list_inputs(source))

    @cached_property
    def dependencies(self) -> LazyTensor:
        """Every element of a placement counts as depending on all the tensors of its source."""
        pairs = [
            (tensor, placement.region)
            for placement in self.placements
            for tensor in _list_inputs(self.sources[placement.key])
        ]
        return collect_dependencies(
            self, [tensor for tensor, _ in pairs], lambda index, _: pairs[index][1]
        )

    def cast(self, dtype: str) -> "DequantizedTensor":
        return self if dtype == self.dtype else replace(self, dtype=dtype)

    def replace_inputs(self, inputs: tuple[LazyTensor, ...]) -> "DequantizedTensor":
        remaining = iter(inputs)
        sources = {key: _replace_inputs(each, remaining) for key, each in self.sources.items()}
        return replace(self, sources=sources)

    def read_region(self, region: Region, out: np.ndarray) -> None:
        target = view_as_torch(out, self.dtype)
        for placement in self.placements:
            if overlap := placement.intersect(region):
                values = _read_source(self.sources[overlap.key], overlap.source_region)
                values = values.permute([axis for axis in overlap.axes if axis is not None])
                index = tuple(
                    slice(start - base, stop - base)
                    for (start, stop), (base, _) in zip(overlap.region, region, strict=True)
                )
                copy_without_overflow(target[index], values.reshape(overlap.shape))


def _list_inputs(source: QuantizedMatrix | LazyTensor) -> list[LazyTensor]:
    return [source] if isinstance(source, LazyTensor) else list(source.tensors.values())


def _replace_inputs(
    source: QuantizedMatrix | LazyTensor, inputs: Iterator[LazyTensor]
) -> QuantizedMatrix | LazyTensor:
    if isinstance(source, LazyTensor):
        return next(inputs)
    return replace(source, tensors={suffix: next(inputs) for suffix in source.tensors})


def _read_source(source: QuantizedMatrix | LazyTensor, region: Region) -> torch.Tensor:
    if isinstance(source, LazyTensor):
        return read_as_torch(source, region)
    *batch_region, rows, columns = region
    tensors = {}
    for suffix, tensor in source.tensors.items():
        if source.scheme.tensors[suffix].role == "metadata":
            continue
        matrix_region = [(0, size) for size in tensor.shape[len(batch_region) :]]
        for axis, bounds in zip(source.scheme.get_split_axes(suffix), (rows, columns), strict=True):
            if axis:
                (matrix_region[axis.axis],) = axis.map_ranges((bounds,))
        tensors[suffix] = read_as_torch(tensor, (*batch_region, *matrix_region))
    return dequantize(
        source.scheme, tensors, (rows,), (columns,), batch_axis_count=len(batch_region)
    )

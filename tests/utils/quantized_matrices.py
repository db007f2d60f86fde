"""Random quantized matrices with their schemes, and the slices of them that a rank stores."""

from functools import cache
from typing import NamedTuple

import torch

from shardkit.checkpoint.quantized_matrices import find_quantized_matrices
from shardkit.dtypes import get_dtype_name
from shardkit.plan.quantization import QuantizationScheme
from shardkit.tensors.lazy_tensor import LazyTensor
from tests.utils.quantized_formats import FORMATS


class Matrix(NamedTuple):
    scheme: QuantizationScheme
    tensors: dict
    values: torch.Tensor

    def select(self, rows, columns):
        tensors = {}
        for suffix, tensor in self.tensors.items():
            for axis, ranges in zip(
                self.scheme.get_split_axes(suffix), (rows, columns), strict=True
            ):
                if axis:
                    tensor = select_ranges(tensor, axis.axis, axis.map_ranges(ranges))
            tensors[suffix] = tensor
        values = select_ranges(select_ranges(self.values, 0, rows), 1, columns)
        return Matrix(self.scheme, tensors, values)


@cache
def create_matrix(format_name, shape, seed=0):
    torch.manual_seed(seed)
    # Uneven magnitudes make a scale that is applied to the wrong group matter.
    weight = torch.randn(shape) * torch.rand(shape[0], 1).add(0.25) * torch.rand(shape[1])
    tensors, values = FORMATS[format_name].quantize(weight)
    stored = {
        f"layer.{suffix}": LazyTensor(get_dtype_name(tensor.dtype), tuple(tensor.shape), ())
        for suffix, tensor in tensors.items()
    }
    scheme = find_quantized_matrices(stored, FORMATS[format_name].config)["layer.weight"].scheme
    return Matrix(scheme, tensors, values)


def select_ranges(tensor, axis, ranges):
    return torch.cat([tensor.narrow(axis, start, stop - start) for start, stop in ranges], axis)

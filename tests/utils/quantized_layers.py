"""One quantized weight outside a model."""

from typing import NamedTuple

import torch
from torch import nn

from shardkit.plan.quantization import QuantizedWeight, WeightPart, get_buffer_name
from shardkit.plan.sharding_spec import Split
from shardkit.runtime.quantized.local_weight import LocalWeight
from tests.utils.quantized_matrices import create_matrix


class Layer(NamedTuple):
    weight: LocalWeight
    module: nn.Module
    values: torch.Tensor

    def multiply(self, inputs, bias=None, routing=None):
        return self.weight.multiply(
            self.module, inputs, bias, has_input_rows=False, routing=routing
        )


def create_layer(format_name, shape, device="cpu", *, axis=0, ranges=None):
    """Return the `ranges` along `axis` of a matrix. A `shape` of three sizes gives experts."""
    *batch_shape, row_count, column_count = shape
    slices = [((0, row_count),), ((0, column_count),)]
    slices[axis] = ranges or slices[axis]
    matrices = [
        create_matrix(format_name, (row_count, column_count), seed).select(*slices)
        for seed in range(batch_shape[0] if batch_shape else 1)
    ]

    def stack_experts(tensors):
        return (torch.stack(tensors) if batch_shape else tensors[0]).contiguous().to(device)

    weight = QuantizedWeight(
        shape=shape,
        parts=(WeightPart(scheme=matrices[0].scheme, row_count=row_count),),
        split=Split(role="quantized", axis=len(batch_shape) + axis, ranges=(slices[axis],)),
    )
    module = nn.Module()
    for tensor in weight.iter_tensors("weight"):
        stored = stack_experts([matrix.tensors[tensor.suffix] for matrix in matrices])
        module.register_buffer(get_buffer_name("weight", tensor), stored)
    values = stack_experts([matrix.values for matrix in matrices])
    return Layer(LocalWeight("weight", weight, 0), module, values)

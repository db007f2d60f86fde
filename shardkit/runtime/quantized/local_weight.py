"""One rank's slice of a quantized weight, and the operations on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from shardkit.model.kernel_check import can_use_kernel, run_checked_kernel
from shardkit.plan.quantization import QuantizationScheme, QuantizedWeight, get_buffer_name
from shardkit.plan.sharding_spec import Ranges, get_local_shape
from shardkit.runtime.quantized.kernel_layout import (
    KernelMatrix,
    MatrixLayout,
    create_matrix_layouts,
)
from shardkit.runtime.quantized.launch_config import select_launch_config
from shardkit.runtime.quantized.routing import Routing
from shardkit.tensors.dequantization import dequantize


@dataclass(frozen=True)
class LocalPart:
    scheme: QuantizationScheme
    buffer_names: Mapping[str, str]
    """The module's buffer for each of the scheme's suffixes, except its metadata."""
    rows: Ranges
    columns: Ranges

    def get_tensors(self, module: nn.Module) -> dict[str, torch.Tensor]:
        return {suffix: getattr(module, name) for suffix, name in self.buffer_names.items()}


class LocalWeight:
    """It keeps no tensor, so a reload of the module's buffers takes effect at once."""

    def __init__(self, attribute: str, weight: QuantizedWeight, rank: int) -> None:
        buffer_names: list[dict[str, str]] = [{} for _ in weight.parts]
        for tensor in weight.iter_tensors(attribute):
            if tensor.layout.role != "metadata":
                buffer_names[tensor.part_index][tensor.suffix] = get_buffer_name(attribute, tensor)
        parts = (
            LocalPart(part.scheme, buffer_names[index], *weight.get_part_ranges(index, rank))
            for index, part in enumerate(weight.parts)
        )
        self.shape = get_local_shape(weight.shape, weight.split, rank)
        self._is_transposed = weight.transposed
        self._parts = [part for part in parts if part.rows]
        self._kernel_layouts: list[list[MatrixLayout]] | None = None

    def dequantize(
        self, module: nn.Module, dtype: torch.dtype, expert_index: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the parameter, or the matrix of the expert in the 1-element `expert_index`."""
        matrices = []
        for part in self._parts:
            tensors = {
                suffix: _select_expert(tensor, expert_index)
                for suffix, tensor in part.get_tensors(module).items()
            }
            batch_axis_count = len(self.shape) - 2 if expert_index is None else 0
            values = dequantize(
                part.scheme, tensors, part.rows, part.columns, batch_axis_count=batch_axis_count
            )
            matrices.append(values.to(dtype))
        weight = matrices[0] if len(matrices) == 1 else torch.cat(matrices, -2)
        return weight.mT if self._is_transposed else weight

    def multiply(
        self,
        module: nn.Module,
        inputs: torch.Tensor,
        bias: torch.Tensor | None,
        *,
        has_input_rows: bool,
        routing: Routing | None = None,
    ) -> torch.Tensor:
        """Apply the weight as a linear layer. `has_input_rows` is true for a parameter whose axes
        are (input, output). Stacked experts take one row of `inputs` for each route."""
        run_reference = partial(self._run_reference, module, inputs, bias, has_input_rows, routing)
        # The kernel sums along the columns of the stored matrix.
        if has_input_rows != self._is_transposed or not can_use_kernel(inputs, bias):
            return run_reference()
        matrices = self._list_kernel_matrices(module)
        if not (matrices and _accepts_inputs(matrices[0], inputs)):
            return run_reference()
        layouts = tuple(layout for layout, _ in matrices)
        config = select_launch_config(layouts[0], inputs.shape[:-1].numel(), routing)

        def run_kernel() -> torch.Tensor:
            from shardkit.runtime.quantized.matmul import multiply_matrices

            return multiply_matrices(matrices, inputs, bias, routing, config)

        constants = (layouts, config.tile, config.split_count > 1, bias is None)
        return run_checked_kernel(
            run_kernel, run_reference, name="quantized weights", constants=constants, inputs=inputs
        )

    def _list_kernel_matrices(self, module: nn.Module) -> list[KernelMatrix]:
        """Return no matrix unless the kernel can read all parts."""
        tensors = [part.get_tensors(module) for part in self._parts]
        if self._kernel_layouts is None:
            has_experts = len(self.shape) > 2
            self._kernel_layouts = [
                create_matrix_layouts(
                    part.scheme, part_tensors, part.rows, part.columns, has_experts=has_experts
                )
                for part, part_tensors in zip(self._parts, tensors, strict=True)
            ]
        if not all(self._kernel_layouts):
            return []
        return [
            (layout, part_tensors)
            for layouts, part_tensors in zip(self._kernel_layouts, tensors, strict=True)
            for layout in layouts
        ]

    def _run_reference(
        self,
        module: nn.Module,
        inputs: torch.Tensor,
        bias: torch.Tensor | None,
        has_input_rows: bool,
        routing: Routing | None,
    ) -> torch.Tensor:
        """Dequantize one matrix at a time. This works on any device, and with autograd."""

        def apply_weight(inputs: torch.Tensor, expert_index: torch.Tensor | None) -> torch.Tensor:
            weight = self.dequantize(module, inputs.dtype, expert_index)
            matrix_bias = None if bias is None else _select_expert(bias, expert_index)
            return functional.linear(inputs, weight.mT if has_input_rows else weight, matrix_bias)

        apply = apply_weight
        if torch.is_grad_enabled() and inputs.requires_grad:
            # Autograd would keep every dequantized weight until the backward pass.
            apply = partial(checkpoint, apply_weight, use_reentrant=False, preserve_rng_state=False)
        return routing.map_experts(apply, inputs) if routing else apply(inputs, None)


def _accepts_inputs(matrix: KernelMatrix, inputs: torch.Tensor) -> bool:
    """Otherwise the kernel would read invalid memory, where the reference path raises."""
    layout, tensors = matrix
    device = tensors[layout.codes.suffix].device
    return inputs.shape[-1] == layout.column_count and inputs.device == device


def _select_expert(tensor: torch.Tensor, expert_index: torch.Tensor | None) -> torch.Tensor:
    """Index on the device. Indexing with a scalar tensor would read it on the host."""
    if expert_index is None:
        return tensor
    if tensor.itemsize == 1:  # Not every device indexes 8-bit floats.
        return tensor.view(torch.uint8).index_select(0, expert_index)[0].view(tensor.dtype)
    return tensor.index_select(0, expert_index)[0]

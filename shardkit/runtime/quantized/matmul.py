"""Launching the Triton kernel that multiplies by a quantized weight."""

from collections.abc import Sequence

import torch
from triton import cdiv

from shardkit.model.kernel_check import COMPILER_OPTIONS
from shardkit.runtime.quantized.kernel_layout import KernelMatrix
from shardkit.runtime.quantized.launch_config import LaunchConfig
from shardkit.runtime.quantized.routing import Routing
from shardkit.runtime.quantized.triton_kernels import multiply_tiles, sum_splits

_SUM_TILE_SIZE = 512


def multiply_matrices(
    matrices: Sequence[KernelMatrix],
    inputs: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing | None,
    config: LaunchConfig,
) -> torch.Tensor:
    """Apply the linear layer whose weight is the concatenation of `matrices` to each row of
    `inputs`. With `routing`, those are its routes, and `bias` has a row for each expert."""
    tile, input_tile_count, split_count = config
    batch_shape = inputs.shape[:-1]
    inputs = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    output_width = sum(layout.row_count for layout, _ in matrices)
    output = inputs.new_empty(len(inputs), output_width)
    sums = output
    if split_count > 1:
        sums = output.new_empty(split_count, *output.shape, dtype=torch.float32)
    route_tensors: Sequence[torch.Tensor | None] = (None, None, None)
    if routing:
        tile_starts = routing.get_tile_starts(tile.input_count)
        route_tensors = (routing.routes, routing.sorted_experts, tile_starts)

    first_row = 0
    for layout, tensors in matrices:
        multiply_tiles[input_tile_count, cdiv(layout.row_count, tile.row_count), split_count](
            inputs,
            sums[..., first_row:],
            None if bias is None else bias.contiguous()[..., first_row:],
            *(each and _get_kernel_view(tensors[each.suffix]) for each in layout.tensor_layouts),
            *route_tensors,
            len(inputs),
            split_count,
            layout,
            output_width,
            tile.input_count,
            tile.row_count,
            tile.column_count,
            num_warps=tile.warp_count,
            num_stages=tile.stage_count,
            **COMPILER_OPTIONS,
        )
        first_row += layout.row_count
    if split_count > 1:
        sum_splits[(cdiv(output.numel(), _SUM_TILE_SIZE),)](
            sums, output, output.numel(), split_count, _SUM_TILE_SIZE, **COMPILER_OPTIONS
        )
    return output.view(*batch_shape, output_width)


def _get_kernel_view(tensor: torch.Tensor) -> torch.Tensor:
    """Triton has 8-bit floats only on recent GPUs, so the kernel takes their bytes."""
    tensor = tensor.contiguous()
    is_float8 = tensor.itemsize == 1 and tensor.is_floating_point()
    return tensor.view(torch.uint8) if is_float8 else tensor

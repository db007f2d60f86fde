"""Assembling a model's quantized weight from the checkpoint's quantized matrices.

transformers' conversions are traced on the matrices as if they were not quantized. The resulting
placements are then repeated for each tensor of their scheme.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from shardkit.checkpoint.tensor_index import TensorMapping
from shardkit.errors import ShardkitError
from shardkit.plan.quantization import PartTensor, QuantizedWeight, WeightPart, get_tensor_key
from shardkit.tensors.placement import Placement
from shardkit.tensors.quantized_matrix import QuantizedMatrix


class _UnsupportedConversionError(Exception):
    """The message completes "transformers builds the weight ..."."""


def map_quantized_weight(
    mapping: TensorMapping, matrices: Mapping[str, QuantizedMatrix]
) -> tuple[QuantizedWeight, list[TensorMapping]]:
    """Return the weight that `mapping` builds from `matrices`, and the mappings of its tensors."""
    try:
        return _map_weight(mapping, matrices)
    except _UnsupportedConversionError as error:
        raise ShardkitError(
            f"{mapping.name} cannot stay quantized, because transformers builds it {error}. "
            "Convert with --dequantize."
        ) from None


def _map_weight(
    mapping: TensorMapping, matrices: Mapping[str, QuantizedMatrix]
) -> tuple[QuantizedWeight, list[TensorMapping]]:
    placements = mapping.placements
    assert placements is not None
    if dense_keys := [key for key in mapping.keys if key not in matrices]:
        raise _UnsupportedConversionError(f"partly from the unquantized {dense_keys[0]}")
    row_axis = placements[0].axes.index(len(placements[0].corner) - 2)
    transposed = row_axis == len(mapping.shape) - 1
    placements_by_rows: dict[tuple[int, int], list[Placement]] = {}
    for placement in placements:
        _check_placement(placement, mapping, matrices[placement.key], transposed=transposed)
        start = placement.origin[row_axis]
        rows = (start, start + placement.shape[row_axis])
        placements_by_rows.setdefault(rows, []).append(placement)
    row_ranges = sorted(placements_by_rows)
    if any(stop != start for (_, stop), (start, _) in pairwise(row_ranges)):
        raise _UnsupportedConversionError("from matrices of different sizes")

    parts = []
    for start, stop in row_ranges:
        first_key, *other_keys = (each.key for each in placements_by_rows[start, stop])
        scheme = matrices[first_key].scheme
        for key in other_keys:
            if _get_signature(matrices[key]) != _get_signature(matrices[first_key]):
                raise _UnsupportedConversionError(
                    f"from {first_key} and {key}, which are quantized differently"
                )
        parts.append(WeightPart(scheme=scheme, row_count=stop - start))
    weight = QuantizedWeight(shape=mapping.shape, transposed=transposed, parts=tuple(parts))
    return weight, [
        _map_tensor(weight, tensor, placements_by_rows[row_ranges[tensor.part_index]], matrices)
        for tensor in weight.iter_tensors(mapping.name)
    ]


def _get_signature(matrix: QuantizedMatrix) -> object:
    return matrix.scheme, {key: (each.dtype, each.shape) for key, each in matrix.tensors.items()}


def _check_placement(
    placement: Placement, mapping: TensorMapping, matrix: QuantizedMatrix, *, transposed: bool
) -> None:
    """Allow stacking whole matrices, and concatenating or dividing them along their rows."""
    new_axis_count = len(mapping.shape) - len(matrix.shape)
    *batch_axes, row_axis, column_axis = range(len(matrix.shape))
    matrix_axes = (column_axis, row_axis) if transposed else (row_axis, column_axis)
    if placement.axes != (*[None] * new_axis_count, *batch_axes, *matrix_axes):
        raise _UnsupportedConversionError(f"by reordering the axes of {placement.key}")
    for axis, size, full_size in zip(placement.axes, placement.shape, mapping.shape, strict=True):
        if axis is None or (axis == row_axis and not new_axis_count):
            continue
        if size != matrix.shape[axis] or (axis != row_axis and size != full_size):
            raise _UnsupportedConversionError(f"by dividing or extending {placement.key}")


def _map_tensor(
    weight: QuantizedWeight,
    tensor: PartTensor,
    placements: Sequence[Placement],
    matrices: Mapping[str, QuantizedMatrix],
) -> TensorMapping:
    """Return the mapping of one tensor of the part that `placements` build."""
    first = placements[0]
    matrix = matrices[first.key]
    stored_shape = matrix.tensors[tensor.suffix].shape
    corner = [0] * len(stored_shape)
    shape = list(stored_shape)
    if rows := tensor.layout.rows:
        start = first.corner[-2]
        stop = start + weight.parts[tensor.part_index].row_count
        if start % rows.divisor or (stop % rows.divisor and stop != matrix.shape[-2]):
            raise _UnsupportedConversionError(
                f"from the rows {start}:{stop} of {first.key}, which has groups of {rows.divisor}"
            )
        axis = len(matrix.shape) - 2 + rows.axis
        ((corner[axis], stored_stop),) = rows.map_ranges(((start, stop),))
        shape[axis] = stored_stop - corner[axis]

    keys = tuple(get_tensor_key(placement.key, tensor.suffix) for placement in placements)
    new_axis_count = len(weight.shape) - len(matrix.shape)
    if not new_axis_count and tuple(shape) == stored_shape:
        return TensorMapping(tensor.name, stored_shape, keys)
    tensor_placements = tuple(
        Placement(
            key,
            tuple(corner),
            (*[None] * new_axis_count, *range(len(shape))),
            (*placement.origin[:new_axis_count], *[0] * len(shape)),
            (*[1] * new_axis_count, *shape),
        )
        for key, placement in zip(keys, placements, strict=True)
    )
    full_shape = (*weight.shape[:new_axis_count], *shape)
    return TensorMapping(tensor.name, full_shape, keys, tensor_placements)

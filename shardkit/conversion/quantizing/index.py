"""Replacing the plain weights of a `TensorIndex` with the tensors of compressed-tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardkit.checkpoint.quantized_matrices import find_quantized_matrices
from shardkit.checkpoint.quantized_weights import map_quantized_weight
from shardkit.checkpoint.tensor_index import TensorIndex, TensorMapping
from shardkit.conversion.quantizing.config import create_quantization_config
from shardkit.conversion.quantizing.selection import select_weights
from shardkit.errors import ShardkitError
from shardkit.model.expert_keys import create_per_expert_mappings, has_per_expert_keys
from shardkit.model.meta import MetaModel
from shardkit.plan.quantization import QuantizedWeight, get_tensor_key
from shardkit.plan.quantization_presets import QuantizationPreset
from shardkit.shards.manifest import Manifest
from shardkit.tensors.constant import create_in_memory_tensor
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.placement import Placement
from shardkit.tensors.quantize import QuantizedTensor, ScaleCache, WeightMatrix
from shardkit.tensors.tensor_source import Shape, TensorSource


def quantize_index(
    index: TensorIndex, model: MetaModel, preset: QuantizationPreset, dtype: str
) -> tuple[TensorIndex, dict[str, Any]]:
    """Return `index` as it would be if its checkpoint were cast to `dtype` and quantized, and that
    checkpoint's `quantization_config`."""
    if index.quantized:
        raise ShardkitError(
            f"quantize={preset.name!r} needs plain weights, but {min(index.quantized)} is already "
            "quantized. Omit --quantize to keep its format, or add --dequantize to round it again."
        )
    weight_mappings = _choose_keys(index, model, select_weights(index, model, dtype))
    if not weight_mappings:
        raise ShardkitError(
            f"quantize={preset.name!r} applies to no weight of {type(model.module).__name__}. "
            "Omit --quantize."
        )
    settings = create_quantization_config(preset, index, model.spec, weight_mappings)
    matrices = find_quantized_matrices(_create_headers(weight_mappings, preset, dtype), settings)
    scale_cache = ScaleCache()
    tensors: dict[str, TensorSource] = {}
    mappings: dict[str, TensorMapping] = {}
    quantized = {}
    for name, tensor in index.tensors.items():
        if name in weight_mappings:
            weight, tensor_mappings = map_quantized_weight(weight_mappings[name], matrices)
            quantized[name] = weight
            mappings |= {mapping.name: mapping for mapping in tensor_mappings}
            tensors |= _create_sources(name, weight, tensor.cast(dtype), preset, scale_cache)
        else:
            tensors[name] = tensor
            mappings[name] = index.mappings[name]
    return replace(index, tensors=tensors, mappings=mappings, quantized=quantized), settings


def get_scale_dtype(manifest: Manifest) -> str:
    """Return the `dtype` that `quantize_index` had. Resharding may have cast the other tensors."""
    name, weight = next(iter(manifest.quantized.items()))
    scale = next(each for each in weight.iter_tensors(name) if each.layout.role == "scale")
    return manifest.tensors[scale.name].dtype


def _choose_keys(
    index: TensorIndex, model: MetaModel, names: Sequence[str]
) -> dict[str, TensorMapping]:
    """Return how each weight would be built from a plain checkpoint that has one key for each
    quantized matrix. These are the source's keys where possible, since vLLM knows only those."""
    mappings = {name: index.mappings[name] for name in names}
    stacked_names = [
        name
        for name, mapping in mappings.items()
        if len(mapping.shape) == 3 and not has_per_expert_keys(mapping)
    ]
    mappings |= create_per_expert_mappings(model.module, stacked_names)
    for name, mapping in mappings.items():
        if not has_per_expert_keys(mapping):
            key = name if mapping.placements else mapping.keys[0]
            placements = (Placement.create_identity(key, mapping.shape),)
            mappings[name] = TensorMapping(name, mapping.shape, (key,), placements)
    return mappings


def _create_headers(
    mappings: Mapping[str, TensorMapping], preset: QuantizationPreset, dtype: str
) -> dict[str, LazyTensor]:
    """Return the dtype and shape of each tensor that stores a quantized matrix, by its key."""

    @cache  # Hundreds of experts have one shape.
    def create_matrix_headers(shape: Shape) -> dict[str, LazyTensor]:
        *row_shape, column_count = shape
        group_count = column_count // (preset.group_size or column_count)
        codes = LazyTensor(preset.codes_dtype, (*row_shape, column_count // preset.pack_factor), ())
        scales = LazyTensor(dtype, (*row_shape, group_count), ())
        if preset.is_float:
            return {"weight": codes, "weight_scale": scales}
        return {"weight_packed": codes, "weight_scale": scales, "weight_shape": _store_shape(shape)}

    headers = {}
    for mapping in mappings.values():
        for placement in mapping.placements or ():
            shape = tuple(stop - start for start, stop in placement.source_region)
            _check_column_count(placement.key, shape, preset)
            for suffix, header in create_matrix_headers(shape).items():
                headers[get_tensor_key(placement.key, suffix)] = header
    return headers


def _check_column_count(key: str, shape: Shape, preset: QuantizationPreset) -> None:
    if shape[-1] % preset.column_alignment:
        alternative = "fp8" if shape[-1] % 4 else "int8 or fp8"
        raise ShardkitError(
            f"quantize={preset.name!r} needs rows whose length is a multiple of "
            f"{preset.column_alignment}, but {key} has the shape {list(shape)}. Use {alternative}."
        )


def _store_shape(shape: Shape) -> LazyTensor:
    """Return `weight_shape`, which has the row and column count of each matrix of `shape`."""
    *stack_shape, row_count, column_count = shape
    data = np.array([row_count, column_count], np.int64).tobytes()
    return create_in_memory_tensor("int64", (*stack_shape, 2), data, (*[0] * len(stack_shape), 1))


def _create_sources(
    name: str,
    weight: QuantizedWeight,
    source: TensorSource,
    preset: QuantizationPreset,
    scale_cache: ScaleCache,
) -> dict[str, TensorSource]:
    row_bounds = accumulate((part.row_count for part in weight.parts), initial=0)
    matrices = [
        WeightMatrix(name, source, range(*rows), weight.transposed) for rows in pairwise(row_bounds)
    ]
    sources: dict[str, TensorSource] = {}
    for tensor in weight.iter_tensors(name):
        matrix = matrices[tensor.part_index]
        match tensor.layout.role:
            case "codes" | "scale" as role:
                sources[tensor.name] = QuantizedTensor(matrix, preset, role, scale_cache)
            case _:
                sources[tensor.name] = _store_shape(matrix.shape)
    return sources

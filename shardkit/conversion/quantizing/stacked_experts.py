"""Merging the experts that `--quantize` stores in one tensor for all experts of a layer.

transformers loads quantized experts only from one key for each matrix, and some model types have no
such keys. It would initialize those experts randomly, or ignore their scales, so a merged
checkpoint has their dequantized values.
"""

from collections.abc import Mapping

from shardkit.plan.quantization import QuantizedWeight, find_weight_key, get_tensor_key
from shardkit.shards.manifest import Manifest
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.placement import Placement
from shardkit.tensors.quantized_matrix import QuantizedMatrix
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.logger import logger


def dequantize_stacked_experts(
    manifest: Manifest, stored: Mapping[str, LazyTensor]
) -> dict[str, TensorSource]:
    """Return the tensors of the merged checkpoint. `stored` has those of the shards, by key."""
    tensors: dict[str, TensorSource] = dict(stored)
    weights = _find_stacked_weights(manifest)
    if not weights:
        return tensors
    # This imports torch, which merging does not otherwise need.
    from shardkit.tensors.dequantized import DequantizedTensor

    logger.warning(
        f"transformers cannot load quantized experts of {manifest.architecture}, so the merged "
        f"checkpoint has their rounded values in {manifest.dtype}."
    )
    for key, weight in weights.items():
        scheme = weight.parts[0].scheme
        keys = {suffix: get_tensor_key(key, suffix) for suffix in scheme.tensors}
        matrix_tensors = {suffix: stored[each] for suffix, each in keys.items()}
        for each in keys.values():
            del tensors[each]
        matrices = {key: QuantizedMatrix(scheme, matrix_tensors, weight.shape)}
        placements = (Placement.create_identity(key, weight.shape),)
        tensors[key] = DequantizedTensor(manifest.dtype, weight.shape, placements, matrices)
    return tensors


def _find_stacked_weights(manifest: Manifest) -> dict[str, QuantizedWeight]:
    """Return the weights by their plain keys. A source's own quantized tensors are kept."""
    weights = {}
    for name, weight in manifest.quantized.items() if manifest.quantized_with else ():
        codes = next(each for each in weight.iter_tensors(name) if each.layout.role == "codes")
        record = manifest.tensors[codes.name]
        key = find_weight_key(record.source_keys[0], codes.suffix)
        if key and len(weight.shape) == 3 and record.placements is None:
            weights[key] = weight
    return weights

"""Indexing a checkpoint's quantized matrices.

Each one first stands in the index as a placeholder of its dequantized shape, so that transformers'
key mapping and every check apply unchanged. It is then replaced by its tensors or by its values.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardkit.checkpoint.quantization import check_unquantized
from shardkit.checkpoint.quantized_matrices import find_format, find_quantized_matrices
from shardkit.checkpoint.quantized_weights import map_quantized_weight
from shardkit.checkpoint.tensor_index import (
    TensorIndex,
    TensorMapping,
    build_tensor,
    find_dominant_dtype,
)
from shardkit.errors import QuantizedWeightsError, ShardkitError
from shardkit.model.expert_keys import find_llama4_expert_mappings
from shardkit.model.key_mapping import create_tensor_mappings
from shardkit.model.meta import MetaModel
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.quantization import QuantizedWeight
from shardkit.tensors.dequantized import DequantizedTensor
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.placement import Placement
from shardkit.tensors.tensor_source import TensorSource

# AutoGPTQ saves a bias of zeros for a layer that has none. The KV cache is not quantized.
_INERT_ATTRIBUTES = ("bias", "k_scale", "v_scale")


class QuantizedCheckpoint:
    """Index `tensors` with the result of `create_mappings`, and then call `complete_index`.

    The checkpoint need not have a quantized matrix.
    """

    def __init__(
        self,
        stored: Mapping[str, LazyTensor],
        model: MetaModel,
        settings: Mapping[str, Any],
        *,
        dequantize: bool,
        read_weights: bool,
    ) -> None:
        ignored_patterns = model.module._keys_to_ignore_on_load_unexpected or ()
        self._stored = stored
        self._model = model
        self._format = find_format(settings)
        self._dequantize = dequantize
        self._transposed_keys: set[str] = set()
        self._stacked_keys: dict[str, str] = {}
        self.matrices = find_quantized_matrices(
            stored,
            settings,
            read_weights=read_weights,
            ignored_patterns=() if dequantize else ignored_patterns,
        )
        quantized_keys = {
            each for key, matrix in self.matrices.items() for each in matrix.list_keys(key)
        }
        plain = {key: tensor for key, tensor in stored.items() if key not in quantized_keys}
        check_unquantized(plain, model.spec.shapes, settings, ignored_patterns=ignored_patterns)
        for key in plain.keys() & self.matrices.keys():
            raise QuantizedWeightsError(f"it has {key} both quantized and unquantized.")
        self._dtype = find_dominant_dtype(plain.values())
        self.tensors = plain | {
            key: LazyTensor(self._dtype, matrix.shape, ()) for key, matrix in self.matrices.items()
        }

    def is_quantized(self, mapping: TensorMapping) -> bool:
        return any(key in self.matrices for key in mapping.keys)

    def create_mappings(self) -> list[TensorMapping]:
        arguments = self._model.module, self.tensors, self._model.spec.shapes
        mappings = create_tensor_mappings(*arguments)
        if self.matrices:
            for key, mapping in find_llama4_expert_mappings(*arguments).items():
                self._stacked_keys[mapping.name] = key
                mappings.append(mapping)
        return [
            self._orient_mapping(mapping)
            if mapping.placements is None and self.is_quantized(mapping)
            else mapping
            for mapping in mappings
        ]

    def _orient_mapping(self, mapping: TensorMapping) -> TensorMapping:
        """Give a matrix that is a whole parameter that parameter's shape, if its tensors fit."""
        assert self._format is not None
        (key,) = mapping.keys
        shape = self._model.spec.shapes[mapping.name]
        matrix = replace(self.matrices[key], shape=shape)
        if self._format.has_output_rows and _has_input_rows(self._model.spec, mapping.name):
            self._transposed_keys.add(key)
            matrix = replace(matrix, shape=(*shape[:-2], shape[-1], shape[-2]))
        if len(shape) < 2 or matrix.find_misshapen_tensor():
            raise ShardkitError(
                f"{key} is a quantized matrix of shape {list(self.matrices[key].shape)}, but "
                f"config.json expects {list(matrix.shape)}. Check that config.json belongs to "
                "these weights."
            )
        self.matrices[key] = matrix  # Its shape no longer includes the padding of the last word.
        return replace(mapping, shape=shape)

    def complete_index(self, index: TensorIndex) -> TensorIndex:
        """Replace the placeholders in `index`."""
        if not self.matrices:
            return index
        self._check_unused_keys(index)
        tensors: dict[str, TensorSource] = {}
        mappings = {}
        quantized = {}
        for name, tensor in index.tensors.items():
            mapping = index.mappings[name]
            if self.is_quantized(mapping) and not self._dequantize:
                quantized[name], tensor_mappings = self._map_weight(name, index)
                for each in tensor_mappings:
                    tensors[each.name] = build_tensor(each, self._stored)
                    mappings[each.name] = each
            else:
                tensors[name] = self._decode(mapping) if self.is_quantized(mapping) else tensor
                # transformers reads Llama 4's separate experts only from a quantized checkpoint.
                if self._dequantize and name in self._stacked_keys:
                    mapping = TensorMapping(name, mapping.shape, (self._stacked_keys[name],))
                mappings[name] = mapping
        unused: dict[str, TensorSource] = {}
        for key, tensor in index.unused.items():
            if key not in self.matrices:
                unused[key] = tensor
            elif self._dequantize:
                unused[key] = self._decode(TensorMapping(key, tensor.shape, (key,)))
            else:
                unused |= {each: self._stored[each] for each in self.matrices[key].list_keys(key)}
        return TensorIndex(tensors, mappings, index.ties, unused, quantized)

    def _check_unused_keys(self, index: TensorIndex) -> None:
        """Raise for a tensor that no scheme decodes, but that may change a layer's result."""
        for key in index.unused:
            module_path, _, attribute = key.rpartition(".")
            weight_key = f"{module_path}.weight"
            is_in_quantized_module = weight_key in self.matrices and weight_key not in index.unused
            is_unknown = is_in_quantized_module and attribute not in _INERT_ATTRIBUTES
            # AWQ divides activations by `act.scales`.
            is_activation_scale = (
                attribute == "scales" and f"{module_path}.qweight" not in self._stored
            )
            if is_unknown or is_activation_scale:
                raise QuantizedWeightsError(f"it has the tensor {key}.")

    def _map_weight(
        self, name: str, index: TensorIndex
    ) -> tuple[QuantizedWeight, list[TensorMapping]]:
        if name in index.ties.values():
            raise ShardkitError(
                f"{name} cannot stay quantized, because it is tied to another parameter. "
                "Convert with --dequantize."
            )
        mapping = index.mappings[name]
        mapping = replace(mapping, placements=self._list_placements(mapping))
        return map_quantized_weight(mapping, self.matrices)

    def _decode(self, mapping: TensorMapping) -> DequantizedTensor:
        sources = {key: self.matrices.get(key) or self._stored[key] for key in mapping.keys}
        placements = self._list_placements(mapping)
        return DequantizedTensor(self._dtype, mapping.shape, placements, sources)

    def _list_placements(self, mapping: TensorMapping) -> tuple[Placement, ...]:
        if mapping.placements:
            return mapping.placements
        placement = Placement.create_identity(mapping.keys[0], mapping.shape)
        if placement.key in self._transposed_keys:
            *batch_axes, row_axis, column_axis = placement.axes
            placement = placement._replace(axes=(*batch_axes, column_axis, row_axis))
        return (placement,)


def _has_input_rows(model_spec: ModelSpec, name: str) -> bool:
    """Return whether the second to last axis of the parameter `name` is its inputs."""
    module = model_spec.modules[name.rpartition(".")[0]]
    return module.module_type == "conv1d" or bool(module.attributes.get("is_transposed"))

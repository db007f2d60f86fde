"""Applying an adapter to the tensor index of its base model.

The result computes what PEFT's unmerged model does. In particular, tied tensors are untied if the
adapter changes them differently, where `merge_and_unload` would add each change to both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardkit import dtypes
from shardkit.checkpoint.adapter import Adapter
from shardkit.checkpoint.tensor_index import TensorIndex, TensorMapping, find_dominant_dtype
from shardkit.conversion.adapters.config_fields import get_task_changes
from shardkit.conversion.adapters.updates import TensorUpdates, plan_updates
from shardkit.conversion.adapters.weights import create_mismatch_error, group_adapter_weights
from shardkit.errors import format_names
from shardkit.model.key_mapping import create_tensor_mappings, match_keys
from shardkit.model.meta import MetaModel
from shardkit.model.resizing import resize_model
from shardkit.tensors.constant import create_constant_tensor
from shardkit.tensors.lazy_tensor import LazyTensor, Shape
from shardkit.tensors.low_rank import MergedTensor
from shardkit.tensors.placement import Placement, assemble_tensor
from shardkit.tensors.slice_reader import has_equal_values
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.logger import logger

# PEFT does not save this buffer of BART. transformers resizes it with the vocabulary.
_LOGITS_BIAS = "final_logits_bias"


def is_trained_on_text_model(
    adapter: Adapter, text_model: MetaModel, full_model: MetaModel
) -> bool:
    """Return whether `adapter` has the module paths of a multimodal model's causal LM."""
    paths = group_adapter_weights(adapter).lora_layers.keys()
    return bool(paths & text_model.spec.modules.keys() - full_model.spec.modules.keys())


class AdapterMerger:
    """Build the base's index for `model` from the result of `add_placeholders`, and then call
    `merge_into` with that index."""

    def __init__(self, adapter: Adapter, base_model: MetaModel) -> None:
        weights = group_adapter_weights(adapter)
        self._config = adapter.config
        self._lora_layers = weights.lora_layers
        self._base_parameters = _match_parameters(weights.base_parameters, base_model)
        self._copied_parameters = _match_parameters(weights.copied_parameters, base_model)
        self._replacements = self._find_replacements(base_model.spec.ties)
        shapes = {name: tensor.shape for name, tensor in self._replacements.items()}
        self.model, self.config_changes = resize_model(base_model, shapes)
        self._check_replacements(base_model)
        self.config_changes |= get_task_changes(self.model, adapter.read_task_fields())

    def _find_replacements(self, ties: Mapping[str, str]) -> dict[str, LazyTensor]:
        """Return the adapter's value for each tensor that it overwrites, directly or by a tie."""
        parameters = self._base_parameters
        shared = {ties[name]: tensor for name, tensor in parameters.items() if name in ties}
        shared |= parameters
        aliases = {alias: shared[name] for alias, name in ties.items() if name in shared}
        return aliases | shared | self._copied_parameters

    def _check_replacements(self, base_model: MetaModel) -> None:
        for name, shape in self.model.spec.shapes.items():
            tensor = self._replacements.get(name)
            if tensor is None and shape != base_model.spec.shapes[name] and name != _LOGITS_BIAS:
                raise create_mismatch_error(
                    f"it resizes the model, so {name} needs the shape {list(shape)}, but it does "
                    "not contain that tensor"
                )
            if tensor and tensor.shape != shape:
                raise create_mismatch_error(
                    f"its {name} has the shape {list(tensor.shape)}, expected {list(shape)}"
                )
            expected_dtype = self.model.tensor_dtypes[name]
            if tensor and expected_dtype in dtypes.FLOATS and tensor.dtype not in dtypes.FLOATS:
                raise create_mismatch_error(f"its {name} is {tensor.dtype}, not floating-point")

    def add_placeholders(
        self, stored: Mapping[str, LazyTensor], mappings: Sequence[TensorMapping]
    ) -> tuple[dict[str, LazyTensor], list[TensorMapping]]:
        """Return the base's tensors and mappings, with a placeholder for each replaced tensor that
        the base lacks or has in another shape. A placeholder has the base's dtype and no data."""
        tensors = dict(stored)
        mappings_by_name = {mapping.name: mapping for mapping in mappings}
        ties = self.model.spec.ties
        stored_names = {ties.get(name, name) for name in mappings_by_name}
        resized = {}
        added = []
        for name, tensor in self._replacements.items():
            mapping = mappings_by_name.get(name)
            if mapping and mapping.shape != tensor.shape:
                key = mapping.keys[0]
                tensors[key] = LazyTensor(stored[key].dtype, tensor.shape, ())
                resized[name] = TensorMapping(name, tensor.shape, (key,))
            elif ties.get(name, name) not in stored_names:
                is_float = tensor.dtype in dtypes.FLOATS
                dtype = find_dominant_dtype(stored.values()) if is_float else tensor.dtype
                tensors[name] = LazyTensor(dtype, tensor.shape, ())
                added.append(TensorMapping(name, tensor.shape, (name,)))
        if bias := mappings_by_name.get(_LOGITS_BIAS):
            shape = self.model.spec.shapes[_LOGITS_BIAS]
            tensors[bias.keys[0]] = _resize_bias(stored[bias.keys[0]], shape)
            resized[_LOGITS_BIAS] = replace(bias, shape=shape)
        return tensors, [resized.get(mapping.name, mapping) for mapping in mappings] + added

    def merge_into(self, index: TensorIndex) -> TensorIndex:
        updates = plan_updates(self._lora_layers, self._config, self.model, index.mappings.values())
        # The index lacks the config's ties between stored tensors that differ, as in Flan-T5.
        replacements = self._find_replacements(index.ties)
        tensors = {
            name: _merge_tensor(
                index.tensors[index.ties.get(name, name)].stored,
                replacements.get(name),
                updates.get(name),
            )
            for name in self.model.spec.shapes
        }
        ties = {}
        mappings = dict(index.mappings)
        for alias, name in index.ties.items():
            has_same_origin = (alias in replacements) == (name in replacements)
            if has_same_origin and _is_same_tensor(tensors[alias], tensors[name]):
                ties[alias] = name
                del tensors[alias]
                continue
            logger.info(f"The adapter unties {alias} from {name}, so both are stored.")
            names_by_key = match_keys(self.model.module, mappings[name].keys, tensors)
            keys = tuple(key for key in mappings[name].keys if names_by_key.get(key) != alias)
            mappings[name] = replace(mappings[name], keys=keys or (name,))
            mappings[alias] = TensorMapping(alias, tensors[alias].shape, (alias,))
        return TensorIndex(tensors, mappings, ties, index.unused)


def _resize_bias(bias: LazyTensor, shape: Shape) -> LazyTensor:
    """Return the row vector `bias`, truncated or padded with zeros to `shape`."""
    kept_count = min(bias.shape[1], shape[1])
    zeros = create_constant_tensor(bias.dtype, shape, bytes(dtypes.SIZES[bias.dtype]))
    placements = [
        Placement.create_identity("bias", (1, kept_count)),
        Placement("zeros", (0, 0), (0, 1), (0, kept_count), (1, shape[1] - kept_count)),
    ]
    return assemble_tensor(placements, shape, {"bias": bias, "zeros": zeros})


def _match_parameters(tensors: Mapping[str, LazyTensor], model: MetaModel) -> dict[str, LazyTensor]:
    """Return `tensors` by the model's current names."""
    parameters = {key: tensor for key, tensor in tensors.items() if key in model.spec.shapes}
    renamed = {key: tensor for key, tensor in tensors.items() if key not in parameters}
    unmatched_keys = set(renamed)
    for mapping in create_tensor_mappings(model.module, renamed, model.spec.shapes):
        unmatched_keys -= set(mapping.keys)
        parameters[mapping.name] = (
            assemble_tensor(mapping.placements, mapping.shape, renamed)
            if mapping.placements
            else renamed[mapping.keys[0]]
        )
    if unmatched_keys:
        class_name = type(model.module).__name__
        raise create_mismatch_error(f"{class_name} has no {format_names(unmatched_keys)}")
    return parameters


def _merge_tensor(
    base: LazyTensor, replacement: LazyTensor | None, updates: TensorUpdates | None
) -> TensorSource:
    stored = replacement or base
    if updates is None:
        return stored.cast(base.dtype)
    return MergedTensor(stored, base.dtype, updates.updates, updates.magnitude)


def _is_same_tensor(first: TensorSource, second: TensorSource) -> bool:
    """Compare two tied tensors through the adapter's data, without reading the base's."""
    if isinstance(first, MergedTensor) and isinstance(second, MergedTensor):
        first_update = first.updates[()][0]
        second_update = second.updates[()][0]
        has_same_update = (
            not first.magnitude
            and first_update.scale == second_update.scale
            and first_update.left.shape == second_update.left.shape
            and has_equal_values(first_update.left, second_update.left)
            and has_equal_values(first_update.right, second_update.right)
        )
    else:
        has_same_update = not isinstance(first, MergedTensor) and not isinstance(
            second, MergedTensor
        )
    return has_same_update and has_equal_values(first.stored, second.stored)

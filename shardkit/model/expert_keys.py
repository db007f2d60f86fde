"""The checkpoint keys from which transformers loads quantized experts, one matrix at a time."""

from collections.abc import Collection, Mapping, Sequence

from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from shardkit.checkpoint.tensor_index import TensorMapping
from shardkit.dtypes import get_dtype_name
from shardkit.errors import ShardkitError
from shardkit.model.key_mapping import create_tensor_mappings, match_keys
from shardkit.tensors.lazy_tensor import LazyTensor
from shardkit.tensors.placement import Placement
from shardkit.tensors.tensor_source import get_region_shape

_FIRST_EXPERT_SUFFIX = ".0.down_proj.weight"


def has_per_expert_keys(mapping: TensorMapping) -> bool:
    """Return whether `mapping` stacks the weights of separate linear modules."""
    return mapping.placements is not None and all(
        placement.axes[0] is None and placement.key.endswith(".weight")
        for placement in mapping.placements
    )


def create_per_expert_mappings(
    model: PreTrainedModel, names: Sequence[str]
) -> dict[str, TensorMapping]:
    """Return a mapping from per-expert keys for each of `names` that transformers has one for."""
    saved = revert_weight_conversion(model, {name: model.get_parameter(name) for name in names})
    headers = {
        key: LazyTensor(get_dtype_name(tensor.dtype), tuple(tensor.shape), ())
        for key, tensor in saved.items()
    }
    mappings = create_tensor_mappings(model, headers, set(names))
    mappings += filter(None, (_map_llama4_experts(model, name, name) for name in names))
    return {mapping.name: mapping for mapping in mappings if has_per_expert_keys(mapping)}


def find_llama4_expert_mappings(
    model: PreTrainedModel, stored: Mapping[str, LazyTensor], names: Collection[str]
) -> dict[str, TensorMapping]:
    """Return the mappings of the Llama 4 experts that `stored` has as separate linear modules, each
    by the key that it has in an unquantized checkpoint."""
    stacked_keys = [
        f"{key.removesuffix(_FIRST_EXPERT_SUFFIX)}.{attribute}"
        for key in stored
        if key.endswith(f".experts{_FIRST_EXPERT_SUFFIX}")
        for attribute in ("gate_up_proj", "down_proj")
    ]
    mappings = {
        key: mapping
        for key, name in match_keys(model, stacked_keys, names).items()
        if (mapping := _map_llama4_experts(model, name, key))
    }
    for mapping in mappings.values():
        for placement in mapping.placements or ():
            shape = get_region_shape(placement.source_region)
            if placement.key not in stored or stored[placement.key].shape != shape:
                raise ShardkitError(
                    f"The checkpoint lacks {placement.key} with the shape {list(shape)}. Check "
                    "that it is complete and that config.json belongs to it."
                )
    return mappings


def _map_llama4_experts(model: PreTrainedModel, name: str, key: str) -> TensorMapping | None:
    """transformers has no conversion for these, but replaces them with one MLP for each expert.
    `key` is the checkpoint's name for the parameter `name`."""
    if type(model.get_submodule(name.rpartition(".")[0])).__name__ != "Llama4TextExperts":
        return None
    path, _, attribute = key.rpartition(".")
    expert_count, input_count, output_count = shape = tuple(model.get_parameter(name).shape)
    projections = ("gate_proj", "up_proj") if attribute == "gate_up_proj" else (attribute,)
    row_count = output_count // len(projections)
    placements = tuple(
        Placement(
            key=f"{path}.{expert}.{projection}.weight",
            corner=(0, 0),
            axes=(None, 1, 0),
            origin=(expert, 0, index * row_count),
            shape=(1, input_count, row_count),
        )
        for expert in range(expert_count)
        for index, projection in enumerate(projections)
    )
    return TensorMapping(name, shape, tuple(each.key for each in placements), placements)

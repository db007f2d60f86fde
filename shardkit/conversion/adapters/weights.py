"""Grouping an adapter's tensors by the meaning of their keys."""

import re
from dataclasses import dataclass, field

from shardkit import dtypes
from shardkit.checkpoint.adapter import Adapter
from shardkit.checkpoint.adapter_config import MERGE_ADVICE
from shardkit.errors import ShardkitError
from shardkit.tensors.lazy_tensor import LazyTensor

_KEY_PREFIX = "base_model.model."
_ROLE_BY_SUFFIX = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
# The attributes under which PEFT's wrappers hold the original module or its trained copy.
_WRAPPER_PATTERN = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")


@dataclass
class AdapterWeights:
    """The keys are those of the model that was trained, which transformers may have renamed."""

    lora_layers: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    """By module path, the tensors by role: A, B, and possibly bias or magnitude."""
    copied_parameters: dict[str, LazyTensor] = field(default_factory=dict)
    """The parameters of `modules_to_save`. PEFT copies those modules, which unties them."""
    base_parameters: dict[str, LazyTensor] = field(default_factory=dict)
    """New values for the base model's own parameters, such as biases and resized embeddings."""


def group_adapter_weights(adapter: Adapter) -> AdapterWeights:
    weights = AdapterWeights()
    for full_key, tensor in adapter.tensors.items():
        key = full_key.removeprefix(_KEY_PREFIX)
        if 0 in tensor.shape:
            raise ShardkitError(
                f"{full_key} in the adapter has the shape {list(tensor.shape)}: it was saved under "
                "ZeRO-3 or FSDP without gathering its parameters. Save the adapter again."
            )
        path, separator, suffix = key.partition(".lora_")
        if not separator:
            is_copy = adapter.config.is_in_saved_module(key) and ".original_module." not in key
            parameters = weights.copied_parameters if is_copy else weights.base_parameters
            parameters[_WRAPPER_PATTERN.sub("", key)] = tensor
        elif (role := _ROLE_BY_SUFFIX.get(f"lora_{suffix}")) and tensor.dtype in dtypes.FLOATS:
            weights.lora_layers.setdefault(path, {})[role] = tensor
        else:
            raise ShardkitError(
                f"The adapter has the {tensor.dtype} tensor {full_key}, which is not part of LoRA "
                f"or DoRA. {MERGE_ADVICE}"
            )
    _check_roles(adapter, weights)
    return weights


def _check_roles(adapter: Adapter, weights: AdapterWeights) -> None:
    config = adapter.config
    if not weights.lora_layers:
        raise ShardkitError(f"{adapter.weight_file} has no LoRA weights. Save the adapter again.")
    expected_roles = {"A", "B"}
    if config.use_dora:
        expected_roles.add("magnitude")
    if config.lora_bias:
        expected_roles.add("bias")
    for path, tensors in weights.lora_layers.items():
        if tensors.keys() != expected_roles:
            raise ShardkitError(
                f"The adapter has the tensors {sorted(tensors)} for {path}; with use_dora="
                f"{config.use_dora} and lora_bias={config.lora_bias}, it needs "
                f"{sorted(expected_roles)}. Check that adapter_config.json belongs to its weights."
            )


def create_mismatch_error(reason: str) -> ShardkitError:
    return ShardkitError(
        f"The adapter does not match the base model: {reason}. Pass the model on which it was "
        "trained, with --text-only if that was the causal LM of a multimodal model, or with "
        "--architecture if it was another class than the one in config.json."
    )

"""The `quantization_config` of a checkpoint that `--quantize` writes."""

from collections.abc import Collection, Mapping
from typing import Any

from shardkit.checkpoint.tensor_index import TensorIndex, TensorMapping
from shardkit.model.expert_keys import has_per_expert_keys
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.quantization_presets import QuantizationPreset


def create_quantization_config(
    preset: QuantizationPreset,
    index: TensorIndex,
    model_spec: ModelSpec,
    weights: Mapping[str, TensorMapping],
) -> dict[str, Any]:
    """Return the settings for the plain `index` after its `weights` are quantized."""
    storage_format = "float-quantized" if preset.is_float else "pack-quantized"
    group = {
        "targets": ["Linear"],
        "format": storage_format,
        "weights": _create_arguments(preset, "group" if preset.group_size else "channel"),
        # FP8 kernels multiply two FP8 operands. These scales are computed at run time.
        "input_activations": _create_arguments(preset, "token") if preset.is_float else None,
    }
    ignored = _list_ignored_modules(index, model_spec, weights)
    if any(len(each.shape) == 3 and not has_per_expert_keys(each) for each in weights.values()):
        ignored.append(r"re:.*\.experts(\.|$)")  # See stacked_experts.py.
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage_format,
        "config_groups": {"group_0": group},
        "ignore": ignored,
        # transformers then decodes the weights while loading, not in the first forward pass. That
        # fails for Conv1D, and for models that use a layer's `weight` before it, such as T5.
        "dequantize": True,
    }


def _create_arguments(preset: QuantizationPreset, strategy: str) -> Mapping[str, Any]:
    return {
        "type": "float" if preset.is_float else "int",
        "num_bits": preset.bit_count,
        "symmetric": True,
        "strategy": strategy,
        "group_size": preset.group_size,
        "dynamic": strategy == "token",
    }


def _list_ignored_modules(
    index: TensorIndex, model_spec: ModelSpec, quantized_names: Collection[str]
) -> list[str]:
    """Return each module that keeps its weight matrix and that another program may take for linear.

    transformers matches its own module names, and vLLM those of the checkpoint. vLLM also has
    linear modules for routers, and for the tensors that transformers does not load.
    """
    keys = {key for key, tensor in index.unused.items() if len(tensor.shape) == 2}
    for name, shape in model_spec.shapes.items():
        module = model_spec.modules[name.rpartition(".")[0]]
        if len(shape) == 2 and module.module_type != "embedding" and name not in quantized_names:
            keys.add(name)
            keys.update(index.mappings[name].keys if name in index.mappings else ())
    return sorted(key.removesuffix(".weight") for key in keys if key.endswith(".weight"))

"""Describing a model as plain data: its `ModelSpec` and the dtypes of its tensors."""

import re
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardkit.dtypes import get_dtype_name
from shardkit.model.family_lookup import has_declared_family
from shardkit.plan.model_spec import ModelSpec, ModuleSpec, ModuleType

_MODULE_TYPES: dict[type, ModuleType] = {
    nn.Linear: "linear",
    Conv1D: "conv1d",
    nn.Embedding: "embedding",
}


def get_module_type(module: nn.Module) -> ModuleType:
    return next(
        (module_type for base, module_type in _MODULE_TYPES.items() if isinstance(module, base)),
        "other",
    )


def has_plain_linear_forward(cls: type[nn.Module]) -> bool:
    """Return whether `cls` computes what `nn.Linear` or `Conv1D` does."""
    return cls.forward in (nn.Linear.forward, Conv1D.forward)


def _is_remote_code(cls: type) -> bool:
    return cls.__module__.startswith("transformers_modules.")


def _get_tp_plan(model: PreTrainedModel) -> dict[str, str]:
    """Return the config's `base_model_tp_plan`, unless remote code only inherits it, in which case
    the plan may not describe that code."""
    config = model.config
    declaring_class = next(cls for cls in type(config).__mro__ if "base_model_tp_plan" in vars(cls))
    if _is_remote_code(type(model)) and not _is_remote_code(declaring_class):
        return {}
    return config.base_model_tp_plan or {}


def _get_base_model_prefix(model: PreTrainedModel) -> str:
    if model.base_model is not model:
        return f"{model.base_model_prefix}."
    # A few task-specific classes declare a base_model_prefix that is not one of their submodules.
    submodel_names = [
        name for name, child in model.named_children() if isinstance(child, PreTrainedModel)
    ]
    return "model." if submodel_names == ["model"] else ""


def find_language_model(model: PreTrainedModel) -> str | None:
    """Return the path of the base model that a multimodal `model` builds from its text config, or
    None if there is no such submodel."""
    if not model.config.sub_configs:
        return None
    text_config = model.config.get_text_config(decoder=True)
    if type(text_config) is type(model.config):
        return None
    submodels = [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and type(module.config) is type(text_config)
    ]
    # An encoder can have the same config class as the language model.
    submodels.sort(key=lambda item: item[1].config is not text_config)
    for path, module in submodels:
        return f"{path}.{_get_base_model_prefix(module)}".removesuffix(".")
    return None


def create_model_spec(model: PreTrainedModel) -> ModelSpec:
    """Return the description of `model` that the planner reads. That of a multimodal model is
    rooted at its language model, unless its own family or TP plan covers that."""
    model_spec = _describe_model(model)
    path = find_language_model(model)
    if (
        path is None
        or any(f"{model_spec.prefix}{key}".startswith(f"{path}.") for key in model_spec.tp_plan)
        or has_declared_family(model_spec.model_type, remote_code=model_spec.remote_code)
    ):
        return model_spec
    language_model = model.get_submodule(path)
    return replace(
        model_spec,
        text_model_type=language_model.config.model_type,
        config=language_model.config.to_dict(),
        tp_plan=_get_tp_plan(language_model),
        prefix=f"{path}.",
    )


def _describe_model(model: PreTrainedModel) -> ModelSpec:
    modules = dict(model.named_modules(remove_duplicate=False))
    vocabulary_modules = []
    with suppress(NotImplementedError):  # An image or audio model has no vocabulary.
        vocabulary_modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    return ModelSpec(
        model_type=model.config.model_type,
        remote_code=_is_remote_code(type(model)),
        config=model.config.to_dict(),
        tp_plan=_get_tp_plan(model),
        prefix=_get_base_model_prefix(model),
        modules={
            path: ModuleSpec(
                get_module_type(module),
                type(module).__name__,
                vars(module),
                tuple(dict(module.named_children())),
            )
            for path, module in modules.items()
        },
        shapes={
            name: tuple(tensor.shape) for name, tensor in model.state_dict(keep_vars=True).items()
        },
        ties=model.get_expanded_tied_weights_keys(all_submodels=True),
        vocabulary=tuple(path for path, module in modules.items() if module in vocabulary_modules),
    )


def get_dominant_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of the largest parameter. `model.dtype` is that of the first parameter,
    which may differ from the rest."""
    return max(model.parameters(), key=torch.numel).dtype


def get_tensor_dtypes(model: PreTrainedModel, target_dtype: str) -> dict[str, str]:
    """Return each tensor's dtype when the model is loaded in `target_dtype`.

    As in transformers, some modules stay in float32, and a tensor that the model's code creates
    with an explicit dtype keeps it.
    """
    actual_dtypes = {
        name: tensor.dtype for name, tensor in model.state_dict(keep_vars=True).items()
    }
    dominant_dtype = get_dominant_dtype(model)
    dtype_overrides = model._get_dtype_plan(getattr(torch, target_dtype))
    dtypes = {
        name: target_dtype if dtype == dominant_dtype else get_dtype_name(dtype)
        for name, dtype in actual_dtypes.items()
    }
    for pattern, dtype in dtype_overrides.items():
        matching_names = filter(re.compile(pattern.replace("*", ".*")).search, actual_dtypes)
        dtypes |= {
            name: get_dtype_name(dtype)
            for name in matching_names
            if actual_dtypes[name].is_floating_point
        }
    return dtypes

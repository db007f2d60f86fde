"""Preparing the meta model that a caller passes as `model=`."""

from contextlib import suppress
from copy import deepcopy

import torch
from torch import nn
from transformers import PreTrainedModel

from shardkit.errors import ShardkitError, format_names
from shardkit.model.introspection import create_model_spec, get_dominant_dtype
from shardkit.model.meta import MetaModel, build_meta_model


def prepare_user_model(model: PreTrainedModel, dtype: str) -> MetaModel:
    """Give `model` the dtypes that it would have if it had been built in `dtype`.

    A model that was built in another dtype, or cast with `to`, would round the tensors that must
    stay in float32, such as rotary frequencies.
    """
    _check_is_meta_model(model)
    target_dtype = getattr(torch, dtype)
    dominant_dtype = get_dominant_dtype(model)
    expected_dtypes = {
        name: target_dtype
        for name, tensor in model.state_dict().items()
        if tensor.dtype == dominant_dtype
    }
    reference = _build_reference_model(model, dtype)
    expected_dtypes |= _get_reference_dtypes(model, reference, dtype)
    for name, tensor in _get_named_tensors(model).items():
        if name in expected_dtypes:
            tensor.data = tensor.data.to(expected_dtypes[name])
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = target_dtype
    return MetaModel(model, create_model_spec(model), dtype, reference)


def _check_is_meta_model(model: object) -> None:
    usage = 'model= takes a new transformers model built under `with torch.device("meta")`'
    if not isinstance(model, nn.Module) or not isinstance(model, PreTrainedModel):
        description = "a class" if isinstance(model, type) else f"a {type(model).__name__}"
        raise ShardkitError(f"{usage}, not {description}.")
    if names := [name for name, weight in model.named_parameters() if not weight.is_meta]:
        raise ShardkitError(f"{usage}. This one has values already in {format_names(names)}.")


def _get_reference_dtypes(
    model: PreTrainedModel, reference: nn.Module, dtype: str
) -> dict[str, torch.dtype]:
    """Return the dtypes in `reference`, and in a new build of each submodel that it lacks."""
    tensors = _get_named_tensors(reference)
    for path, module in model.named_modules():
        is_submodel = module is not model and isinstance(module, PreTrainedModel)
        if is_submodel and tensors.keys().isdisjoint(_get_named_tensors(module, path)):
            tensors |= _get_named_tensors(_build_reference_model(module, dtype), path)
    return {name: tensor.dtype for name, tensor in tensors.items()}


def _build_reference_model(model: PreTrainedModel, dtype: str) -> nn.Module:
    """Build the nearest class of `model` that needs only a config, or else an empty module."""
    for cls in type(model).__mro__:
        if issubclass(cls, PreTrainedModel):
            with suppress(ShardkitError):
                return build_meta_model(deepcopy(model.config), cls, dtype)
    return nn.Module()


def _get_named_tensors(module: nn.Module, prefix: str = "") -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(prefix, remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(prefix, remove_duplicate=False)])

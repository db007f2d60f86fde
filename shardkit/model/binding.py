"""Assigning a rank's tensors to a meta model, and initializing its computed buffers."""

from collections.abc import Mapping, Sequence

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from shardkit import limits
from shardkit.errors import ShardkitError, format_names
from shardkit.model.introspection import get_module_type
from shardkit.model.key_mapping import match_keys
from shardkit.plan.model_spec import ModelSpec
from shardkit.shards.manifest import Manifest
from shardkit.utils.logger import logger

_SENTINEL_BYTE = 0xA5  # Fills a buffer, to detect whether the model initializes it.
_BUFFER_TOLERANCE = torch.finfo(torch.bfloat16).eps
# By module type, the attributes that store the weight's size along each axis.
_SIZE_ATTRIBUTES = {
    "linear": ("out_features", "in_features"),
    "conv1d": ("nx", "nf"),
    "embedding": ("num_embeddings", "embedding_dim"),
}


def map_parameter_names(
    model: PreTrainedModel, model_spec: ModelSpec, manifest: Manifest
) -> dict[str, str]:
    """Return the manifest's name for each of the model's tensors.

    transformers renames parameters between releases, so a manifest name that the model lacks is
    resolved again from its source checkpoint keys.
    """
    records = manifest.get_parameter_records()
    names = {name: name for name in records if name in model_spec.shapes}
    renamed = {name: records[name] for name in records.keys() - names.keys()}
    if renamed:
        names_by_source_key = {
            key: name for name, record in renamed.items() for key in record.source_keys
        }
        for key, name in match_keys(model, names_by_source_key, model_spec.shapes).items():
            names.setdefault(name, names_by_source_key[key])
    names |= {alias: name for alias, name in manifest.ties.items() if alias in model_spec.shapes}
    for alias, name in model_spec.ties.items():
        if tied_name := names.get(name, names.get(alias)):
            names.setdefault(alias, tied_name)
            names.setdefault(name, tied_name)

    advice = (
        f"The weights were saved from {manifest.architecture}; the model's class and config must "
        "match."
    )
    if (version := manifest.transformers_version) != transformers.__version__:
        advice += (
            f" If they do, use transformers {version}, which wrote the shards, or convert again."
        )
    class_name = type(model).__name__
    if missing := model_spec.shapes.keys() - names.keys():
        raise ShardkitError(
            f"{class_name} needs {format_names(missing)}, which the shards lack. {advice}"
        )
    if unused := records.keys() - set(names.values()):
        raise ShardkitError(f"{class_name} has no parameter for {format_names(unused)}. {advice}")
    for name, stored_name in names.items():
        if model_spec.shapes[name] != (shape := records[stored_name].shape):
            raise ShardkitError(
                f"{name} has shape {list(model_spec.shapes[name])} in {class_name} and "
                f"{list(shape)} in the shards. {advice}"
            )
    return names


# Inference tensors have no version counter, which the fused kernels need to detect edits.
@torch.inference_mode(False)
def compute_buffers(model: PreTrainedModel, device: torch.device) -> None:
    """Initialize the non-persistent buffers, which no checkpoint stores.

    Call this before `bind_tensors`, or it would also initialize the loaded weights.
    """
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    total_bytes = sum(buffer.nbytes for _, buffer in model.named_non_persistent_buffers())
    if total_bytes > limits.MAX_COMPUTED_BUFFER_BYTES:
        raise ShardkitError(
            f"config.json requires {total_bytes:,} bytes of computed buffers; "
            f"the limit is {limits.MAX_COMPUTED_BUFFER_BYTES:,}."
        )
    # Recompute even the buffers that have values, as under accelerate, because they may have been
    # computed in half precision.
    original_buffers = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    for name, buffer in original_buffers.items():
        sentinel_buffer = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
        _view_as_bytes(sentinel_buffer).fill_(_SENTINEL_BYTE)
        _set_buffer(model, name, sentinel_buffer)
    if original_buffers:
        for module in model.modules():
            module._is_hf_initialized = False
        with torch.device("cpu"):  # transformers computes them on the caller's default device.
            model.initialize_weights()

    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        original = original_buffers.get(name, buffer)
        if _is_uninitialized(buffer):
            if original.is_meta:
                raise ShardkitError(
                    f"{type(model).__name__} does not initialize its buffer {name}. Fill it in "
                    "_init_weights, or give it values off the meta device."
                )
            buffer = original
        elif not original.is_meta and not _is_close(original, buffer):
            logger.warning(
                f"Buffer {name} differed from the values that the config defines, and was "
                "recomputed."
            )
        _set_buffer(model, name, buffer.to(device))


def bind_tensors(
    model: PreTrainedModel, names: Mapping[str, str], tensors: Mapping[str, torch.Tensor]
) -> None:
    """Assign `tensors` to the model. Names that map to one stored tensor share a parameter, which
    ties them."""
    parameters = {name: nn.Parameter(data, requires_grad=False) for name, data in tensors.items()}
    for name, stored_name in names.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        is_parameter = attribute in module._parameters
        setattr(
            module, attribute, parameters[stored_name] if is_parameter else tensors[stored_name]
        )
        set_size_attributes(module, attribute, tensors[stored_name].shape)
    named_tensors = [*model.named_parameters(), *model.named_buffers()]
    if unloaded_names := [name for name, tensor in named_tensors if tensor.is_meta]:
        raise ShardkitError(f"Nothing was loaded for {format_names(unloaded_names)}.")
    model.eval()


def set_size_attributes(module: nn.Module, attribute: str, shape: Sequence[int]) -> None:
    """Make attributes such as `in_features` describe the `shape` of the tensor `attribute`."""
    if attribute == "weight" and (names := _SIZE_ATTRIBUTES.get(get_module_type(module))):
        vars(module).update(zip(names, shape, strict=True))


def _is_close(original: torch.Tensor, computed: torch.Tensor) -> bool:
    if original.shape != computed.shape:
        return False
    return torch.allclose(
        original.to(computed), computed, rtol=_BUFFER_TOLERANCE, atol=_BUFFER_TOLERANCE
    )


def _is_uninitialized(buffer: torch.Tensor) -> bool:
    data = _view_as_bytes(buffer).numpy()
    return bool(data.size and data[0] == _SENTINEL_BYTE == data.min() == data.max())


def _set_buffer(model: nn.Module, name: str, buffer: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    model.get_submodule(path)._buffers[attribute] = buffer


def _view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)

"""Tensors that a checkpoint may omit, such as Marian's positions and BART's final_logits_bias."""

import re
from collections.abc import Collection
from copy import deepcopy

import torch
from transformers import PreTrainedModel

from shardkit.dtypes import get_dtype_name
from shardkit.tensors.constant import create_in_memory_tensor
from shardkit.tensors.lazy_tensor import LazyTensor


def compute_omitted_weights(
    model: PreTrainedModel, stored_names: Collection[str]
) -> dict[str, LazyTensor]:
    """Return the omitted weights that the model initializes deterministically.

    `stored_names` are the model's names for the tensors that the checkpoint contains.
    """
    weights = {}
    for name in sorted(_list_optional_tensors(model) - {*stored_names}):
        with torch.random.fork_rng(devices=[]):
            weight = _initialize_weight(model, name)
            second_weight = _initialize_weight(model, name)
        if weight.equal(second_weight):  # It is neither random nor still NaN.
            data = weight.numpy().tobytes()
            weights[name] = create_in_memory_tensor(
                get_dtype_name(weight.dtype), tuple(weight.shape), data
            )
    return weights


def _list_optional_tensors(model: PreTrainedModel) -> set[str]:
    """Return the tensors that transformers does not save, and the buffers that it does not need."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    buffer_names = {
        name
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and any(re.search(pattern, name) for pattern in patterns)
    }
    buffer_names -= {name for name, _ in model.named_non_persistent_buffers()}
    return buffer_names | {*(model._keys_to_ignore_on_save or ())}


@torch.no_grad()
def _initialize_weight(model: PreTrainedModel, name: str) -> torch.Tensor:
    path, _, attribute = name.rpartition(".")
    original = model.get_submodule(path)
    # The copy shares the children, which stay on the meta device: they may be the whole model.
    module = deepcopy(original, {id(child): child for child in original.children()})
    module.to_empty(device="cpu", recurse=False)
    weight = torch.full_like(getattr(module, attribute), torch.nan, dtype=torch.float32)
    getattr(module, attribute).data = weight
    with torch.device("cpu"):  # Override the caller's default device.
        model._init_weights(module)
    return weight

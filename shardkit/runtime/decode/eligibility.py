"""Deciding whether a replay, which runs no Python code, is equivalent to a forward pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from operator import is_, itemgetter
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from shardkit.model.code_locations import find_code_locations
from shardkit.model.config_changes import GENERATION_FIELDS
from shardkit.model.experts import can_capture_grouped_product
from shardkit.runtime.kernels.layer_snapshot import has_active_hooks, snapshot_layer
from shardkit.utils.garbage_collection import disable_gc

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LIBRARY_PACKAGES = {
    "deepspeed",
    "huggingface_hub",
    "kernels",
    "packaging",
    "shardkit",
    "torch",
    "transformers",
    "triton",
    *sys.stdlib_module_names - {"unittest"},
}
# A reload replaces these, and no forward pass reads them.
_METADATA_ATTRIBUTES = ("name_or_path", "generation_config")
_RELOADED_CONFIG_FIELDS = {"_name_or_path", *GENERATION_FIELDS}


def is_text_decoder(model: "PreTrainedModel") -> bool:
    return (
        hasattr(model, "generate")
        and not model.config.is_encoder_decoder
        and model.config.get_text_config() is model.config
    )


def supports_static_cache(model: "PreTrainedModel") -> bool:
    """Return whether transformers declares that the model's own layers work with a static cache.
    GPT-Neo's, for example, take the last slot for the current position."""
    return bool(getattr(model, "_can_compile_fullgraph", False))


def find_unsupported_feature(model: "PreTrainedModel") -> str | None:
    """Return the part of the model's current state that a graph cannot reproduce, if any."""
    if has_active_hooks(model):
        return "hooks"
    if model.config._attn_implementation not in ("sdpa", "eager"):
        return f"{model.config._attn_implementation} attention"
    for module in model.modules():
        if module.training:
            return "training mode"
        if "dynamic" in str(vars(module).get("rope_type")):
            return "dynamic RoPE"
    return None


def count_expert_copy_bytes(model: "PreTrainedModel") -> int:
    """Return the memory per sequence that a graph of the experts holds for as long as it exists.

    Without the grouped product, transformers copies the weights of each token's experts.
    """
    expert_bytes = [
        sum(weight[0].nbytes for weight in module.parameters(recurse=False))
        for module in model.modules()
        if isinstance(down_weight := module._parameters.get("down_proj"), torch.Tensor)
        and hasattr(module, "has_gate")
        and not can_capture_grouped_product(down_weight)
    ]
    return max(expert_bytes, default=0) * (getattr(model.config, "num_experts_per_tok", 1) or 1)


def has_default_modes() -> bool:
    """Return whether this thread runs operators without autocast, gradients or interception."""
    return not (
        torch.is_grad_enabled()
        or torch.is_autocast_enabled("cuda")
        or torch._C._len_torch_dispatch_stack()
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
    )


def snapshot_model(model: "PreTrainedModel") -> Callable[[], bool]:
    """Return a function that reports whether the model's modules, code and configs are unchanged.

    A graph reads tensors by address, so an in-place edit of a weight or buffer is not a change.
    """
    is_unchanged = snapshot_layer(
        model,
        cache(find_code_locations),
        track_buffer_edits=False,
        ignored_attributes=[name for name in _METADATA_ATTRIBUTES if name in vars(model)],
    )
    attributes = [vars(module) for module in model.modules() if "config" in vars(module)]
    # The snapshot compares configs with `==`, which ignores the attention implementation.
    configs = list(map(itemgetter("config"), attributes))
    settings = list({id(config): vars(config) for config in configs}.values())
    # A rank's view of the config refers to the shared one, which must not be copied.
    settings_copy = deepcopy(settings, {id(config): config for config in configs})

    def is_model_unchanged() -> bool:
        for current, original in zip(settings, settings_copy, strict=True):
            for name in current.keys() & _RELOADED_CONFIG_FIELDS:
                original[name] = current[name]
        return (
            is_unchanged()
            and all(map(is_, map(itemgetter("config"), attributes), configs))
            and settings == settings_copy
        )

    return is_model_unchanged


@contextmanager
def record_user_modules() -> Iterator[set[str]]:
    """Yield a set that, after the block, names the non-library Python modules that it ran.

    No profiler may be active, because Python cannot reinstall one that is written in C.
    """
    module_names: set[str] = set()

    def record_call(frame: FrameType, event: str, _argument: object) -> None:
        if event == "call":
            module_names.add(frame.f_globals.get("__name__", ""))

    user_modules: set[str] = set()
    with disable_gc():  # A finalizer is not part of the block.
        sys.setprofile(record_call)
        try:
            yield user_modules
        finally:
            sys.setprofile(None)
    user_modules.update(
        name
        for name in module_names
        # Generated functions, such as Triton's launchers, belong to no module.
        if name and not name.startswith("namedtuple_")
        if name.partition(".")[0] not in _LIBRARY_PACKAGES
    )

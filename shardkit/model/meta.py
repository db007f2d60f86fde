"""Building a model on the meta device."""

import threading
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_utils import set_zero3_state

from shardkit import limits
from shardkit.dtypes import get_dtype_name
from shardkit.errors import ShardkitError, wrap_errors
from shardkit.model.config import (
    create_remote_code_error,
    get_generation_overrides,
    get_model_class,
    read_config,
    read_generation_config,
)
from shardkit.model.introspection import create_model_spec, get_tensor_dtypes
from shardkit.plan.model_spec import ModelSpec
from shardkit.shards.manifest import Manifest

# A build patches `torch.nn.init` and the default dtype. Overlapping builds would restore each
# other's patches, and leave every later module of the process uninitialized.
_BUILD_LOCK = threading.RLock()


@dataclass(frozen=True)
class MetaModel:
    """A model on the meta device, built for `dtype`, and its description for the planner."""

    module: PreTrainedModel
    spec: ModelSpec
    dtype: str
    reference: nn.Module | None = None
    """For a user's model only: the same class, built from the config alone."""

    @property
    def is_user_model(self) -> bool:
        return self.reference is not None

    @cached_property
    def tensor_dtypes(self) -> dict[str, str]:
        return get_tensor_dtypes(self.module, self.dtype)


@dataclass(frozen=True)
class ModelDefinition:
    """A directory with a config and possibly code, from which a model can be built."""

    directory: Path
    architecture: str | None = None
    """The name of the model's class. It defaults to the one in the config."""
    trust_remote_code: bool = False

    @classmethod
    def from_manifest(cls, manifest: Manifest, directory: Path, trust_remote_code: bool) -> Self:
        if manifest.remote_code and not trust_remote_code:
            raise create_remote_code_error(manifest.model_type)
        return cls(directory, manifest.architecture, manifest.remote_code)

    def build(self, dtype: str | None) -> MetaModel:
        """Build the model for `dtype`, by default the config's."""
        config = read_config(self.directory, self.trust_remote_code)
        dtype = dtype or get_dtype_name(config.dtype or "float32")
        model_class = get_model_class(
            config, self.directory, self.architecture, self.trust_remote_code
        )
        # As in transformers' auto classes, a text-only class takes a multimodal config's text part.
        if model_class.config_class is config.sub_configs.get("text_config", ...):
            config = config.get_text_config()
        module = build_meta_model(config, model_class, dtype)
        return MetaModel(module, create_model_spec(module), dtype)


def build_meta_model(
    config: PreTrainedConfig, model_class: type[PreTrainedModel], dtype: str
) -> PreTrainedModel:
    """Return an instance of `model_class` on the meta device, with uninitialized weights."""
    module_counter = count(1)

    def count_module(*_: Any) -> None:
        if next(module_counter) > limits.MAX_MODULES:
            raise ShardkitError(f"config.json defines more than {limits.MAX_MODULES:,} modules.")

    with (
        _BUILD_LOCK,
        nn.modules.module.register_module_module_registration_hook(count_module),
        wrap_errors(f"Cannot build {model_class.__name__} from config.json", Exception),
        # Otherwise DeepSpeed would build the model once TrainingArguments has a ZeRO-3 config.
        set_zero3_state(),
        torch.device("meta"),
        initialization.no_init_weights(),
        initialization.meta_device_safe_creation_ops(),
    ):
        return model_class._from_config(config, dtype=getattr(torch, dtype))


def check_torch_is_unpatched() -> None:
    """Raise inside a context manager that patches torch's constructors, where loaded weights would
    be rounded or discarded."""
    probe = nn.LayerNorm(1, device="cpu", dtype=torch.float64).weight
    if probe.is_meta or probe.dtype != torch.float64 or probe.numel() != 1:
        raise ShardkitError(
            "Cannot load inside DeepSpeed's OnDevice or zero.Init, or accelerate's "
            "init_empty_weights. Load after that block has ended."
        )


def apply_checkpoint_settings(meta_model: MetaModel, directory: Path) -> None:
    """Set the path and the generation config, as `from_pretrained` does."""
    model = meta_model.module
    # Pipelines load the tokenizer from this path.
    model.name_or_path = model.config.name_or_path = str(directory)
    if not model.can_generate():
        return
    if not meta_model.is_user_model:
        model.generation_config = read_generation_config(directory)
    elif model.generation_config._from_model_config:
        # Update it in place, because the caller may hold a reference to it.
        settings = vars(read_generation_config(directory))
        settings = settings | get_generation_overrides(model, directory)
        vars(model.generation_config).update(settings)

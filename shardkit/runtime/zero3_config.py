"""Extracting and validating the DeepSpeed settings that determine how ZeRO-3 stores parameters."""

import os
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import hjson
from deepspeed.runtime.config import DeepSpeedConfig

from shardkit import limits
from shardkit.errors import ShardkitError, wrap_errors

DeepSpeedConfigSource = Mapping[str, Any] | str | os.PathLike[str]
_PRECISION_SECTIONS = ("fp16", "bf16", "bfloat16")
# Other settings, such as batch sizes, may still be "auto". deepspeed.initialize validates them.
_PARTITION_SECTIONS = ("zero_optimization", "aio", "data_types", *_PRECISION_SECTIONS)
# Each entry is (section, key, supported values). Any other value makes DeepSpeed store something
# other than flat partitions of unsharded parameters.
_UNSUPPORTED_LAYOUT_OPTIONS: tuple[tuple[str, str, tuple[object, ...]], ...] = (
    ("tensor_parallel", "autotp_size", (0, 1)),
    ("expert_parallel", "enabled", (False,)),
    ("weight_quantization", "quantized_initialization", ({},)),
    ("zero_optimization", "zero_quantized_nontrainable_weights", (False,)),
)


def get_partition_settings(
    config: DeepSpeedConfigSource, trainer_config: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the validated sections of `config` that `zero.Init` reads.

    `trainer_config` is the config that transformers' TrainingArguments has filled in, if any.
    """
    with wrap_errors("The DeepSpeed config is not valid", Exception):
        if not isinstance(config, Mapping):
            text = limits.read_bounded(Path(config).expanduser(), limits.MAX_CONFIG_BYTES)
            config = dict(hjson.loads(text.decode("utf-8-sig")))
        settings = {key: deepcopy(config[key]) for key in _PARTITION_SECTIONS if key in config}
        if (stage := settings.get("zero_optimization", {}).get("stage", 0)) != 3:
            raise ShardkitError(
                f"The DeepSpeed config has ZeRO stage {stage!r}; load_zero3 needs "
                '{"zero_optimization": {"stage": 3}}.'
            )
        for section, key, supported_values in _UNSUPPORTED_LAYOUT_OPTIONS:
            if config.get(section, {}).get(key) not in (None, *supported_values):
                raise ShardkitError(f"load_zero3 does not support {section}.{key}. Remove it.")
        for key in _PRECISION_SECTIONS:
            if settings.get(key, {}).get("enabled") == "auto":
                settings[key]["enabled"] = _is_enabled_by_trainer(key, trainer_config or {})
        settings["train_micro_batch_size_per_gpu"] = 1
        DeepSpeedConfig(settings)
    return settings


def _is_enabled_by_trainer(precision: str, trainer_config: Mapping[str, Any]) -> bool:
    enabled = trainer_config.get(precision, {}).get("enabled")
    if not isinstance(enabled, bool):
        raise ShardkitError(
            f'The DeepSpeed config leaves {precision}.enabled at "auto", so the dtype is unknown. '
            "Set it, or create TrainingArguments(deepspeed=...) before calling load_zero3."
        )
    return enabled

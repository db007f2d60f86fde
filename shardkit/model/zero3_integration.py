"""Telling transformers that a model's parameters are ZeRO-3 partitions."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from transformers import PreTrainedModel
from transformers.integrations import deepspeed as integration

from shardkit.model.patching import Method, wrap_method


@dataclass(frozen=True)
class _Zero3Config:
    """The part of `HfDeepSpeedConfig` that transformers reads to detect ZeRO-3."""

    config: Mapping[str, Any]

    def is_zero3(self) -> bool:
        return True


def get_trainer_config() -> Mapping[str, Any] | None:
    """Return the DeepSpeed config of the latest TrainingArguments, with "auto" values resolved."""
    return integration.deepspeed_config()


def mark_partitioned(model: PreTrainedModel, settings: Mapping[str, Any]) -> None:
    """Enable transformers' ZeRO-3 handling during the model's calls.

    Under ZeRO-3, ranks must keep generating until all have finished, drop the same layers, and
    gather embeddings to resize them. transformers does so if a process-wide config is set. It is
    set only during these calls, because it also changes what `from_pretrained` builds.
    """
    for name in ("forward", "generate", "resize_token_embeddings"):
        if hasattr(model, name):
            wrap_method(model, name, partial(_wrap_with_zero3_config, settings=settings))


def _wrap_with_zero3_config(method: Method, settings: Mapping[str, Any]) -> Method:
    @wraps(method)
    def call_with_zero3_config(*args: Any, **kwargs: Any) -> Any:
        if integration.deepspeed_config() is not None:
            return method(*args, **kwargs)
        zero3_config = _Zero3Config(settings)  # transformers keeps only a weak reference to it.
        integration.set_hf_deepspeed_config(zero3_config)
        try:
            return method(*args, **kwargs)
        finally:
            integration.unset_hf_deepspeed_config()
            del zero3_config

    return call_with_zero3_config

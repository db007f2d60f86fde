"""Pointing vLLM's arguments at a local directory with the config and tokenizer of the shards.

vLLM reads those files before it creates a model loader, and has no hook for it. It would not find
the `tpN/` directories of a Hub repository, and it accepts a bucket URL only for Run:ai's loaders.
"""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

from shardkit.errors import ShardkitError, format_names
from shardkit.integrations.vllm import LOAD_FORMAT

_REFERENCES_KEY = "shards_by_model_directory"


def patch_engine_arguments() -> None:
    # `__post_init__` is too early to wrap: it is what loads the plug-ins.
    for name in ("create_engine_config", "create_model_config"):
        setattr(EngineArgs, name, _wrap_config_factory(getattr(EngineArgs, name)))


def get_shard_references(extra_config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the fields of each model directory's `ShardReference`. vLLM sends
    `model_loader_extra_config` to every rank, including those on other machines."""
    if unknown_keys := extra_config.keys() - {_REFERENCES_KEY}:
        raise ShardkitError(
            f"--load-format {LOAD_FORMAT} has no options, but --model-loader-extra-config sets "
            f"{format_names(unknown_keys)}. Omit it."
        )
    return extra_config.get(_REFERENCES_KEY, {})


def _wrap_config_factory(create_config: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(create_config)
    def create_config_for_shards(arguments: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        if arguments.load_format.lower() == LOAD_FORMAT:
            _redirect_model(arguments)
        return create_config(arguments, *args, **kwargs)

    return create_config_for_shards


def _redirect_model(arguments: EngineArgs) -> None:
    if arguments.model in get_shard_references(arguments.model_loader_extra_config):
        return
    from shardkit.integrations.vllm.model_directory import write_model_directory
    from shardkit.integrations.vllm.shard_reference import resolve_reference
    from shardkit.storage.bucket.url import is_bucket_url

    if is_bucket_url(arguments.model):
        # A bucket client does not survive a fork. `vllm serve` already spawns; `LLM` does not.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    reference, reader = resolve_reference(
        arguments.model, arguments.revision, tp=arguments.tensor_parallel_size
    )
    with reader:
        directory = str(write_model_directory(reader, Path(envs.VLLM_CACHE_ROOT, "shardkit")))
    arguments.model_loader_extra_config = {_REFERENCES_KEY: {directory: reference._asdict()}}
    arguments.served_model_name = arguments.served_model_name or arguments.model
    if arguments.tokenizer == arguments.model:
        arguments.tokenizer = directory
    arguments.model = directory
    arguments.revision = None

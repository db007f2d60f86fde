"""The vLLM model loader for `--load-format shardkit`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from vllm.config import ModelConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader

from shardkit.errors import ShardkitError, format_names
from shardkit.integrations.vllm.engine_arguments import get_shard_references

if TYPE_CHECKING:
    from shardkit.integrations.vllm.deferred_checkpoint import DeferredCheckpoint

# vLLM configures only the loggers below its own.
logger = init_logger("vllm.shardkit")


class ShardkitModelLoader(BaseModelLoader):
    """Loads the served model from its shards. Any other model that shares the load config, such as
    a draft model, is an ordinary checkpoint and goes to vLLM's default loader."""

    def download_model(self, model_config: ModelConfig) -> None:
        """Do nothing, because the bytes that a rank needs are known only as it loads."""

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Return the tensors for an in-place reload, as after `sleep`."""
        if checkpoint := self._open_checkpoint(model_config):
            return checkpoint.iter_tensors()
        return self._create_default_loader().get_all_weights(model_config, model)

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        from shardkit.integrations.vllm.parameter_check import iter_unset_parameters
        from shardkit.integrations.vllm.write_tracker import WriteTracker

        start_time = time.perf_counter()
        if (checkpoint := self._open_checkpoint(model_config)) is None:
            self._create_default_loader().load_weights(model, model_config)
            return
        class_name = type(model).__name__
        if getattr(model, "secondary_weights", None):
            raise ShardkitError(
                f"vLLM's {class_name} also reads weight files that are not among the shards, which "
                "--load-format shardkit does not support. Serve the original checkpoint."
            )
        with WriteTracker(model) as tracker:
            loaded_names = model.load_weights(checkpoint.iter_tensors()) or ()  # type: ignore[operator]
        is_draft = model_config.runner_type == "draft"
        if names := list(iter_unset_parameters(model, tracker, loaded_names, is_draft=is_draft)):
            raise ShardkitError(
                f"The shards leave parameters of vLLM's {class_name} unset: {format_names(names)}. "
                "Check --hf-overrides and --convert, or convert a checkpoint that has them."
            )
        logger.info(
            "Read and verified %d of the shards' %d bytes in %.2f seconds",
            checkpoint.read_byte_count,
            checkpoint.total_byte_count,
            time.perf_counter() - start_time,
        )

    def _open_checkpoint(self, model_config: ModelConfig) -> "DeferredCheckpoint | None":
        from shardkit.integrations.vllm.deferred_checkpoint import DeferredCheckpoint
        from shardkit.integrations.vllm.shard_reference import ShardReference

        references = get_shard_references(self.load_config.model_loader_extra_config)
        if (fields := references.get(model_config.model)) is None:
            return None
        group = get_tp_group()
        return DeferredCheckpoint(
            ShardReference(**fields).open_reader(group.rank_in_group, group.world_size)
        )

    def _create_default_loader(self) -> DefaultModelLoader:
        config = replace(self.load_config, load_format="auto", model_loader_extra_config={})
        return DefaultModelLoader(config)

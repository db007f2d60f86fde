"""The engine that `shardkit.load` returns."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig
from deepspeed.inference.engine import InferenceEngine

from shardkit.distributed.communicator import Communicator
from shardkit.runtime.kernels.injection import KernelInjection

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class ShardEngine(InferenceEngine):
    """A DeepSpeed engine for a model that is already sharded, on its device and in its dtypes."""

    def __init__(
        self,
        model: "PreTrainedModel",
        dtype: torch.dtype,
        communicator: Communicator,
        injection: KernelInjection | None,
        load_plan: object,
        reloader: Callable[..., object],
    ) -> None:
        # With the real TP size in its config, the base class would shard the model again.
        config = DeepSpeedInferenceConfig(dtype=torch.float32, keep_module_on_host=True)
        super().__init__(model, config)
        config.dtype = dtype
        config.tensor_parallel.tp_size = communicator.size
        self.mp_group = communicator.process_group
        self.tp_size = communicator.size
        self.tp_rank = communicator.rank
        self.communicator = communicator
        self._injection = injection
        self.load_plan = load_plan
        self._reloader = reloader

    def reload(
        self, shards: str | os.PathLike[str], *, revision: str | None = None, verify: bool = True
    ) -> None:
        """Replace the weights in place with another fine-tune's. Call it on every rank.

        A source with other shapes or another config changes nothing. If the files turn out to be
        corrupt while a GPU is being filled, the model rejects calls until a reload succeeds.
        """
        self.load_plan = self._reloader(shards, revision=revision, verify=verify)

    def __getattr__(self, name: str) -> Any:
        """Fall back to the model's attributes, such as `device`, so that pipelines, assisted
        generation and evaluation harnesses accept the engine as a model."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `generate` reads the model's attribute, so it would ignore one set on the engine.
        if name == "generation_config":
            self.module.generation_config = value
        else:
            super().__setattr__(name, value)

    @property
    def kernel_inject(self) -> bool:
        """Whether the model runs on the fused kernels wherever a call allows it."""
        return self._injection is not None

    @property
    def last_path(self) -> str:
        """The path that ran the latest forward pass: "fused kernels" or "TP layers"."""
        if self._injection and self._injection.used_fused_kernels:
            return "fused kernels"
        return "TP layers"

    def _convert_to_dtype(self, config: DeepSpeedInferenceConfig) -> None:
        """Do nothing. The base class casts every tensor, including float32 rotary frequencies."""

    def _generate(self, *inputs: Any, **kwargs: Any) -> Any:
        """Call the model directly. The base class rejects beam search and long prompts, even
        without kernels."""
        return self.module.generate(*inputs, **kwargs)

    def destroy(self) -> None:
        """Do nothing. The base class frees DeepSpeed's own fused layers, which are not used."""

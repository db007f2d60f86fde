"""The model loaders under comparison.

Each `prepare_*` function does its imports and returns the call to time. Imports are local, so that
a trial imports only what its contender needs.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

type LoadFunction = Callable[[], torch.nn.Module]
type Loader = Callable[[LoadSettings, int], LoadFunction]
"""Takes the settings and the TP size."""


@dataclass(frozen=True)
class LoadSettings:
    loader: Loader
    directory: Path
    dtype: str = "bfloat16"
    model_type: str = "llama"
    fake_world_size: int | None = None
    """If set, only rank 0 runs, in a fake process group of this size."""

    @property
    def torch_dtype(self) -> torch.dtype:
        import torch

        return getattr(torch, self.dtype)


def get_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def load_pretrained(directory: str | Path, **options: Any) -> PreTrainedModel:
    """Call `from_pretrained` without Hub kernels, which it would download for a model on a GPU."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(directory, use_kernels=False, **options)


def prepare_shardkit(settings: LoadSettings, tp: int, **options: Any) -> LoadFunction:
    import shardkit

    import_module("shardkit.loader.tensor_parallel")
    if settings.fake_world_size:
        from unittest import mock

        from shardkit.distributed.store_barrier import StoreBarrier

        # Fake collectives return at once, but the fake ranks never reach a barrier on the store.
        mock.patch.object(StoreBarrier, "wait").start()
    return lambda: shardkit.load(settings.directory, **options)


def _import_llama() -> None:
    """Resolve transformers' lazy import before timing starts."""
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401


def prepare_transformers(settings: LoadSettings, tp: int) -> LoadFunction:
    _import_llama()
    from transformers.distributed import DistributedConfig

    options: dict[str, Any] = {"dtype": settings.torch_dtype}
    if tp > 1:
        options["distributed_config"] = DistributedConfig(tp_size=tp)
    else:
        options["device_map"] = get_device()
    return lambda: load_pretrained(settings.directory, **options)


def prepare_transformers_decode(
    settings: LoadSettings, tp: int, *, compiled: bool = False
) -> LoadFunction:
    """With `compiled`, `generate` uses a static cache, for which it compiles its step on a GPU."""
    import torch
    from transformers import CompileConfig

    load_plain_model = prepare_transformers(settings, tp)
    # cuDNN's attention builds a plan for each key length, which a growing cache changes every step.
    torch.backends.cuda.enable_cudnn_sdp(compiled)

    def load_model() -> torch.nn.Module:
        model = load_plain_model()
        if compiled:
            model.generation_config.cache_implementation = "static"
            model.generation_config.compile_config = CompileConfig(dynamic=False)
        return model

    return load_model


def _build_inference_options(settings: LoadSettings, tp: int) -> dict[str, Any]:
    return {"dtype": settings.torch_dtype, "tensor_parallel": {"tp_size": tp}}


def prepare_autotp(
    settings: LoadSettings,
    tp: int,
    *,
    times_all_reduce: bool = True,
    copy_weights: bool = False,
    **options: Any,
) -> LoadFunction:
    """With `copy_weights`, DeepSpeed copies every weight even on a CPU.

    That makes loading slower, and decoding and saving faster.
    """
    deepspeed = _import_deepspeed(times_all_reduce=times_all_reduce)
    _import_llama()
    in_place = get_device() == "cpu" and not copy_weights
    options |= _build_inference_options(settings, tp) | {"keep_module_on_host": in_place}
    # Without dtype, from_pretrained only maps the files and leaves any cast to DeepSpeed.
    cast_options = {"dtype": settings.torch_dtype} if in_place else {}
    return lambda: deepspeed.init_inference(
        load_pretrained(settings.directory, **cast_options), **options
    )


def prepare_meta_tensors(settings: LoadSettings, tp: int) -> LoadFunction:
    deepspeed = _import_deepspeed(times_all_reduce=True)
    from transformers import AutoConfig, AutoModelForCausalLM

    def load_model() -> torch.nn.Module:
        with deepspeed.OnDevice(dtype=settings.torch_dtype, device="meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(settings.directory))
        files = sorted(map(str, settings.directory.glob("*.safetensors")))
        with tempfile.NamedTemporaryFile("w") as index_file:
            json.dump({"type": "ds_model", "checkpoints": files, "version": 1.0}, index_file)
            index_file.flush()
            options = _build_inference_options(settings, tp)
            engine = deepspeed.init_inference(model, checkpoint=index_file.name, **options)
        # DeepSpeed leaves the rotary frequencies of a meta model uninitialized.
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(get_device())
        return engine

    return load_model


def _build_zero3_config() -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "bf16": {"enabled": True},
    }


def prepare_shardkit_zero3(settings: LoadSettings, tp: int) -> LoadFunction:
    deepspeed = _import_deepspeed(times_all_reduce=False)
    from shardkit import load_zero3

    config = _build_zero3_config()

    def load_model() -> torch.nn.Module:
        return deepspeed.initialize(model=load_zero3(settings.directory, config), config=config)[0]

    return load_model


def prepare_transformers_zero3(settings: LoadSettings, tp: int) -> LoadFunction:
    deepspeed = _import_deepspeed(times_all_reduce=False)
    _import_llama()
    from transformers.integrations import HfDeepSpeedConfig

    config = _build_zero3_config()

    def load_model() -> torch.nn.Module:
        # transformers partitions weights only while this object is referenced.
        hf_config = HfDeepSpeedConfig(config)  # noqa: F841
        model = load_pretrained(settings.directory, dtype=settings.torch_dtype)
        return deepspeed.initialize(model=model, config=config)[0]

    return load_model


def _import_deepspeed(*, times_all_reduce: bool) -> ModuleType:
    """Set `times_all_reduce` if the trial times DeepSpeed's inference all-reduce."""
    import deepspeed
    import torch
    from deepspeed.comm.torch import TorchBackend

    gpu_count = torch.cuda.device_count()
    world_size = int(os.environ["WORLD_SIZE"])
    if times_all_reduce and not gpu_count and not torch.distributed.is_initialized():
        # This loads DeepSpeed's shared-memory all-reduce op before timing starts.
        os.environ["LOCAL_SIZE"] = str(world_size)
        deepspeed.init_distributed("gloo")
        torch.distributed.barrier()
        for segment in Path("/dev/shm").glob(f"deepspeed_*_{os.environ['MASTER_PORT']}_*"):
            segment.unlink(missing_ok=True)
    elif gpu_count < world_size:
        # Ranks that share a GPU all-reduce over gloo; DeepSpeed's op requires one GPU per rank.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        TorchBackend.inference_all_reduce = TorchBackend.all_reduce
    return deepspeed

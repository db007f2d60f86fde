"""Trials that load a model, decode with it or save it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.loaders import LoadFunction, LoadSettings, get_device, prepare_autotp

if TYPE_CHECKING:
    import torch

    from benchmarks.trial import Output, Trial

PROMPT_TOKEN_COUNT = 128
NEW_TOKEN_COUNT = 32


@dataclass(frozen=True)
class DecodeCase:
    batch_size: int
    prompt_token_count: int = PROMPT_TOKEN_COUNT

    @property
    def name(self) -> str:
        return f"batch {self.batch_size}, prompt {self.prompt_token_count}"


def _prepare_rank(settings: LoadSettings) -> LoadFunction:
    """Do the untimed setup: imports, the CUDA context and the process group."""
    import torch
    import torch.distributed as dist

    tp = settings.fake_world_size or int(os.environ["WORLD_SIZE"])
    gpu_count = torch.cuda.device_count()
    os.environ["WORLD_SIZE"] = str(tp)
    if settings.fake_world_size:
        import_module("torch.testing._internal.distributed.fake_pg")
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=tp)
    load_model = settings.loader(settings, tp)
    import_module(f"transformers.models.{settings.model_type}.modeling_{settings.model_type}")
    if gpu_count:
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % gpu_count)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device="cuda")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if gpu_count >= tp else "gloo")
        if 0 < gpu_count < tp:
            operator = "_c10d_functional::all_gather_into_tensor"
            torch.library.impl(operator, "CUDA", _all_gather_on_gloo)
    return load_model


def _all_gather_on_gloo(tensor: torch.Tensor, world_size: int, _group: str) -> torch.Tensor:
    """Replace the all-gather of transformers' TP, which gloo implements only for CPU tensors."""
    import torch

    outputs = [torch.empty_like(tensor) for _ in range(world_size)]
    torch.distributed.all_gather(outputs, tensor.contiguous())
    return torch.cat(outputs)


def _create_input_ids(batch_size: int, token_count: int) -> torch.Tensor:
    import torch

    shape = (batch_size, token_count)
    return torch.randint(3, 1000, shape, generator=torch.manual_seed(0)).to(get_device())


def _center_last_logits(logits: torch.Tensor) -> Output:
    row = logits[-1, -1].float()
    return (row - row.mean()).tolist()


def time_load(settings: LoadSettings) -> Trial:
    """Return logits, or each layer's weight sum if a fake process group makes them invalid."""
    import torch

    load_model = _prepare_rank(settings)
    yield None
    model = load_model()
    yield "load"
    with torch.no_grad():
        logits = model(_create_input_ids(1, 8)).logits
    yield "first token"
    if not settings.fake_world_size:
        return _center_last_logits(logits)
    return [
        sum(
            getattr(each, "_local_tensor", each).double().sum().item()
            for each in layer.parameters()
        )
        for layer in getattr(model, "module", model).model.layers
    ]


def time_load_with_imports(directory: Path) -> Trial:
    """Call `load` before torch is imported, so that prefetching overlaps the imports."""
    import shardkit

    yield None
    logits = shardkit.load(directory)(_create_input_ids(1, 8)).logits
    yield "import, load and first token"
    return _center_last_logits(logits)


def time_reload(settings: LoadSettings) -> Trial:
    """The weights are zeroed first, so that the logits are right only if all are read again."""
    import torch

    engine = _prepare_rank(settings)()
    with torch.no_grad():
        engine(_create_input_ids(1, 8))
        for parameter in engine.module.parameters():
            parameter.zero_()
    yield None
    engine.reload(settings.directory)
    with torch.no_grad():
        logits = engine(_create_input_ids(1, 8)).logits
    yield "reload and first token"
    return _center_last_logits(logits)


def time_decode(settings: LoadSettings, cases: Sequence[DecodeCase]) -> Trial:
    import torch

    load_model = _prepare_rank(settings)
    yield None
    model = load_model()
    yield "load"
    decode_steps = {"warm-up": NEW_TOKEN_COUNT, "prefill": 0, "generate": NEW_TOKEN_COUNT}
    for case in cases:
        input_ids = _create_input_ids(case.batch_size, case.prompt_token_count)
        for phase, step_count in decode_steps.items():
            tokens = model.generate(input_ids, max_new_tokens=1 + step_count, do_sample=False)
            yield f"{phase} {case.name}"
    check_greedy_tokens(model, tokens[-1:], prompt_token_count=cases[-1].prompt_token_count)
    # With random weights, rounding changes the greedy tokens, so logits are compared on fixed ones.
    logits = []
    for case in cases:
        cache = None
        for input_ids in _create_input_ids(case.batch_size, 12).split([9, 1, 1, 1], dim=1):
            with torch.no_grad():
                output = model(input_ids, cache=cache, use_cache=True)
            cache = output.cache
        logits += _center_last_logits(output.logits)
    return logits


def check_greedy_tokens(
    model: torch.nn.Module, tokens: torch.Tensor, *, prompt_token_count: int = PROMPT_TOKEN_COUNT
) -> None:
    """Assert that each generated token's logit is near the maximum in one pass over all tokens.

    The logit of an arbitrary token is about four standard deviations below the maximum.
    """
    import torch

    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits[0, prompt_token_count - 1 :].float()
    token_logits = logits.gather(1, tokens[0, prompt_token_count:, None])[:, 0]
    assert len(token_logits) == 1 + NEW_TOKEN_COUNT, (
        f"generate() returned {len(token_logits)} tokens, expected {1 + NEW_TOKEN_COUNT}."
    )
    gap = ((logits.amax(1) - token_logits) / logits.std(1)).max().item()
    assert gap < 1, f"A token's logit is {gap:.1f} standard deviations below the maximum."


def time_deepspeed_save(source: Path, output_directory: Path) -> Trial:
    loader = partial(
        prepare_autotp,
        times_all_reduce=False,
        copy_weights=True,
        save_mp_checkpoint_path=str(output_directory),
    )
    load_and_save = _prepare_rank(LoadSettings(loader, source))
    yield None
    load_and_save()
    os.sync()
    yield "write"
    return None

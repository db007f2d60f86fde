"""The peers of the server benchmark. Each runs in its own processes, which frees the GPU after."""

import time
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import NamedTuple

import shardkit
from benchmarks import loaders

type Prompts = list[list[int]]

WARM_UP_TOKENS = 4


class BatchRun(NamedTuple):
    seconds: float
    token_ids: list[list[int]]


def time_runs(
    generate: Callable[[Prompts, int], list[list[int]]], prompt_sets: list[Prompts], count: int
) -> list[BatchRun]:
    """The first set of prompts is the warm-up. No set repeats, so no prefix cache helps."""
    runs = []
    for index, prompts in enumerate(prompt_sets):
        start_time = time.perf_counter()
        token_ids = generate(prompts, count if index else WARM_UP_TOKENS)
        runs.append(BatchRun(time.perf_counter() - start_time, token_ids))
    return runs[1:]


def time_generate_batch(source: Path, prompt_sets: list[Prompts], count: int) -> list[BatchRun]:
    """Plain transformers. The manager persists, so its setup is not timed."""
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig

    device = loaders.get_device()
    model = AutoModelForCausalLM.from_pretrained(source, device_map=device)
    config = ContinuousBatchingConfig()
    if model.device.type == "cpu":  # The default would fill 60% of the host's memory.
        pages_per_request = ceil((len(prompt_sets[0][0]) + count) / config.page_size)
        config.num_blocks = ceil(1.25 * pages_per_request * len(prompt_sets[0]))

    def generate(prompts: Prompts, token_count: int) -> list[list[int]]:
        results = model.generate_batch(
            prompts,
            continuous_batching_config=config,
            max_new_tokens=token_count,
            persistent_manager=True,
        )
        return [result.generated_tokens for result in results.values()]

    return time_runs(generate, prompt_sets, count)


def time_engine_generate(shards: Path, prompt_sets: list[Prompts], count: int) -> list[BatchRun]:
    import torch

    engine = shardkit.load(shards)

    def generate(prompts: Prompts, _token_count: int) -> list[list[int]]:
        """The warm-up has the full length too, so that every CUDA graph is captured."""
        input_ids = torch.tensor(prompts, device=engine.device)
        mask = torch.ones_like(input_ids)
        output = engine.generate(input_ids, attention_mask=mask, max_new_tokens=count)
        return output[:, input_ids.shape[1] :].tolist()

    return time_runs(generate, prompt_sets, count)

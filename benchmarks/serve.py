"""Time `shardkit serve` through HTTP, on a GPU or a CPU.

Concurrent requests are compared with transformers' `generate_batch` in one process, and a single
stream with `engine.generate`.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from benchmarks import inputs, serve_trials
from benchmarks.harness import BenchmarkError, parse_positive_int
from benchmarks.run import describe_machine
from benchmarks.serve_trials import BatchRun, Prompts
from shardkit.distributed.launcher import join_ranks, start_ranks
from shardkit.serving.preloading import open_fork_server
from tests.utils.ranks import find_free_port
from tests.utils.server import run_server

# Rounding changes some greedy tokens of a random model. A wrong result would change nearly all.
MIN_EQUAL_FRACTION = 0.5


def add_full_tokenizer(source: Path, directory: Path, vocab_size: int) -> Path:
    """Return a linked copy of `source` in which every token decodes to its id."""
    directory.mkdir()
    for path in source.iterdir():
        if not path.name.startswith("tokenizer"):
            os.link(path, directory / path.name)
    backend = Tokenizer(models.WordLevel({str(index): index for index in range(vocab_size)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
    return directory


def run_peer(
    function: Callable[..., list[BatchRun]], tp: int, *arguments: object
) -> list[BatchRun]:
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    with open_fork_server() as client:
        start_ranks(client, function, arguments, tp, environment=environment)
        return join_ranks(client)[0]


def stream_completion(url: str, prompt: list[int], token_count: int) -> tuple[float, list[int]]:
    """Return the seconds to the first token, and the token ids. The `openai` client would take
    more time per token than the server."""
    body = {"prompt": prompt, "max_tokens": token_count, "temperature": 0, "stream": True}
    start_time = time.perf_counter()
    first_token_seconds = 0.0
    text = ""
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        for line in response:
            if line.startswith(b"data: {"):
                first_token_seconds = first_token_seconds or time.perf_counter() - start_time
                text += json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
    return first_token_seconds, list(map(int, text.split()))


def time_server(
    url: str, prompt_sets: list[Prompts], count: int
) -> tuple[list[BatchRun], list[float]]:
    """Return the runs, and each of their requests' seconds to the first token."""
    first_token_seconds: list[float] = []

    def generate(prompts: Prompts, token_count: int) -> list[list[int]]:
        with ThreadPoolExecutor(len(prompts)) as threads:
            results = list(
                threads.map(lambda ids: stream_completion(url, ids, token_count), prompts)
            )
        first_token_seconds.extend(seconds for seconds, _ in results)
        return [token_ids for _, token_ids in results]

    runs = serve_trials.time_runs(generate, prompt_sets, count)
    return runs, first_token_seconds[len(prompt_sets[0]) :]


def print_comparison(
    peer_name: str, peer_runs: list[BatchRun], runs: list[BatchRun], latencies: list[float]
) -> None:
    expected, actual = (
        [ids for run in each for ids in run.token_ids] for each in (peer_runs, runs)
    )
    if list(map(len, actual)) != list(map(len, expected)):
        raise BenchmarkError(f"The server and {peer_name} generated different token counts.")
    equal_count = sum(left[0] == right[0] for left, right in zip(actual, expected, strict=True))
    if equal_count < MIN_EQUAL_FRACTION * len(expected):
        raise BenchmarkError(f"Only {equal_count} of {len(expected)} first tokens are equal.")
    peer_rate, rate = (
        statistics.median(sum(map(len, run.token_ids)) / run.seconds for run in each)
        for each in (peer_runs, runs)
    )
    latencies = sorted(latencies)
    print(
        f"  {peer_name}: {peer_rate:,.1f} tokens/s\n"
        f"  shardkit serve: {rate:,.1f} tokens/s ({rate / peer_rate:.2f}x)\n"
        f"  Time to the first token: median {1000 * statistics.median(latencies):,.0f} ms, "
        f"99th percentile {1000 * latencies[ceil(0.99 * len(latencies)) - 1]:,.0f} ms\n"
        f"  Equal first tokens: {equal_count} of {len(expected)}"
    )


def parse_options() -> argparse.Namespace:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    default_shape = "14GB" if torch.cuda.is_available() else "70M"
    parser.add_argument("--shape", choices=inputs.SHAPES, default=default_shape)
    parser.add_argument("--tp", type=parse_positive_int, default=1)
    parser.add_argument("--requests", type=parse_positive_int, default=128)
    parser.add_argument("--prompt-tokens", type=parse_positive_int, default=128)
    parser.add_argument("--new-tokens", type=parse_positive_int, default=128)
    parser.add_argument("--runs", type=parse_positive_int, default=3, help="runs per contender")
    parser.add_argument(
        "--work", type=Path, default="build/benchmarks", help="checkpoint directory"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    os.environ["HF_HUB_OFFLINE"] = "1"
    vocab_size = inputs.SHAPES[options.shape].vocab_size
    rng = random.Random(0)
    batches, singles = (
        [
            [rng.choices(range(vocab_size), k=options.prompt_tokens) for _ in range(request_count)]
            for _ in range(options.runs + 1)
        ]
        for request_count in (options.requests, 1)
    )
    count = options.new_tokens
    checkpoint = inputs.create_checkpoint(options.shape, options.work.absolute())
    with tempfile.TemporaryDirectory(dir=checkpoint.parent) as directory:
        source = add_full_tokenizer(checkpoint, Path(directory, "source"), vocab_size)
        shards = inputs.create_shards(source, Path(directory), options.tp)
        batch_peer = run_peer(serve_trials.time_generate_batch, 1, source, batches, count)
        single_peer = run_peer(
            serve_trials.time_engine_generate, options.tp, shards, singles, count
        )
        # On a CPU, the default cache is smaller than this workload.
        cache_tokens = 2 * options.requests * (options.prompt_tokens + count) + 4096
        with run_server(shards, f"--cache-tokens={cache_tokens}") as server:
            batch_results = time_server(server.url, batches, count)
            single_results = time_server(server.url, singles, count)
    workload = f"{options.prompt_tokens} + {count} tokens, {options.shape}, TP {options.tp}"
    print(f"{describe_machine()}\n\n{options.requests} concurrent requests of {workload}")
    print_comparison("transformers' generate_batch", batch_peer, *batch_results)
    print(f"One stream of {workload}")
    print_comparison("engine.generate", single_peer, *single_results)


if __name__ == "__main__":
    main()

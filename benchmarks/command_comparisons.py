"""Comparisons of the commands that write and check files."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import shardkit
from benchmarks import adapter_trials, inputs, model_trials, results
from benchmarks.harness import Comparison, Contender
from benchmarks.results import CALL_TIME, PROCESS_TIME
from benchmarks.tool_trials import time_api_call, time_shell_script
from benchmarks.trial import Output, build_trial_command
from benchmarks.workload import SHARDKIT_COMMAND, Workload, describe_cache

COPY_SCRIPT = 'cp -r "$1" "$2" && sync'
# Float32 rounding differences change a few merged bfloat16 weights by one unit in the last place.
MERGE_TOLERANCE = 1e-3


def _checksum_output(source: Path, output_directory: Path) -> Output:
    """Return the sum of the bit patterns of each layer matrix, which sharding does not change.

    A sum does not detect reordering, so shardkit's output is also verified against `source`.
    """
    if (output_directory / "shardkit.json").exists():
        shardkit.verify(output_directory, against=source)
    elif (source / "shardkit.json").exists():
        shardkit.verify(source, against=output_directory)
    state_dicts = [load_file(path) for path in output_directory.rglob("*.safetensors")]
    state_dicts += [torch.load(path, "cpu", mmap=True) for path in output_directory.glob("tp_*.pt")]
    sums: Counter[str] = Counter()
    for state_dict in state_dicts:
        for name, tensor in state_dict.items():
            if name.startswith("model.layers.") and tensor.ndim > 1:
                sums[name] += int(tensor.view(torch.int16).numpy().sum(dtype="int64"))
    return [total for _, total in sorted(sums.items())]


def compare_convert(workload: Workload) -> Iterator[Comparison]:
    source = workload.source
    output_directory = workload.output_directory
    build_contender = partial(
        Contender, read_output=partial(_checksum_output, source, output_directory)
    )
    yield Comparison(
        title=f"Convert {source.name}, TP {workload.tp}, synced to disk",
        contenders=[
            build_contender(
                "shardkit",
                [*SHARDKIT_COMMAND, "convert", source, output_directory, f"--tp={workload.tp}"],
            ),
            build_contender(
                "DeepSpeed save_mp_checkpoint_path",
                build_trial_command(model_trials.time_deepspeed_save, source, output_directory),
                world_size=workload.tp,
            ),
            build_contender(
                "cp and sync", ["sh", "-c", COPY_SCRIPT, "sh", source, output_directory]
            ),
        ],
        metrics=[PROCESS_TIME],
        input_files=inputs.list_files(source),
        output_directory=output_directory,
    )


def compare_writes(workload: Workload) -> Iterator[Comparison]:
    source = workload.source
    shards = workload.create_shards()
    output_directory = workload.output_directory
    build_call = partial(build_trial_command, time_api_call, out=output_directory)

    def build_contender(name: str, command: list[str], *, reference: Path = source) -> Contender:
        read_output = partial(_checksum_output, reference, output_directory)
        return Contender(name, command, read_output=read_output)

    copy_command = build_trial_command(time_shell_script, COPY_SCRIPT, [source, output_directory])
    yield Comparison(
        title=f"Write {source.name}, synced to disk",
        contenders=[
            build_contender(
                "shardkit convert", build_call("convert", source=source, tp=workload.tp)
            ),
            build_contender(
                "shardkit reshard", build_call("convert", source=shards, tp=2 * workload.tp)
            ),
            build_contender("shardkit merge", build_call("merge", shards=shards), reference=shards),
            build_contender("cp and sync", copy_command),
        ],
        metrics=[CALL_TIME, PROCESS_TIME],
        input_files=inputs.list_files(source, shards),
        output_directory=output_directory,
    )


def _sample_layer_weights(shards: Path) -> Output:
    """Return evenly spaced values of each layer matrix, in float32."""
    samples = []
    for path in sorted(shards.glob("rank-*/*.safetensors")):
        for name, tensor in sorted(load_file(path).items()):
            if name.startswith("model.layers."):
                samples += tensor.flatten()[::4099].float().tolist()
    return samples


def compare_adapter_merge(workload: Workload) -> Iterator[Comparison]:
    source = workload.source
    adapter = adapter_trials.create_adapter(source, workload.temp_directory / "adapter")
    shards = workload.output_directory / "shards"
    merged = workload.output_directory / "merged"
    commands = {
        "shardkit": build_trial_command(
            time_api_call, "convert", source=source, out=shards, tp=workload.tp, adapter=adapter
        ),
        "merge_and_unload, save_pretrained, convert": build_trial_command(
            adapter_trials.time_peft_merge, source, adapter, merged, shards, workload.tp
        ),
    }
    read_output = partial(_sample_layer_weights, shards)
    yield Comparison(
        title=f"Merge a rank {adapter_trials.LORA_RANK} LoRA into {source.name}, TP {workload.tp}",
        contenders=[
            Contender(name, command, read_output=read_output) for name, command in commands.items()
        ],
        metrics=[CALL_TIME, PROCESS_TIME, results.CALL_MEMORY],
        input_files=inputs.list_files(source, adapter),
        tolerance=MERGE_TOLERANCE,
        output_directory=workload.output_directory,
    )


def compare_verify(workload: Workload) -> Iterator[Comparison]:
    shards = workload.create_shards()
    files = inputs.list_files(shards)
    serial_script = 'cat "$@" >/dev/null'
    parallel_script = 'for f; do cat "$f" >/dev/null & done; wait'
    contenders = [
        Contender("shardkit", build_trial_command(time_api_call, "verify", shards=shards)),
        Contender("cat", build_trial_command(time_shell_script, serial_script, files)),
        Contender("parallel cat", build_trial_command(time_shell_script, parallel_script, files)),
    ]
    for warm_cache in (True, False):
        yield Comparison(
            title=f"Verify {workload.source.name}, {describe_cache(warm_cache)}",
            contenders=contenders,
            metrics=[CALL_TIME, PROCESS_TIME],
            input_files=files,
            warm_cache=warm_cache,
        )


def compare_cli_startup(workload: Workload) -> Iterator[Comparison]:
    yield Comparison(
        title=f"CLI startup, on {workload.source.name}",
        contenders=[
            Contender("shardkit --help", [*SHARDKIT_COMMAND, "--help"]),
            Contender("shardkit inspect", [*SHARDKIT_COMMAND, "inspect", workload.create_shards()]),
        ],
        metrics=[PROCESS_TIME],
    )

"""Comparisons of loading a model or a file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import file_trials, inputs, loaders, model_trials, results
from benchmarks.harness import EXACT_TOLERANCE, Comparison, Contender
from benchmarks.loaders import Loader, LoadSettings
from benchmarks.results import PROCESS_TIME, Measurement, Metric
from benchmarks.trial import build_trial_command
from benchmarks.workload import LOGIT_TOLERANCE, Workload, describe_cache

PEER_LOADERS: dict[str, Loader] = {
    "transformers TP": loaders.prepare_transformers,
    "DeepSpeed AutoTP": loaders.prepare_autotp,
}
LOAD_METRICS = [
    results.LOAD_TIME,
    results.FIRST_TOKEN_TIME,
    PROCESS_TIME,
    results.LOAD_MEMORY,
    results.FIRST_TOKEN_MEMORY,
]


def _build_load_comparison(
    workload: Workload,
    *,
    title_suffix: str = "",
    peer_loaders: Mapping[str, Loader] = PEER_LOADERS,
    warm_cache: bool = True,
    dtype: str | None = None,
    single_rank: bool = False,
) -> Comparison:
    source = workload.source
    shards = workload.create_shards(dtype=dtype)

    def build_contender(name: str, loader: Loader, directory: Path) -> Contender:
        settings = LoadSettings(
            loader,
            directory,
            dtype=dtype or "bfloat16",
            fake_world_size=workload.tp if single_rank else None,
        )
        command = build_trial_command(model_trials.time_load, settings)
        return Contender(name, command, world_size=1 if single_rank else workload.tp)

    return Comparison(
        title=f"Load {source.name}{title_suffix}, TP {workload.tp}, {describe_cache(warm_cache)}",
        contenders=[
            build_contender("shardkit", loaders.prepare_shardkit, shards),
            *(build_contender(name, loader, source) for name, loader in peer_loaders.items()),
        ],
        metrics=LOAD_METRICS if warm_cache else [*LOAD_METRICS, results.DISK_READS],
        input_files=inputs.list_files(source, shards),
        warm_cache=warm_cache,
        tolerance=EXACT_TOLERANCE if single_rank else LOGIT_TOLERANCE,
    )


def compare_warm_load(workload: Workload) -> Iterator[Comparison]:
    peer_loaders = PEER_LOADERS | {"DeepSpeed meta tensors": loaders.prepare_meta_tensors}
    yield _build_load_comparison(workload, peer_loaders=peer_loaders)


def compare_cold_load(workload: Workload) -> Iterator[Comparison]:
    comparison = _build_load_comparison(workload, warm_cache=False)
    shards = workload.temp_directory / "shards"
    command = build_trial_command(model_trials.time_load_with_imports, shards)
    contender = Contender("shardkit, before any import", command, world_size=workload.tp)
    yield replace(comparison, contenders=[*comparison.contenders, contender])


def compare_single_rank_load(workload: Workload) -> Iterator[Comparison]:
    yield _build_load_comparison(
        replace(workload, tp=8),
        title_suffix=", one rank per node",
        warm_cache=False,
        single_rank=True,
    )


def compare_pickle_load(workload: Workload) -> Iterator[Comparison]:
    source = inputs.create_checkpoint(workload.source.name, workload.temp_directory, pickled=True)
    yield _build_load_comparison(replace(workload, source=source))


def compare_cast_load(workload: Workload) -> Iterator[Comparison]:
    # DeepSpeed does not support float16 on a CPU.
    dtype = "float16" if torch.cuda.is_available() else "float32"
    yield _build_load_comparison(workload, title_suffix=f" as {dtype}", dtype=dtype)


def compare_zero3_load(workload: Workload) -> Iterator[Comparison]:
    source = workload.source

    def build_contender(name: str, loader: Loader) -> Contender:
        command = build_trial_command(model_trials.time_load, LoadSettings(loader, source))
        return Contender(name, command, world_size=workload.tp)

    yield Comparison(
        title=f"Load {source.name} under ZeRO-3, {workload.tp} ranks, warm cache",
        contenders=[
            build_contender("shardkit", loaders.prepare_shardkit_zero3),
            build_contender("from_pretrained", loaders.prepare_transformers_zero3),
        ],
        metrics=LOAD_METRICS,
        input_files=inputs.list_files(source),
    )


def compare_transfer(workload: Workload, *, warm_cache: bool = True) -> Iterator[Comparison]:
    path = next((workload.create_shards() / "rank-00000").iterdir())
    peer_readers = file_trials.get_peer_readers(warm_cache=warm_cache)
    contenders = [
        Contender(
            reader.name,
            build_trial_command(file_trials.time_gpu_read, reader, path),
            optional=reader in peer_readers,
        )
        for reader in file_trials.SHARDKIT_READERS + peer_readers
    ]
    if not warm_cache:
        for thread_count, mebibytes in ((4, 32), (16, 4), (64, 1)):
            command = build_trial_command(
                file_trials.time_direct_read,
                path,
                thread_count=thread_count,
                block_bytes=mebibytes << 20,
            )
            name = f"disk, {thread_count} direct reads of {mebibytes} MiB"
            contenders.append(Contender(name, command))
    gigabytes = path.stat().st_size / 1e9
    yield Comparison(
        title=f"One {gigabytes:.1f} GB file to the GPU, {describe_cache(warm_cache)}",
        contenders=contenders,
        metrics=[Metric("throughput", "GB/s", lambda run: gigabytes / run.phase_seconds["read"])],
        input_files=[path],
        warm_cache=warm_cache,
    )


def compare_tp1_load(workload: Workload) -> Iterator[Comparison]:
    peer_loaders = {"transformers": loaders.prepare_transformers}
    yield _build_load_comparison(replace(workload, tp=1), peer_loaders=peer_loaders)


def compare_reload(workload: Workload) -> Iterator[Comparison]:
    shards = workload.create_shards()
    settings = LoadSettings(loaders.prepare_shardkit, shards)
    commands = {
        "shardkit reload": build_trial_command(model_trials.time_reload, settings),
        "a new process": build_trial_command(model_trials.time_load, settings),
    }

    def get_downtime(run: Measurement) -> float:
        return run.phase_seconds.get("reload and first token", run.process_seconds)

    yield Comparison(
        title=f"Replace the weights of {workload.source.name}, TP {workload.tp}, warm cache",
        contenders=[
            Contender(name, command, world_size=workload.tp) for name, command in commands.items()
        ],
        metrics=[Metric("to first token", "s", get_downtime), PROCESS_TIME],
        input_files=inputs.list_files(shards),
    )

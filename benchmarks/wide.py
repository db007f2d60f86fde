"""Time every shardkit command and function on several model shapes."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest import mock

import psutil

from benchmarks import inputs, loaders, model_trials, results
from benchmarks.harness import (
    BenchmarkError,
    Comparison,
    Contender,
    parse_positive_int,
    run_comparison,
)
from benchmarks.loaders import Loader, LoadSettings
from benchmarks.report import format_number, format_table, print_progress
from benchmarks.tool_trials import time_api_call
from benchmarks.trial import build_trial_command
from benchmarks.workload import SHARDKIT_COMMAND
from tests.utils.fake_hub import FakeHub

REPO_ID = "you/shards"


@dataclass(frozen=True)
class Case:
    shape_name: str
    tp: int

    def __str__(self) -> str:
        return f"{self.shape_name}, TP {self.tp}"


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str | Path]
    input_directory: Path
    world_size: int = 1


DEFAULT_CASES = [
    Case("70M", 2),
    Case("20000-tensors", 2),
    Case("4GB-tensor", 2),
    Case("3GB", 16),
    Case("3GB", 2),
    Case("30GB", 2),
]


def parse_case(text: str) -> Case:
    shape_name, _, tp = text.partition(":")
    if shape_name not in inputs.SHAPES or not tp:
        raise argparse.ArgumentTypeError(
            f"expected SHAPE:TP with SHAPE in {', '.join(inputs.SHAPES)}, got {text!r}"
        )
    return Case(shape_name, parse_positive_int(tp))


def iter_steps(case: Case, work_directory: Path) -> Iterator[Step]:
    """Create and delete inputs between steps, so that at most two copies of a model are on disk."""
    output_directory = work_directory / "out"
    model_type = inputs.SHAPES[case.shape_name].model_type

    def build_call(function_name: str, **arguments: object) -> list[str]:
        return build_trial_command(time_api_call, function_name, model_type=model_type, **arguments)

    def build_load_step(name: str, loader: Loader, directory: Path) -> Step:
        settings = LoadSettings(loader, directory, model_type=model_type)
        command = build_trial_command(model_trials.time_load, settings)
        return Step(name, command, directory, world_size=case.tp)

    def build_cli_step(name: str, *flags: str) -> Step:
        return Step(f"`{name}`, process time", [*SHARDKIT_COMMAND, name, shards, *flags], shards)

    target = {"out": output_directory, "tp": case.tp}
    source = inputs.create_checkpoint(case.shape_name, work_directory, pickled=True)
    yield Step("`convert` from `.bin`", build_call("convert", source=source, **target), source)
    shutil.rmtree(source)

    source = inputs.create_checkpoint(case.shape_name, work_directory)
    source_bytes = sum(path.stat().st_size for path in inputs.list_files(source))
    fits_in_memory = 3 * source_bytes < psutil.virtual_memory().total
    yield Step("`convert`", build_call("convert", source=source, **target), source)
    cast_command = build_call("convert", source=source, dtype="float16", **target)
    yield Step("`convert --dtype`", cast_command, source)
    if model_type == "llama":
        yield Step("`export`", build_call("export", source=source, **target), source)
    if fits_in_memory:
        yield build_load_step("`load`, unconverted", loaders.prepare_shardkit, source)
        yield build_load_step("`load_zero3`", loaders.prepare_shardkit_zero3, source)
    shards = inputs.create_shards(source, work_directory, case.tp)
    verify_command = build_call("verify", shards=shards, against=source)
    yield Step("`verify --against`", verify_command, work_directory)
    shutil.rmtree(source)

    yield Step("`verify`", build_call("verify", shards=shards), shards)
    yield Step("`open_shard`", build_call("open_shard", shards=shards), shards)
    yield build_load_step("`load`", loaders.prepare_shardkit, shards)
    yield Step("reshard", build_call("convert", source=shards, out=output_directory, tp=4), shards)
    yield Step("`merge`", build_call("merge", shards=shards, out=output_directory), shards)
    if fits_in_memory:  # FakeHub stores a repository in memory.
        hub = FakeHub()
        with mock.patch.dict(os.environ, hub.get_environment(output_directory / "cache")):
            yield Step("`push`", build_call("push", shards=shards, repo_id=REPO_ID), shards)
            pull_command = build_call("pull", repo_id=REPO_ID, out=output_directory / "pulled")
            yield Step("`pull`", pull_command, shards)
        hub.shutdown()
        hub.repos.clear()
    yield build_cli_step("inspect")
    if fits_in_memory:  # doctor fails for a model that does not fit.
        yield build_cli_step("doctor")
    yield build_cli_step("generate", "--prompt=w1 w2", "--max-new-tokens=1")


def measure_step(step: Step, work_directory: Path, *, run_count: int, warm_cache: bool) -> str:
    """Return the step's table cell: its median time and, for a trial, its peak added memory."""
    output_directory = work_directory / "out"
    comparison = Comparison(
        title=step.name,
        contenders=[Contender(step.name, step.command, world_size=step.world_size)],
        metrics=[results.CALL_TIME, results.LOAD_TIME, results.PROCESS_TIME, results.CALL_MEMORY],
        input_files=inputs.list_files(step.input_directory),
        warm_cache=warm_cache,
        output_directory=output_directory,
    )
    # A second push would have nothing to upload.
    result = run_comparison(comparison, run_count=1 if step.name == "`push`" else run_count)
    shutil.rmtree(output_directory, ignore_errors=True)
    call_seconds, load_seconds, process_seconds, megabytes = (
        metric.values_by_contender[step.name] for metric in result.metrics
    )
    cell = f"{format_number(median(call_seconds or load_seconds or process_seconds))} s"
    return f"{cell}, {max(megabytes):,.0f} MB" if megabytes else cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=parse_case, metavar="SHAPE:TP")
    parser.add_argument("--runs", type=parse_positive_int, default=1, help="runs per step")
    parser.add_argument("--cold", action="store_true", help="evict each step's input first")
    parser.add_argument(
        "--work", type=Path, default="build/benchmarks", help="checkpoint directory"
    )
    options = parser.parse_args()
    cases = options.cases or DEFAULT_CASES
    options.work.mkdir(parents=True, exist_ok=True)

    cells_by_step: dict[str, list[str]] = {}
    for index, case in enumerate(cases):
        print_progress(f"[{index + 1}/{len(cases)}] {case}")
        with tempfile.TemporaryDirectory(dir=options.work) as directory:
            for step in iter_steps(case, Path(directory)):
                cell = measure_step(
                    step, Path(directory), run_count=options.runs, warm_cache=not options.cold
                )
                cells_by_step.setdefault(step.name, [""] * len(cases))[index] = cell
                print_progress(f"  {cell}")
    print(format_table([str(case) for case in cases], cells_by_step), end="")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))

"""Time shardkit and its peers, and write the results as Markdown tables."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from pydantic import TypeAdapter

from benchmarks import harness, inputs
from benchmarks.catalog import CPU_BENCHMARKS, GPU_BENCHMARKS, Benchmark
from benchmarks.harness import BenchmarkError, Comparison, parse_positive_int
from benchmarks.report import format_result, print_progress
from benchmarks.results import ComparisonResult
from benchmarks.workload import Workload

# These ops are compiled on first use, which must not count as load time.
BUILD_KERNELS = "from shardkit.runtime.kernels.op_builder import load_op; load_op()"
BUILD_ALL_REDUCE = "from deepspeed.comm.torch import build_shm_op; build_shm_op()"
# Results by machine description, then by comparison title.
RESULTS_SCHEMA = TypeAdapter(dict[str, dict[str, ComparisonResult]])


def describe_machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{gpu}, {harness.CORE_COUNT} cores, {versions}"


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and set `benchmarks` to the selected benchmarks."""
    has_gpu = torch.cuda.is_available()
    defaults = GPU_BENCHMARKS if has_gpu else CPU_BENCHMARKS
    benchmarks_by_name: dict[str, Benchmark] = {}
    for benchmark in defaults + CPU_BENCHMARKS + GPU_BENCHMARKS:
        benchmarks_by_name.setdefault(benchmark.name, benchmark)
    valid_names = ", ".join(sorted(benchmarks_by_name))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"comparisons to run: {valid_names}")
    parser.add_argument("--shape", choices=inputs.SHAPES, help="override the default model")
    parser.add_argument("--tp", type=parse_positive_int, help="override the default TP size")
    parser.add_argument("--runs", type=parse_positive_int, default=5, help="runs per contender")
    parser.add_argument(
        "--work", type=Path, default="build/benchmarks", help="checkpoint directory"
    )
    parser.add_argument("--out", type=Path, default="build/benchmarks", help="results directory")
    options = parser.parse_args()
    for name in options.names:
        if name not in benchmarks_by_name:
            parser.error(f"unknown comparison {name!r}; choose from {valid_names}")
        if benchmarks_by_name[name].requires_gpu and not has_gpu:
            parser.error(f"comparison {name!r} requires a GPU")
    options.benchmarks = [benchmarks_by_name[name] for name in options.names] or defaults
    return options


def iter_comparisons(options: argparse.Namespace) -> Iterator[Comparison]:
    for number, benchmark in enumerate(options.benchmarks, start=1):
        print_progress(f"[{number}/{len(options.benchmarks)}] {benchmark.name}")
        source = inputs.create_checkpoint(options.shape or benchmark.shape_name, options.work)
        with tempfile.TemporaryDirectory(dir=options.work) as temp_directory:
            workload = Workload(source, Path(temp_directory), options.tp or benchmark.tp)
            yield from benchmark.build_comparisons(workload)


def main() -> None:
    options = parse_arguments()
    print_progress("Building the compiled ops")
    build_script = BUILD_KERNELS if torch.cuda.is_available() else BUILD_ALL_REDUCE
    subprocess.run([sys.executable, "-c", build_script], check=True)

    # A stored result is kept until its comparison runs again on the same machine.
    options.out.mkdir(parents=True, exist_ok=True)
    json_path = options.out / "comparisons.json"
    all_results = RESULTS_SCHEMA.validate_json(json_path.read_bytes()) if json_path.exists() else {}
    results = all_results.setdefault(describe_machine(), {})
    failed_titles = []
    for comparison in iter_comparisons(options):
        try:
            results[comparison.title] = harness.run_comparison(comparison, run_count=options.runs)
        except BenchmarkError as error:
            print_progress(f"{comparison.title}: {error}")
            failed_titles.append(comparison.title)
            results.pop(comparison.title, None)
        else:
            print(format_result(results[comparison.title]), flush=True)
        json_path.write_bytes(RESULTS_SCHEMA.dump_json(all_results))
    sections = [f"{describe_machine()}\n", *map(format_result, results.values())]
    (options.out / "results.md").write_text("\n".join(sections))
    if failed_titles:
        sys.exit(f"Failed: {'; '.join(failed_titles)}")


if __name__ == "__main__":
    main()

"""Convert from bucket to bucket, and load one rank from a bucket, beside its peers.

    python -m benchmarks.buckets --size 3GB --tp 4

The server is the tests' SeaweedFS, in a network namespace that has only loopback. The Run:ai
streamer runs if the packages runai-model-streamer and runai-model-streamer-s3 are installed.
"""

import argparse
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import bucket_trials, inputs, model_trials, results
from benchmarks.harness import Comparison, Contender, parse_positive_int, run_comparison
from benchmarks.loaders import Loader, LoadSettings
from benchmarks.report import format_result, print_progress
from benchmarks.run import describe_machine
from benchmarks.tool_trials import time_api_call
from benchmarks.trial import build_trial_command
from tests.utils import seaweedfs
from tests.utils.fault_proxy import FaultProxy

SOURCE_URL = f"s3://{seaweedfs.BUCKET}/source"
SHARDS_URL = f"s3://{seaweedfs.BUCKET}/shards"
LATENCY_SECONDS = 0.05


def build_conversion(tp: int) -> Comparison:
    command = build_trial_command(
        time_api_call, "convert", source=SOURCE_URL, out=SHARDS_URL, tp=tp
    )
    return Comparison(
        title=f"Convert from bucket to bucket, TP {tp}",
        contenders=[Contender("shardkit", command)],
        metrics=[results.CALL_TIME, results.CALL_MEMORY],
    )


def build_load(tp: int, download_directory: Path, endpoints: dict[str, str]) -> Comparison:
    """`endpoints` has the endpoint of each shardkit contender, by name."""

    def build_contender(name: str, loader: Loader) -> Contender:
        settings = LoadSettings(loader, download_directory, fake_world_size=tp)
        return Contender(name, build_trial_command(model_trials.time_load, settings))

    prepare_shardkit = partial(bucket_trials.prepare_shardkit, url=SHARDS_URL)
    prepare_download = partial(bucket_trials.prepare_download, url=SOURCE_URL)
    contenders = [
        build_contender(name, partial(prepare_shardkit, endpoint=endpoint))
        for name, endpoint in endpoints.items()
    ]
    contenders.append(build_contender("download, then transformers", prepare_download))
    if find_spec("runai_model_streamer_s3"):
        command = build_trial_command(bucket_trials.time_runai_streamer, SOURCE_URL, tp)
        contenders.append(Contender("Run:ai streamer", command))
    return Comparison(
        title=f"Load one rank of {tp} from a bucket",
        contenders=contenders,
        metrics=[results.LOAD_TIME, results.LOAD_MEMORY],
        output_directory=download_directory,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["tiny", "70M", "3GB", "14GB"], default="3GB")
    parser.add_argument("--tp", type=parse_positive_int, default=4)
    parser.add_argument("--runs", type=parse_positive_int, default=5, help="runs per contender")
    parser.add_argument(
        "--work", type=Path, default="build/benchmarks", help="checkpoint directory"
    )
    options = parser.parse_args()
    if not seaweedfs.is_server_available():
        command = [sys.executable, "-m", "benchmarks.buckets", *sys.argv[1:]]
        sys.exit(seaweedfs.run_with_server(command, timeout=None))

    checkpoint = inputs.create_checkpoint(options.size, options.work)
    print_progress(f"Uploading {checkpoint}")
    seaweedfs.upload_directory(checkpoint, SOURCE_URL)
    source_bytes = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    print(f"{source_bytes:,} bytes; {describe_machine()}\n")
    print(format_result(run_comparison(build_conversion(options.tp), run_count=1)), flush=True)
    with (
        FaultProxy(seaweedfs.PORT) as proxy,
        FaultProxy(seaweedfs.PORT) as slow_proxy,
        tempfile.TemporaryDirectory(dir=options.work) as directory,
    ):
        slow_proxy.latency_seconds = LATENCY_SECONDS
        # The proxy takes CPU time, so the cost of the latency is the difference of the last two.
        endpoints = {
            "shardkit": f"http://127.0.0.1:{seaweedfs.PORT}",
            "shardkit, through a proxy": proxy.url,
            f"shardkit, through a proxy that adds {LATENCY_SECONDS * 1000:.0f} ms": slow_proxy.url,
        }
        comparison = build_load(options.tp, Path(directory, "downloads"), endpoints)
        print(format_result(run_comparison(comparison, run_count=options.runs)))
    print(
        f"shardkit read {proxy.count_response_bytes() / options.runs / source_bytes:.1%} of the "
        f"checkpoint's size in {len(proxy.requests) // options.runs} requests."
    )


if __name__ == "__main__":
    main()

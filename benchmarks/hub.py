"""Measure peak disk usage and bytes downloaded when converting a Hub source of many files.

    python -m benchmarks.hub --size 3GB --tp 4

The Hub is the tests' fake server, on the loopback address.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoModelForCausalLM

from benchmarks import inputs
from benchmarks.harness import parse_positive_int
from benchmarks.report import print_progress
from benchmarks.run import describe_machine
from benchmarks.workload import SHARDKIT_COMMAND
from tests.utils.fake_hub import FakeHub

REPO_ID = "org/model"


@dataclass(frozen=True)
class ConversionResult:
    seconds: float
    downloaded_bytes: int
    output_bytes: int
    peak_disk_bytes: int
    peak_buffer_bytes: int


def get_disk_usage(directory: Path) -> int:
    byte_count = 0
    for parent, _, names in directory.walk():
        for name in names:
            with suppress(OSError):  # The conversion deletes files concurrently.
                byte_count += (parent / name).lstat().st_blocks * 512
    return byte_count


def measure_conversion(hub: FakeHub, directory: Path, flags: list[str]) -> ConversionResult:
    output_directory = directory / "out"
    buffer_directory = output_directory / ".shardkit-staging/window"
    environment = os.environ | hub.get_environment(directory / "cache")
    hub.sent.clear()
    peak_disk_bytes = 0
    peak_buffer_bytes = 0
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*SHARDKIT_COMMAND, "convert", REPO_ID, output_directory, *flags],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        while process.poll() is None:
            peak_disk_bytes = max(peak_disk_bytes, get_disk_usage(directory))
            peak_buffer_bytes = max(peak_buffer_bytes, get_disk_usage(buffer_directory))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"shardkit convert {' '.join(flags)} failed with exit code {process.returncode}.")
    return ConversionResult(
        seconds=time.perf_counter() - start_time,
        downloaded_bytes=hub.count_weight_bytes_sent(),
        output_bytes=get_disk_usage(directory),
        peak_disk_bytes=peak_disk_bytes,
        peak_buffer_bytes=peak_buffer_bytes,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=inputs.SHAPES, default="3GB")
    parser.add_argument("--tp", type=parse_positive_int, default=4)
    parser.add_argument(
        "--work", type=Path, default="build/benchmarks", help="checkpoint directory"
    )
    options = parser.parse_args()

    checkpoint = inputs.create_checkpoint(options.size, options.work)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, use_kernels=False)
    with tempfile.TemporaryDirectory(dir=options.work) as source:
        model.save_pretrained(source, max_shard_size="150MB")
        files = {path.name: path.read_bytes() for path in Path(source).iterdir()}
    hub = FakeHub()
    hub.add(REPO_ID, files)
    sizes = [len(data) for name, data in files.items() if name.endswith(".safetensors")]
    print(f"{sum(sizes):,} bytes in {len(sizes)} files; {describe_machine()}")

    for flags in ([f"--tp={options.tp}", "--dry-run"], [f"--tp={options.tp}"]):
        label = f"convert {' '.join(flags)}"
        print_progress(f"Running {label}")
        with tempfile.TemporaryDirectory(dir=options.work) as directory:
            result = measure_conversion(hub, Path(directory), flags)
        print(
            f"{label}: {result.seconds:.1f} s, downloaded {result.downloaded_bytes:,} bytes, "
            f"peak disk {result.peak_disk_bytes / 1e6:.0f} MB "
            f"(output {result.output_bytes / 1e6:.0f} MB, "
            f"download buffer at most {result.peak_buffer_bytes / 1e6:.0f} MB)"
        )


if __name__ == "__main__":
    main()

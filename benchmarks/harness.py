"""Runs contenders round-robin in new processes and checks that their outputs match."""

import math
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks import inputs, trial
from benchmarks.report import print_progress
from benchmarks.results import PROCESS_TIME, ComparisonResult, Measurement, Metric, MetricResult
from benchmarks.trial import Output, RankReport

CORE_COUNT = len(os.sched_getaffinity(0))
TIMEOUT_SECONDS = 900
OPTIONAL_TIMEOUT_SECONDS = 30
EXACT_TOLERANCE = 1e-9
_USED_PORTS: set[int] = set()


class BenchmarkError(Exception):
    """A contender failed, or its output does not match the first contender's."""


@dataclass(frozen=True)
class Contender:
    name: str
    command: Sequence[str | Path]
    world_size: int = 1
    read_output: Callable[[], Output] | None = None
    """Reads back the files that the command wrote. Replaces a trial's return value."""
    optional: bool = False
    """If set, a failure is reported and the comparison continues."""

    @property
    def is_trial(self) -> bool:
        return trial.__name__ in self.command


@dataclass(frozen=True, kw_only=True)
class Comparison:
    title: str
    contenders: Sequence[Contender]
    metrics: Sequence[Metric]
    input_files: Sequence[Path] = ()
    warm_cache: bool = True
    tolerance: float = EXACT_TOLERANCE
    """The maximum relative difference between outputs."""
    output_directory: Path | None = None
    """Deleted before each run."""


@dataclass(frozen=True)
class _MemorySample:
    time: float
    rank: int
    private_megabytes: float


@dataclass(frozen=True)
class _RunResult:
    contender: Contender
    measurement: Measurement
    output: Output | None


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _allocate_port() -> int:
    """Never return a port twice: concurrent runs would join each other's process groups."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _USED_PORTS:
            _USED_PORTS.add(port)
            return port


class _Run:
    """The rank processes of one run of a contender. `exit_stack` kills them when it closes."""

    def __init__(self, contender: Contender, exit_stack: ExitStack) -> None:
        self.contender = contender
        self.processes: list[subprocess.Popen[bytes]] = []
        self.directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        port = _allocate_port()
        self.launch_time = time.monotonic()
        for rank in range(contender.world_size):
            with open(self.directory / "log", "a") as log:
                process = subprocess.Popen(
                    contender.command,
                    env=self._build_environment(rank, port),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                )
            self.processes.append(exit_stack.enter_context(process))
            exit_stack.callback(process.kill)

    def _get_report_path(self, rank: int) -> Path:
        return self.directory / f"{rank}.json"

    def _build_environment(self, rank: int, port: int) -> dict[str, str]:
        world_size = self.contender.world_size
        return {
            "HF_HUB_OFFLINE": "1",
            **os.environ,
            "TRIAL_REPORT": str(self._get_report_path(rank)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            "OMP_NUM_THREADS": str(max(1, CORE_COUNT // world_size)),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def _wait_until(self, condition: Callable[[], bool]) -> list[_MemorySample]:
        """Sample each rank's memory until `condition` holds or a rank fails."""
        timeout = OPTIONAL_TIMEOUT_SECONDS if self.contender.optional else TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout
        samples: list[_MemorySample] = []
        while True:
            exit_codes = [process.poll() for process in self.processes]
            if any(exit_codes) or condition():
                return samples
            if time.monotonic() > deadline:
                self.processes[0].kill()
            for rank, process in enumerate(self.processes):
                with suppress(OSError):
                    sample_time = time.monotonic()
                    megabytes = trial.get_private_megabytes(process.pid)
                    samples.append(_MemorySample(sample_time, rank, megabytes))
            time.sleep(0.01)

    def wait_until_ready(self) -> None:
        if self.contender.is_trial:
            world_size = self.contender.world_size
            self._wait_until(lambda: len(list(self.directory.glob("*.ready"))) == world_size)

    def collect_result(self) -> _RunResult:
        """Send a trial its start signal, then wait for every rank to exit."""
        contender = self.contender
        if contender.is_trial:
            for process in self.processes:
                assert process.stdin
                with suppress(BrokenPipeError):
                    os.write(process.stdin.fileno(), b"start\n")
        samples = self._wait_until(lambda: all(each.returncode == 0 for each in self.processes))
        end_time = time.monotonic()
        exit_codes = [process.returncode for process in self.processes]
        if any(exit_codes):
            log = (self.directory / "log").read_text()[-2000:]
            raise BenchmarkError(f"{contender.name} failed with exit codes {exit_codes}:\n{log}")

        output = None
        if contender.is_trial:
            ranks = range(contender.world_size)
            reports = [RankReport.read(self._get_report_path(rank)) for rank in ranks]
            if not contender.read_output:  # Computing the return value is not timed.
                end_time = reports[0].phases[-1].end_time
            measurement = _merge_reports(reports, samples, end_time - self.launch_time)
            output = [value for report in reports for value in report.output or ()] or None
        else:
            measurement = Measurement(end_time - self.launch_time)
        if contender.read_output:
            output = contender.read_output()
        return _RunResult(contender, measurement, output)


def _merge_reports(
    reports: list[RankReport], samples: list[_MemorySample], process_seconds: float
) -> Measurement:
    phases = reports[0].phases

    def get_peak_megabytes(phase_index: int) -> float:
        sampled_megabytes = [
            sample.private_megabytes - reports[sample.rank].baseline_megabytes
            for sample in samples
            if sample.time < phases[phase_index].end_time
        ]
        final_megabytes = [report.phases[phase_index].added_megabytes for report in reports]
        return max(sampled_megabytes + final_megabytes)

    start_times = [reports[0].start_time, *(phase.end_time for phase in phases[:-1])]
    return Measurement(
        process_seconds=process_seconds,
        phase_seconds={
            phase.name: phase.end_time - start_time
            for phase, start_time in zip(phases, start_times, strict=True)
        },
        first_phase_megabytes=get_peak_megabytes(0),
        all_phases_megabytes=get_peak_megabytes(-1),
        disk_read_megabytes=max(report.phases[-1].disk_read_bytes for report in reports) / 1e6,
        gpu_megabytes=max(
            filter(None, (report.phases[-1].gpu_megabytes for report in reports)), default=None
        ),
    )


def _reset_files(comparison: Comparison) -> None:
    if comparison.output_directory:
        shutil.rmtree(comparison.output_directory, ignore_errors=True)
    inputs.set_page_cache(comparison.input_files, warm=comparison.warm_cache)


def _run_contenders(comparison: Comparison, run_count: int) -> Generator[_RunResult]:
    """Time one run at a time. If process time is not reported, several runs import in parallel."""
    pending = [contender for _ in range(run_count) for contender in comparison.contenders]
    is_serial = PROCESS_TIME in comparison.metrics or CORE_COUNT <= 2
    while pending:
        with ExitStack() as exit_stack:
            if is_serial:
                _reset_files(comparison)
            runs: list[_Run] = []
            free_cores = 0 if is_serial else CORE_COUNT
            while pending and (not runs or pending[0].world_size <= free_cores):
                free_cores -= pending[0].world_size
                runs.append(_Run(pending.pop(0), exit_stack))
            for run in runs:
                run.wait_until_ready()
            for run in runs:
                if not is_serial:
                    _reset_files(comparison)
                try:
                    yield run.collect_result()
                except BenchmarkError as error:
                    if not run.contender.optional:
                        raise
                    print_progress(str(error))
                    pending = [other for other in pending if other is not run.contender]


def run_comparison(comparison: Comparison, *, run_count: int) -> ComparisonResult:
    """Run each contender `run_count` times. Raise BenchmarkError if outputs do not match."""
    print_progress(comparison.title)
    measurements: dict[str, list[Measurement]] = {each.name: [] for each in comparison.contenders}
    expected_output = None
    max_difference = None
    with closing(_run_contenders(comparison, run_count)) as results:
        for result in results:
            name = result.contender.name
            measurements[name].append(result.measurement)
            print_progress(f"  {name}: finished run {len(measurements[name])} of {run_count}")
            if result.output is None:
                continue
            expected_output = expected_output or result.output
            difference = math.dist(result.output, expected_output) / math.hypot(*expected_output)
            if not difference <= comparison.tolerance:  # Also true for NaN.
                raise BenchmarkError(
                    f"The output of {name} differs from the first output by {difference:g}; "
                    f"the tolerance is {comparison.tolerance:g}."
                )
            max_difference = max(max_difference or 0.0, difference)
    return ComparisonResult(
        title=comparison.title,
        run_counts={name: len(runs) for name, runs in measurements.items()},
        metrics=[_compute_metric(metric, measurements) for metric in comparison.metrics],
        max_output_difference=max_difference,
    )


def _compute_metric(metric: Metric, measurements: dict[str, list[Measurement]]) -> MetricResult:
    values_by_contender = {
        name: [value for value in map(metric.compute, runs) if value is not None]
        for name, runs in measurements.items()
    }
    return MetricResult(metric.name, metric.unit, values_by_contender)

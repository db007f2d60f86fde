"""Runs one rank of a trial in its own process.

A trial is a generator function. It does its imports and setup, then yields once. Each later yield
ends a timed phase and names it. The return value is compared between contenders.
"""

import faulthandler
import json
import os
import pickle
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

type Output = list[float]
type Trial = Generator[str | None, None, Output | None]


@dataclass(frozen=True)
class Phase:
    """A rank's counters at the end of a phase. Memory and reads count from the trial's start."""

    name: str
    end_time: float
    added_megabytes: float
    disk_read_bytes: int
    gpu_megabytes: float | None


@dataclass(frozen=True)
class RankReport:
    start_time: float
    baseline_megabytes: float
    phases: list[Phase]
    output: Output | None

    @classmethod
    def read(cls, path: Path) -> "RankReport":
        fields = json.loads(path.read_text())
        return cls(**fields | {"phases": [Phase(**phase) for phase in fields["phases"]]})


def build_trial_command[**P](
    function: Callable[P, Trial], /, *args: P.args, **kwargs: P.kwargs
) -> list[str]:
    """Return the command line that runs `function(*args, **kwargs)` as a trial."""
    call = pickle.dumps(partial(function, *args, **kwargs))
    return [sys.executable, "-m", "benchmarks.trial", call.hex()]


def get_private_megabytes(pid: int | str = "self") -> float:
    """Return anonymous plus shared memory. Mapped files are excluded, since they are evictable."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    counters = ("RssAnon:", "RssShmem:")
    return sum(int(line.split()[1]) for line in lines if line.startswith(counters)) * 1024 / 1e6


def _get_disk_read_bytes() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def _get_gpu_megabytes() -> float | None:
    torch = sys.modules.get("torch")
    return torch.cuda.memory_allocated() / 1e6 if torch and torch.cuda.is_initialized() else None


def _get_synchronized_time() -> float:
    """Wait for the GPU and for every rank, then return the monotonic time."""
    if torch := sys.modules.get("torch"):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    return time.monotonic()


def _time_phases(trial: Trial) -> RankReport:
    baseline_megabytes = get_private_megabytes()
    baseline_read_bytes = _get_disk_read_bytes()
    start_time = _get_synchronized_time()
    phases: list[Phase] = []
    while True:
        try:
            name = next(trial)
        except StopIteration as stop:
            return RankReport(start_time, baseline_megabytes, phases, stop.value)
        phase = Phase(
            name=str(name),
            end_time=_get_synchronized_time(),
            added_megabytes=get_private_megabytes() - baseline_megabytes,
            disk_read_bytes=_get_disk_read_bytes() - baseline_read_bytes,
            gpu_megabytes=_get_gpu_megabytes(),
        )
        phases.append(phase)


def main() -> None:
    faulthandler.enable()
    report_path = Path(os.environ["TRIAL_REPORT"])
    trial = pickle.loads(bytes.fromhex(sys.argv[1]))()
    next(trial)
    report_path.with_suffix(".ready").touch()
    if not sys.stdin.readline():  # The harness exited before it sent the start signal.
        return
    report_path.write_text(json.dumps(asdict(_time_phases(trial))))
    _get_synchronized_time()


if __name__ == "__main__":
    main()
    os._exit(0)

"""The results of a run and of a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

type Unit = Literal["s", "ms", "GB/s", "MB"]


@dataclass(frozen=True)
class Measurement:
    """One run of one contender. Memory and disk reads are the maximum over ranks.

    A contender that is a plain command, not a trial, has only `process_seconds`.
    """

    process_seconds: float
    phase_seconds: dict[str, float] = field(default_factory=dict)
    first_phase_megabytes: float | None = None
    all_phases_megabytes: float | None = None
    disk_read_megabytes: float | None = None
    gpu_megabytes: float | None = None
    """The size of the tensors on the GPU after the last phase."""


@dataclass(frozen=True)
class Metric:
    """A table column. `compute` returns None for a measurement that lacks the metric."""

    name: str
    unit: Unit
    compute: Callable[[Measurement], float | None]


@dataclass(frozen=True)
class MetricResult:
    name: str
    unit: Unit
    values_by_contender: dict[str, list[float]]


@dataclass(frozen=True)
class ComparisonResult:
    title: str
    run_counts: dict[str, int]
    """Successful runs of each contender; 0 for an optional contender that failed."""
    metrics: list[MetricResult]
    max_output_difference: float | None


def _create_load_metric(
    name: str, unit: Unit, compute: Callable[[Measurement], float | None]
) -> Metric:
    """Return a metric that applies only to runs that time the load apart from the imports."""
    return Metric(name, unit, lambda run: compute(run) if "load" in run.phase_seconds else None)


PROCESS_TIME = Metric("process", "s", lambda run: run.process_seconds)
CALL_TIME = Metric("call", "s", lambda run: run.phase_seconds.get("call"))
CALL_MEMORY = Metric("RAM added", "MB", lambda run: run.first_phase_megabytes)
LOAD_TIME = Metric("load", "s", lambda run: run.phase_seconds.get("load"))
FIRST_TOKEN_TIME = _create_load_metric(
    "to first token", "s", lambda run: run.phase_seconds["load"] + run.phase_seconds["first token"]
)
LOAD_MEMORY = _create_load_metric("RAM added", "MB", lambda run: run.first_phase_megabytes)
FIRST_TOKEN_MEMORY = _create_load_metric(
    "RAM by first token", "MB", lambda run: run.all_phases_megabytes
)
GPU_MEMORY = Metric("GPU memory", "MB", lambda run: run.gpu_megabytes)
DISK_READS = _create_load_metric("read from disk", "MB", lambda run: run.disk_read_megabytes)

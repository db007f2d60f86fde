"""What the comparisons share: their input, and the tolerance for logits."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import inputs

SHARDKIT_COMMAND = [sys.executable, "-m", "shardkit"]
# On the 14 GB model, a different reduction order changes the bfloat16 logits by 0.08, and one
# incorrect matrix in the last layer changes them by 0.24.
LOGIT_TOLERANCE = 0.15


@dataclass(frozen=True)
class Workload:
    source: Path
    temp_directory: Path
    tp: int

    @property
    def output_directory(self) -> Path:
        return self.temp_directory / "out"

    def create_shards(self, *, dtype: str | None = None) -> Path:
        return inputs.create_shards(self.source, self.temp_directory, self.tp, dtype=dtype)


def describe_cache(warm_cache: bool) -> str:
    return "warm cache" if warm_cache else "cold cache"

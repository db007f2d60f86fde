"""The plan as frozen data. The manifest stores these records, so they are part of the format."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

Range = tuple[NonNegativeInt, NonNegativeInt]
Ranges = tuple[Range, ...]
Role = Literal["column", "row", "vocabulary", "norm", "mixer", "quantized"]
"""The meaning of a split at run time. Format 1 has only the first three.
- "norm": a norm's weight, split like a column, whose statistics need an all-reduce;
- "mixer": a tensor of a recurrent mixer, split by head, whose module must use local sizes;
- "quantized": a tensor of a quantized weight, whose own split has the meaning.
"""


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Split(FrozenModel):
    """Rank `r` holds the half-open `ranges[r]` along `axis`, concatenated in order."""

    role: Role
    axis: NonNegativeInt
    ranges: tuple[Ranges, ...]

    def get_width(self, rank: int) -> int:
        return sum(stop - start for start, stop in self.ranges[rank])

    def find_error(self, shape: tuple[int, ...], tp: int) -> str | None:
        """Return why this split would omit, exceed or duplicate part of a tensor, or None."""
        if self.axis >= len(shape) or len(self.ranges) != tp:
            return f"does not describe {tp} partitions of shape {list(shape)}"
        axis_size = shape[self.axis]
        covered_stop = 0
        for start, stop in sorted(span for ranges in self.ranges for span in ranges):
            if not start < stop <= axis_size:
                return f"has the range {start}:{stop} on an axis of size {axis_size}"
            if start > covered_stop:
                return f"assigns {covered_stop}:{start} to no rank"
            # KV heads and mixer groups may be replicated. A duplicate in an all-reduced or
            # all-gathered result would be counted twice.
            if start < covered_stop and self.role in ("row", "vocabulary"):
                return f"assigns {start}:{covered_stop} to more than one rank"
            covered_stop = max(covered_stop, stop)
        return (
            f"assigns {covered_stop}:{axis_size} to no rank" if covered_stop < axis_size else None
        )


class RankHeads(FrozenModel):
    """A rank's query head range, and the KV head of each equal-sized group in that range."""

    query: Range
    kv: tuple[NonNegativeInt, ...]

    @property
    def count(self) -> int:
        return self.query[1] - self.query[0]


class HeadAssignment(FrozenModel):
    """The assignment of one attention module's heads to ranks."""

    query: PositiveInt
    kv: PositiveInt
    size: PositiveInt
    ranks: tuple[RankHeads, ...]


class ShardingPlan(FrozenModel):
    """The split of each sharded tensor. Tensors without a split are replicated on every rank."""

    tp: PositiveInt
    splits: dict[str, Split]
    heads: dict[str, HeadAssignment]
    """The head assignments, keyed by the name of each attention module's output weight."""


def get_local_shape(shape: tuple[int, ...], split: Split | None, rank: int) -> tuple[int, ...]:
    """Return the shape that a tensor of `shape` has on `rank`."""
    if split is None:
        return shape
    return (*shape[: split.axis], split.get_width(rank), *shape[split.axis + 1 :])

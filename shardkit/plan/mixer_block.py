"""The block for a recurrent mixer, such as Gated DeltaNet or Mamba 2.

A mixer's heads are independent, except that each *group* of consecutive heads shares some inputs:
a query and a key in a delta rule, B and C in Mamba 2. Heads and groups are therefore partitioned
like the query and KV heads of attention. The convolution is depthwise, so its channels follow the
heads and groups that they belong to, and so do the cache's states, which are sized by their inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardkit.plan.blocks import Splits, shard_rowwise
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.partition import merge_unit_ranges, partition_heads
from shardkit.plan.sharding_spec import Range, Ranges, Split


class Section(NamedTuple):
    """A part of an axis that has `width` consecutive entries for each head or for each group."""

    unit: Literal["head", "group"]
    width: int = 1


@dataclass(frozen=True)
class AxisLayout:
    """The sections of an axis, in order."""

    sections: tuple[Section, ...]
    grouped: bool = False
    """Whether the sections repeat for each group, each time with only that group's entries."""

    def get_size(self, head_count: int, group_count: int) -> int:
        counts = {"head": head_count, "group": group_count}
        return sum(counts[unit] * width for unit, width in self.sections)


def find_layout_axis(shape: Sequence[int]) -> int:
    """Return the axis that a layout describes: the first one that is not a broadcast axis."""
    return next((axis for axis, size in enumerate(shape) if size > 1), 0)


@dataclass(frozen=True)
class Mixer:
    """A recurrent mixer, sharded at head boundaries. Names are relative to `path`."""

    path: str
    head_count: int
    group_count: int
    head_size: int
    output: str
    tensors: Mapping[str, AxisLayout]
    """The stored tensors to shard, apart from the weight of `output`."""
    follows: Mapping[str, AxisLayout]
    """The attributes that must be set to the rank's local size of a layout."""
    buffers: Mapping[str, AxisLayout] = field(default_factory=dict)
    """The computed buffers, which each rank slices when it loads."""
    group_norm: str | None = None
    """The gated RMS norm, if its statistics cover a whole group rather than one head."""
    packed_input: str | None = None
    """The projection, if any, of whose output the convolution reads only a slice."""
    optional: bool = False

    @property
    def group_size(self) -> int:
        return self.head_count // self.group_count

    def matches_module(self, model_spec: ModelSpec, path: str) -> bool:
        return f"{path}.{self.output}" in model_spec.modules

    def create_splits(self, model_spec: ModelSpec, path: str, tp: int) -> Splits:
        """Return no splits, which replicates the mixer, if it has fewer heads than `tp`."""
        if not 1 < tp <= self.head_count:
            return {}
        assignment = partition_heads(self.head_count, self.group_count, self.head_size, tp)
        return self.create_head_splits(model_spec, path, [rank.query for rank in assignment.ranks])

    def create_head_splits(
        self, model_spec: ModelSpec, path: str, head_ranges: Sequence[Range]
    ) -> Splits:
        """Return the splits that give rank `r` the heads in `head_ranges[r]`."""
        splits = shard_rowwise(
            model_spec,
            f"{path}.{self.output}",
            (merge_unit_ranges(range(*heads), self.head_size) for heads in head_ranges),
        )
        for name, layout in self.tensors.items():
            splits[f"{path}.{name}"] = Split(
                role="mixer",
                axis=find_layout_axis(model_spec.shapes[f"{path}.{name}"]),
                ranges=tuple(self.get_ranges(layout, heads) for heads in head_ranges),
            )
        return splits

    def get_groups(self, heads: Range) -> range:
        """Return the groups that contain the range `heads`."""
        return range(heads[0] // self.group_size, (heads[1] - 1) // self.group_size + 1)

    def get_ranges(self, layout: AxisLayout, heads: Range) -> Ranges:
        """Return the ranges of an axis with `layout` that the range `heads` needs."""
        groups = self.get_groups(heads)
        if not layout.grouped:
            return _get_section_ranges(
                layout, heads, (groups.start, groups.stop), self.head_count, self.group_count
            )
        ranges: list[Range] = []
        for group in groups:
            first_head = group * self.group_size
            group_heads = (
                max(heads[0] - first_head, 0),
                min(heads[1] - first_head, self.group_size),
            )
            offset = group * layout.get_size(self.group_size, 1)
            ranges += _get_section_ranges(layout, group_heads, (0, 1), self.group_size, 1, offset)
        return _merge_adjacent_ranges(ranges)


def _get_section_ranges(
    layout: AxisLayout,
    heads: Range,
    groups: Range,
    head_count: int,
    group_count: int,
    offset: int = 0,
) -> Ranges:
    """Return the range of `heads` or of `groups` in each section, which begin at `offset`."""
    ranges = []
    for unit, width in layout.sections:
        start, stop = heads if unit == "head" else groups
        ranges.append((offset + start * width, offset + stop * width))
        offset += width * (head_count if unit == "head" else group_count)
    return tuple(ranges)


def _merge_adjacent_ranges(ranges: Sequence[Range]) -> Ranges:
    merged = [ranges[0]]
    for start, stop in ranges[1:]:
        if merged[-1][1] == start:
            merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)

"""Assembles one tensor from regions of others, as when per-expert weights are stacked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from operator import add
from typing import NamedTuple

from shardkit import dtypes
from shardkit.errors import ShardkitError
from shardkit.tensors.lazy_tensor import LazyTensor, Shape
from shardkit.tensors.tensor_source import Region


class Placement(NamedTuple):
    """Maps the region of tensor `key` at `corner` to the result's region (`origin`, `shape`)."""

    key: str
    corner: Shape
    axes: tuple[int | None, ...]
    """For each axis of the result, the corresponding axis of `key`, or None for a new axis."""
    origin: Shape
    shape: Shape

    @classmethod
    def create_identity(cls, key: str, shape: Shape) -> "Placement":
        zeros = (0,) * len(shape)
        return cls(key, zeros, tuple(range(len(shape))), zeros, shape)

    @property
    def region(self) -> Region:
        return tuple(zip(self.origin, map(add, self.origin, self.shape), strict=True))

    @property
    def source_region(self) -> Region:
        sizes = dict(zip(self.axes, self.shape, strict=True))
        return tuple((start, start + sizes[axis]) for axis, start in enumerate(self.corner))

    def intersect(self, region: Region) -> "Placement | None":
        """Return the part of this placement that is in `region` of the result, if any."""
        corner = list(self.corner)
        origin = []
        shape = []
        for axis, base, size, (start, stop) in zip(
            self.axes, self.origin, self.shape, region, strict=True
        ):
            origin.append(max(base, start))
            shape.append(min(base + size, stop) - origin[-1])
            if shape[-1] <= 0:
                return None
            if axis is not None:
                corner[axis] += origin[-1] - base
        return Placement(self.key, tuple(corner), self.axes, tuple(origin), tuple(shape))

    def is_valid_for(self, shape: Shape) -> bool:
        """Return whether this placement is a valid region of a result that has `shape`."""
        source_axes = [axis for axis in self.axes if axis is not None]
        return (
            len(self.axes) == len(self.origin) == len(self.shape) == len(shape)
            and sorted(source_axes) == list(range(len(self.corner)))
            and min((*self.corner, *self.origin), default=0) >= 0
            and all(
                0 < size <= axis_size - start and (axis is not None or size == 1)
                for axis, start, size, axis_size in zip(
                    self.axes, self.origin, self.shape, shape, strict=True
                )
            )
        )


def assemble_tensor(
    placements: Sequence[Placement], shape: Shape, source_tensors: Mapping[str, LazyTensor]
) -> LazyTensor:
    """Return the tensor of `shape` that `placements` build from `source_tensors`."""
    first_key = placements[0].key
    dtype = source_tensors[first_key].dtype
    chunks = []
    for key, corner, axes, origin, region_shape in placements:
        if source_tensors[key].dtype != dtype:
            raise ShardkitError(
                f"{first_key} is {dtype} and {key} is {source_tensors[key].dtype}, "
                "but they form one tensor."
            )
        extents = [
            region_shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(corner))
        ]
        for chunk in source_tensors[key].chunks:
            starts = list(map(max, corner, chunk.origin))
            stops = [
                min(base + extent, start + length)
                for base, extent, start, length in zip(
                    corner, extents, chunk.origin, chunk.shape, strict=True
                )
            ]
            if any(stop <= start for start, stop in zip(starts, stops, strict=True)):
                continue
            dimensions = zip(starts, chunk.origin, chunk.strides, strict=True)
            element_offset = sum((start - base) * stride for start, base, stride in dimensions)
            chunks.append(
                replace(
                    chunk,
                    offset=chunk.offset + element_offset * dtypes.SIZES[dtype],
                    strides=tuple(0 if axis is None else chunk.strides[axis] for axis in axes),
                    origin=tuple(
                        base if axis is None else base + starts[axis] - corner[axis]
                        for base, axis in zip(origin, axes, strict=True)
                    ),
                    shape=tuple(1 if axis is None else stops[axis] - starts[axis] for axis in axes),
                )
            )
    return LazyTensor(dtype, shape, tuple(chunks))


def invert_placements(
    placements_by_name: Mapping[str, Sequence[Placement]],
    assembled_tensors: Mapping[str, LazyTensor],
) -> dict[str, LazyTensor]:
    """Return the source tensors from which `assemble_tensor` built `assembled_tensors`."""
    inverses: dict[str, list[Placement]] = {}
    for name, placements in placements_by_name.items():
        for key, corner, axes, origin, region_shape in placements:
            inverse_axes = tuple(
                axes.index(axis) if axis in axes else None for axis in range(len(corner))
            )
            extents = tuple(1 if axis is None else region_shape[axis] for axis in inverse_axes)
            inverses.setdefault(key, []).append(
                Placement(name, origin, inverse_axes, corner, extents)
            )
    source_tensors = {}
    for key, regions in inverses.items():
        stops = [map(add, region.origin, region.shape) for region in regions]
        shape = tuple(map(max, zip(*stops, strict=False)))
        source_tensors[key] = assemble_tensor(regions, shape, assembled_tensors)
        # An uncovered region would be read as uninitialized memory.
        if sum(prod(region.shape) for region in regions) != prod(shape):
            raise ShardkitError(f"The shards do not cover every element of {key}.")
    return source_tensors

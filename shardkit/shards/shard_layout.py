"""Assigning tensor slices to the part files of each shard directory."""

from collections.abc import Mapping

from shardkit.shards.manifest import (
    SHARED_DIRECTORY,
    UNUSED_DIRECTORY,
    Manifest,
    get_rank_directory,
)
from shardkit.tensors.safetensors_layout import MAX_FILE_BYTES, SafetensorsLayout, pack_slices
from shardkit.tensors.slice_reader import TensorSlice
from shardkit.tensors.tensor_source import TensorSource


def get_directory_slices(
    manifest: Manifest, tensors: Mapping[str, TensorSource], directory: str, rank: int
) -> dict[str, TensorSlice]:
    records = manifest.get_directory_tensors(directory)
    slices = {}
    for order, name in enumerate([*manifest.tensors, *manifest.unused]):
        if record := records.get(name):
            axis = record.split.axis if record.split else 0
            ranges = record.split.ranges[rank] if record.split else None
            slices[name] = TensorSlice(name, tensors[name], record.dtype, axis, ranges, order)
    return slices


def plan_shard_files(
    manifest: Manifest, tensors: Mapping[str, TensorSource]
) -> list[SafetensorsLayout]:
    directories = [
        *((get_rank_directory(rank), rank) for rank in range(manifest.tp)),
        (SHARED_DIRECTORY, 0),
        (UNUSED_DIRECTORY, 0),
    ]
    return [
        part
        for directory, rank in directories
        for part in _plan_directory_files(manifest, tensors, directory, rank)
    ]


def plan_rank_files(
    manifest: Manifest, tensors: Mapping[str, TensorSource], rank: int
) -> list[SafetensorsLayout]:
    local_parts = _plan_directory_files(manifest, tensors, get_rank_directory(rank), rank)
    shared_parts = _plan_directory_files(manifest, tensors, SHARED_DIRECTORY, 0)
    return local_parts + shared_parts


def _plan_directory_files(
    manifest: Manifest, tensors: Mapping[str, TensorSource], directory: str, rank: int
) -> list[SafetensorsLayout]:
    groups = pack_slices(
        get_directory_slices(manifest, tensors, directory, rank).values(), MAX_FILE_BYTES
    )
    return [
        SafetensorsLayout(f"{directory}/{index:05}", group) for index, group in enumerate(groups)
    ]

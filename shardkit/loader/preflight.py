"""Checking that shards would load and fit in memory, without reading their weights."""

from functools import partial

import torch
from rich.filesize import decimal

from shardkit.errors import ShardkitError
from shardkit.loader.load_plan import create_load_plan
from shardkit.loader.memory_check import MemoryRequirement, find_memory_error, suggest_tp_size
from shardkit.model.family_lookup import find_family
from shardkit.model.meta import ModelDefinition
from shardkit.runtime.kernels.toolchain import Check
from shardkit.shards.reader.integrity import list_present_ranks
from shardkit.shards.reader.resolver import resolve_shards
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.storage.registry import Location
from shardkit.utils.device import check_dtype
from shardkit.utils.memory import get_gpu_memory, get_host_memory


def check_loadable(location: Location, *, trust_remote_code: bool) -> Check:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    try:
        reader, ranks = _validate_files(location)
        manifest = reader.manifest
        for gpu in gpus:
            check_dtype(gpu, manifest.dtype)
        definition = ModelDefinition.from_manifest(manifest, reader.root, trust_remote_code)
        model = definition.build(manifest.dtype)
        find_family(model.spec)
        plan = create_load_plan(model, manifest)
    except ShardkitError as error:
        return Check("shards", "fail", "cannot be loaded", str(error))
    memories = [get_gpu_memory(gpu) for gpu in gpus] or [get_host_memory()]
    requirements = [
        MemoryRequirement(memories[index % len(memories)], plan.count_bytes(rank))
        for index, rank in enumerate(ranks)
    ]
    largest_byte_count = max(requirement.byte_count for requirement in requirements)
    detail = f"{len(ranks)} of {manifest.tp} ranks, up to {decimal(largest_byte_count)} each"
    get_advice = partial(suggest_tp_size, model.spec, plan)
    for requirement in requirements:
        if message := find_memory_error(requirement, requirements, get_advice):
            return Check("shards", "fail", f"{detail}, do not fit", message)
    return Check("shards", "ok", f"{detail}, fit")


def _validate_files(location: Location) -> tuple[ShardReader, list[int]]:
    """Return the shards and the ranks to check. Remote weights are not downloaded."""
    shards = resolve_shards(location)
    with shards.fetch(ranks=[]) as reader:
        if shards.repository:
            ranks = list(range(reader.manifest.tp))
        else:
            ranks = list_present_ranks(reader) or [0]
            for rank in ranks:
                reader.open_rank(rank)
        reader.check_files(reader.manifest.auxiliary_files)
    return reader, ranks

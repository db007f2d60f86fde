"""Comparing the memory that ranks need with the memory that is free, before any weight is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rich.filesize import decimal

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError
from shardkit.loader.load_plan import LoadPlan
from shardkit.loader.transfer.cuda import get_pinned_byte_count
from shardkit.loader.weight_source import RankWeights
from shardkit.model.family_lookup import find_family
from shardkit.plan.memory_estimate import find_smallest_tp
from shardkit.plan.model_spec import ModelSpec
from shardkit.shards.reader.remote_files import BucketPart
from shardkit.shards.reader.shard_reader import BlockReader, LocalShardFile
from shardkit.utils.logger import logger
from shardkit.utils.memory import MemoryInfo, get_gpu_memory, get_host_memory


@dataclass(frozen=True)
class MemoryRequirement:
    memory: MemoryInfo
    byte_count: int
    is_mapped: bool = False
    """Mapped pages can be evicted and read again, so exceeding the memory is slow but not fatal."""
    allocated_bytes: int = 0
    """The part of `byte_count` that is in use already, and that `memory` therefore lacks."""


def get_memory_requirements(
    plan: LoadPlan, communicator: Communicator, weights: RankWeights
) -> list[MemoryRequirement]:
    weight_bytes = plan.count_bytes(communicator.rank)
    if communicator.device.type == "cuda":
        return [
            MemoryRequirement(get_gpu_memory(communicator.device), weight_bytes),
            MemoryRequirement(get_host_memory(), get_pinned_byte_count()),
        ]
    if plan.needs_cast:  # A downloaded part stays in memory until all of its tensors are cast.
        weight_bytes += sum(part.size for part in weights.parts if isinstance(part, BucketPart))
    is_mapped = weights.has_local_files and not plan.needs_cast
    return [MemoryRequirement(get_host_memory(), weight_bytes, is_mapped)]


def check_memory(
    communicator: Communicator,
    local_requirements: Sequence[MemoryRequirement],
    get_advice: Callable[[int], str],
    *,
    prefetched_bytes: int = 0,
) -> None:
    """Call on every rank. Raises on all of them if any rank's requirements cannot be met.

    `prefetched_bytes` of this rank's weights are in host memory already. Count them after all ranks
    have measured their free memory, because the download continues meanwhile.
    """
    if communicator.device.type == "cpu":
        local_requirements = [
            replace(each, allocated_bytes=prefetched_bytes) for each in local_requirements
        ]
    by_rank = communicator.all_gather_object(local_requirements)
    all_requirements = [requirement for requirements in by_rank for requirement in requirements]
    with communicator.propagate_errors():
        for requirement in local_requirements:
            if message := find_memory_error(requirement, all_requirements, get_advice):
                if not requirement.is_mapped:
                    raise ShardkitError(message)
                logger.warning(f"{message} Every token will read from the disk.")


def exceeds_page_cache(communicator: Communicator, parts: Sequence[BlockReader]) -> bool:
    """Call on every rank. Return whether this host's ranks read more than it can keep cached."""
    memory = get_host_memory()
    stored_bytes = sum(part.size for part in parts if isinstance(part, LocalShardFile))
    by_rank = communicator.all_gather_object((memory.key, stored_bytes))
    return sum(size for key, size in by_rank if key == memory.key) > memory.free_bytes


def find_memory_error(
    requirement: MemoryRequirement,
    all_requirements: Sequence[MemoryRequirement],
    get_advice: Callable[[int], str],
) -> str | None:
    """Return a message if the ranks that share the memory of `requirement` do not fit in it.

    `get_advice` is called with the number of free bytes.
    """
    sharing = [other for other in all_requirements if other.memory.key == requirement.memory.key]
    required_bytes = sum(other.byte_count for other in sharing)
    free_bytes = min(other.memory.free_bytes for other in sharing)
    free_bytes += sum(other.allocated_bytes for other in sharing)
    if required_bytes <= free_bytes:
        return None
    subject = "The weights" if len(sharing) == 1 else f"The weights of {len(sharing)} ranks"
    return (
        f"{subject} need {decimal(required_bytes)}, and {requirement.memory.label} has "
        f"{decimal(free_bytes)} free. {get_advice(free_bytes)}"
    )


def suggest_tp_size(model_spec: ModelSpec, plan: LoadPlan, free_bytes: int) -> str:
    model_spec = model_spec.align_to(plan.quantized)
    family = find_family(model_spec)
    if tp := find_smallest_tp(model_spec, family, plan.count_resharded_bytes, free_bytes):
        return f"TP {tp} would fit, if each rank had that much free memory."
    return "No TP size fits in that much memory per rank."

"""Sizing the paged KV cache equally on all ranks.

transformers would give each rank 60% of the host's total memory, whatever else runs there.
"""

from functools import partial

from torch import nn

from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError
from shardkit.model.continuous_batching import CacheHooks
from shardkit.utils.memory import get_gpu_memory, get_host_memory

# The rest is for activations, and on a host for everything else that runs there.
_GPU_MEMORY_FRACTION = 0.8
_HOST_MEMORY_FRACTION = 0.25
_MIN_TOKEN_COUNT = 256


def create_cache_hooks(
    model: nn.Module, communicator: Communicator, *, max_token_count: int, is_required: bool = False
) -> CacheHooks:
    """Cache `max_token_count` tokens. Unless `is_required` is set, fewer if memory is short."""
    return CacheHooks(
        partial(_select_token_count, model, communicator, max_token_count, is_required),
        partial(_check_geometry, communicator),
    )


def _select_token_count(
    model: nn.Module,
    communicator: Communicator,
    max_token_count: int,
    is_required: bool,
    bytes_per_token: int,
) -> int:
    if communicator.device.type == "cuda":
        memory = get_gpu_memory(communicator.device)
        fraction = _GPU_MEMORY_FRACTION
        mapped_bytes = 0
    else:
        memory = get_host_memory()
        fraction = _HOST_MEMORY_FRACTION
        # Mapped weights are page cache, which counts as free.
        mapped_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    reports = communicator.all_gather_object((memory, bytes_per_token, mapped_bytes))
    capacities = []
    for pool, _, _ in reports:
        sharing_ranks = [report for report in reports if report[0].key == pool.key]
        free_bytes = pool.free_bytes - sum(report[2] for report in sharing_ranks)
        token_count = max(free_bytes, 0) // sum(report[1] for report in sharing_ranks)
        capacities.append((token_count, pool.label))
    capacity, label = min(capacities)
    token_count = max_token_count
    if not is_required:
        token_count = min(max_token_count, max(_MIN_TOKEN_COUNT, int(fraction * capacity)))
    if token_count > capacity:
        raise ShardkitError(
            f"A KV cache of {token_count:,} tokens does not fit: the free memory of {label} holds "
            f"{capacity:,}. Free some memory, raise tp, or lower cache_tokens."
        )
    return token_count


def _check_geometry(communicator: Communicator, geometry: object) -> None:
    if mismatch := communicator.find_mismatch(geometry):
        raise ShardkitError(
            f"Ranks 0 and {mismatch.rank} have different cache block counts ({mismatch.first} and "
            f"{mismatch.other}). Use a TP size that divides the KV head count."
        )

"""`estimate`: the memory that a model needs at each TP size."""

import os
from dataclasses import dataclass

from shardkit import dtypes
from shardkit.errors import ShardkitError
from shardkit.loader.estimation import (
    TpEstimate,
    estimate_tp_sizes,
    open_for_estimate,
    plan_unsharded_load,
)
from shardkit.storage.registry import open_storage
from shardkit.utils.garbage_collection import disable_gc
from shardkit.utils.memory import get_smallest_gpu_capacity, parse_byte_count


@dataclass(frozen=True)
class Estimate:
    architecture: str
    dtype: str
    context_length: int
    batch_size: int
    gpu_memory_bytes: int | None
    sizes: list[TpEstimate]


@disable_gc()
def estimate(
    source: str | os.PathLike[str],
    *,
    gpu_memory: int | str | None = None,
    context_length: int = 4096,
    batch_size: int = 1,
    dtype: object = None,
    revision: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
) -> Estimate:
    """Return the largest rank's weights and KV cache at each TP size, without reading weights.

    `gpu_memory` is a byte count or a size such as "80GB"; by default, that of this machine's
    smallest GPU. Activations are not counted. The other arguments are those of `convert`.
    """
    for name, value in (("context_length", context_length), ("batch_size", batch_size)):
        if value < 1:
            raise ShardkitError(f"{name}={value} is invalid. Use 1 or more.")
    if gpu_memory is None:
        gpu_memory_bytes = get_smallest_gpu_capacity()
    else:
        gpu_memory_bytes = parse_byte_count("gpu_memory", gpu_memory)
    model_source = open_for_estimate(
        open_storage(source, revision),
        subfolder=subfolder,
        variant=variant,
        trust_remote_code=trust_remote_code,
    )
    model, plan = plan_unsharded_load(model_source, dtypes.parse_target_dtype(dtype))
    sizes = estimate_tp_sizes(
        model,
        plan,
        context_length=context_length,
        batch_size=batch_size,
        gpu_memory_bytes=gpu_memory_bytes,
    )
    architecture = plan.manifest.architecture
    return Estimate(architecture, plan.dtype, context_length, batch_size, gpu_memory_bytes, sizes)

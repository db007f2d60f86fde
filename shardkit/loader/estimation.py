"""The memory that a model needs at each TP size, from its config and headers alone."""

from contextlib import suppress
from dataclasses import dataclass, replace

from shardkit import dtypes
from shardkit.checkpoint.source import open_checkpoint
from shardkit.conversion.planner import plan_conversion
from shardkit.conversion.source import ModelSource
from shardkit.errors import ShardkitError
from shardkit.loader.load_plan import LoadPlan, create_load_plan
from shardkit.model.cache import count_cached_passes, get_sliding_windows
from shardkit.model.family_lookup import find_family
from shardkit.model.meta import MetaModel
from shardkit.plan.kv_cache import count_kv_cache_elements
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.planner import create_plan
from shardkit.plan.sharding_spec import ShardingPlan
from shardkit.shards.reader.resolver import find_shards
from shardkit.storage.base import Storage

# Every size up to one host's GPUs is listed. Larger ones are listed if they divide the heads.
_GPUS_PER_HOST = 8


@dataclass(frozen=True)
class TpEstimate:
    """The rank that needs the most memory at one TP size."""

    tp: int
    weight_bytes: int
    kv_cache_bytes: int
    total_bytes: int
    fits: bool | None
    """None if the GPU memory is unknown."""


def open_for_estimate(
    storage: Storage, *, subfolder: str | None, variant: str | None, trust_remote_code: bool
) -> ModelSource:
    """Open shards or a checkpoint without downloading any weights."""
    if subfolder is None and (shards := find_shards(storage, min)):
        return ModelSource.from_shards(shards.fetch([]), trust_remote_code=trust_remote_code)
    checkpoint = open_checkpoint(storage, subfolder)
    return ModelSource(checkpoint, variant=variant, trust_remote_code=trust_remote_code)


def plan_unsharded_load(
    source: ModelSource, target_dtype: str | None
) -> tuple[MetaModel, LoadPlan]:
    if source.reader:
        manifest = source.reader.manifest
        model = source.fetch_definition().build(target_dtype or manifest.dtype)
    else:
        plan = plan_conversion(
            source, 1, target_dtype=target_dtype, dry_run=True, keep_unused=False
        )
        manifest = plan.manifest
        model = replace(plan.model, dtype=manifest.dtype)
    return model, create_load_plan(model, manifest)


def estimate_tp_sizes(
    model: MetaModel,
    load_plan: LoadPlan,
    *,
    context_length: int,
    batch_size: int,
    gpu_memory_bytes: int | None,
) -> list[TpEstimate]:
    family = find_family(model.spec)
    can_generate = model.module.can_generate()
    sliding_windows = get_sliding_windows(model.module) if can_generate else {}
    cache_bytes_per_element = batch_size * dtypes.SIZES[load_plan.dtype] if can_generate else 0
    pass_count = count_cached_passes(model.module) if can_generate else 1
    estimates = []
    for plan in _create_candidate_plans(model.spec.align_to(load_plan.quantized)):
        cache_elements = count_kv_cache_elements(
            model.spec, family, plan, context_length=context_length, sliding_windows=sliding_windows
        )
        cache_bytes = [
            round(count * pass_count) * cache_bytes_per_element for count in cache_elements
        ]
        weight_bytes = load_plan.count_resharded_bytes(plan)
        largest = max(zip(weight_bytes, cache_bytes, strict=True), key=sum)
        fits = None if gpu_memory_bytes is None else sum(largest) <= gpu_memory_bytes
        estimates.append(TpEstimate(plan.tp, *largest, sum(largest), fits))
    return estimates


def _create_candidate_plans(model_spec: ModelSpec) -> list[ShardingPlan]:
    family = find_family(model_spec)
    plans = [create_plan(model_spec, family, 1)]
    head_count = min((heads.query for heads in plans[0].heads.values()), default=_GPUS_PER_HOST)
    for tp in range(2, head_count + 1):
        if tp <= _GPUS_PER_HOST or head_count % tp == 0:
            with suppress(ShardkitError):  # Some other dimension is too small for this size.
                plans.append(create_plan(model_spec, family, tp))
    return plans

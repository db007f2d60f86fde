"""The tensor-parallel load: plan, check, read, parallelize."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from shardkit import dtypes
from shardkit.distributed.communicator import Communicator
from shardkit.errors import wrap_errors
from shardkit.loader.checkpoint_check import check_ranks_agree
from shardkit.loader.load_plan import LoadPlan, create_load_plan
from shardkit.loader.memory_check import (
    check_memory,
    exceeds_page_cache,
    get_memory_requirements,
    suggest_tp_size,
)
from shardkit.loader.options import LoadOptions
from shardkit.loader.reload import Reloader
from shardkit.loader.startup import create_meta_model, init_distributed, open_storage_on_all_ranks
from shardkit.loader.transfer.arena import allocate_arena
from shardkit.loader.transfer.cpu import read_to_host
from shardkit.loader.transfer.cuda import transfer_to_gpu
from shardkit.loader.transfer.prefetch import Prefetcher
from shardkit.loader.weight_source import (
    RankWeights,
    fetch_model_source,
    format_convert_hint,
    open_rank_weights,
)
from shardkit.model.binding import bind_tensors, compute_buffers
from shardkit.model.family_lookup import find_family
from shardkit.model.meta import apply_checkpoint_settings
from shardkit.runtime.engine import ShardEngine
from shardkit.runtime.kernels.selection import KernelSelector
from shardkit.runtime.parallel.input_check import check_same_model
from shardkit.runtime.quantized.layers import install_quantized_layers
from shardkit.runtime.wrappers import install_wrappers
from shardkit.storage.registry import Location
from shardkit.utils.garbage_collection import disable_gc
from shardkit.utils.logger import logger


@disable_gc()
def load_model(location: Location, options: LoadOptions, prefetcher: Prefetcher) -> ShardEngine:
    """Call on every rank. `prefetcher` is stopped before this rank reads its weights."""
    communicator = init_distributed(options.group, options.device)
    rank = communicator.rank
    tp = communicator.size
    device = communicator.device
    storage = open_storage_on_all_ranks(location, options.revision, communicator)
    with ExitStack() as open_files:
        # Plan.
        with communicator.propagate_errors():
            target_dtype = dtypes.parse_target_dtype(options.dtype)
            source = fetch_model_source(
                storage,
                rank=rank,
                tp=tp,
                verify=options.verify,
                trust_remote_code=options.trust_remote_code,
            )
            if source.reader:
                open_files.enter_context(source.reader)
            weights = open_rank_weights(
                source, rank=rank, tp=tp, target_dtype=target_dtype, verify=options.verify
            )
            dtype = target_dtype or weights.manifest.dtype
            model = create_meta_model(source, options.model, dtype, device, weights.source_model)
            family = find_family(model.spec)
            apply_checkpoint_settings(model, source.directory)
            plan = create_load_plan(model, weights.manifest)
            memory = get_memory_requirements(plan, communicator, weights)

        # Check.
        check_ranks_agree(communicator, weights.identity, plan.dtype)
        if any(communicator.all_gather_object(model.is_user_model)):
            check_same_model(communicator, model.module)
        check_memory(
            communicator,
            memory,
            partial(suggest_tp_size, model.spec, plan),
            prefetched_bytes=prefetcher.count_downloaded_bytes(weights.parts),
        )
        bypass_page_cache = exceeds_page_cache(communicator, weights.parts)
        if weights.is_resharded and rank == 0:
            logger.info(format_convert_hint(source, storage.uri, plan.manifest, target_dtype))

        # Read and parallelize.
        with communicator.propagate_errors() as raise_if_cancelled:
            kernels = KernelSelector(options.kernel_inject, options.max_tokens)
            contiguous_groups = kernels.prepare(
                model, family, device, is_quantized=bool(plan.quantized)
            )
            compute_buffers(model.module, device)
            prefetcher.hand_over(weights.parts)
            tensors = _read_weights(
                plan,
                weights,
                communicator,
                contiguous_groups,
                options.verify,
                raise_if_cancelled,
                bypass_page_cache=bypass_page_cache,
            )
            install_quantized_layers(model.module, plan.quantized, model.tensor_dtypes, rank)
            bind_tensors(model.module, plan.stored_names, tensors)
            reloader = Reloader(model, plan, source, communicator)
            injection = install_wrappers(
                model,
                family,
                communicator,
                splits=plan.splits,
                head_assignments=plan.head_assignments,
                kernels=kernels,
            )
            reloader.record_installed_tensors()

    _log_execution_path(type(model.module).__name__, kernels.execution_path, communicator)
    return ShardEngine(
        model.module, getattr(torch, plan.dtype), communicator, injection, plan, reloader
    )


def _read_weights(
    plan: LoadPlan,
    weights: RankWeights,
    communicator: Communicator,
    contiguous_groups: Sequence[Sequence[str]],
    verify: bool,
    raise_if_cancelled: Callable[[], None],
    *,
    bypass_page_cache: bool,
) -> dict[str, torch.Tensor]:
    """Return this rank's tensors on its device, by the manifest's names."""
    device = communicator.device
    specs = plan.get_tensor_specs(communicator.rank)
    if device.type != "cuda":
        return read_to_host(weights.parts, specs, verify, raise_if_cancelled)
    groups = [[plan.stored_names[name] for name in group] for group in contiguous_groups]
    with wrap_errors(f"This rank's weights do not fit on {device}", torch.OutOfMemoryError):
        tensors = allocate_arena(specs, groups, device)
    transfer_to_gpu(
        weights.parts,
        tensors,
        device,
        verify,
        raise_if_cancelled,
        bypass_page_cache=bypass_page_cache,
    )
    return tensors


def _log_execution_path(model_name: str, path: str, communicator: Communicator) -> None:
    """Call on every rank. The first rank on each distinct path logs it."""
    paths = communicator.all_gather_object(path)
    if paths.index(path) == communicator.rank:
        scope = "" if len(set(paths)) == 1 else f" on rank {communicator.rank}"
        logger.info(f"Running {model_name} at TP {communicator.size}{scope} on {path}.")

"""Every change that shardkit makes to a loaded model's methods, in the order of installation."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch
from torch import nn

from shardkit.distributed.communicator import Communicator
from shardkit.model.meta import MetaModel
from shardkit.model.patching import Method, wrap_method
from shardkit.model.zero3_integration import mark_partitioned
from shardkit.plan.family import Family
from shardkit.plan.sharding_spec import HeadAssignment, Split
from shardkit.runtime.batching.generate_batch import install_continuous_batching
from shardkit.runtime.batching.step_graphs import wrap_forward_with_step_runner
from shardkit.runtime.decode.model_runner import install_model_runner
from shardkit.runtime.kernels.injection import KernelInjection
from shardkit.runtime.kernels.selection import KernelSelector
from shardkit.runtime.parallel.attention import (
    install_attention_weight_gathers,
    set_local_head_counts,
)
from shardkit.runtime.parallel.embedding_search import reject_embedding_search
from shardkit.runtime.parallel.guards import disable_full_model_methods, guard_zero3_model
from shardkit.runtime.parallel.layers import apply_tensor_parallel
from shardkit.runtime.parallel.mixers import configure_mixers
from shardkit.runtime.parallel.spmd import install_spmd_checks
from shardkit.runtime.quantized.layers import disable_quantized_saving


def install_wrappers(
    model: MetaModel,
    family: Family,
    communicator: Communicator,
    *,
    splits: Mapping[str, Split],
    head_assignments: Mapping[str, HeadAssignment],
    kernels: KernelSelector,
) -> KernelInjection | None:
    """Make a model of rank-local tensors compute the full model's result.

    Return the kernel injection, or None if the model uses no fused kernels. A later wrapper of a
    method runs outside an earlier one.
    """
    module = model.module
    # 1. Attention modules and recurrent mixers use this rank's heads.
    set_local_head_counts(module, model.spec, family, head_assignments, communicator.rank)
    configure_mixers(module, model.spec, family, splits, communicator)
    # 2. Sharded modules run their collectives.
    vocabulary_modules = apply_tensor_parallel(module, splits, communicator)
    install_attention_weight_gathers(module, model.spec, family, head_assignments, communicator)
    # 3. Decode steps replay CUDA graphs. A replay would skip any check that is installed earlier.
    runner = None
    if kernels.kernel_inject is not False:
        runner = install_model_runner(module, family, communicator)
    if hasattr(module, "generate_batch"):
        wrap_method(module, "forward", wrap_forward_with_step_runner)
    # 4. Calls compare their arguments across ranks before they reach a collective.
    install_spmd_checks(module, vocabulary_modules, communicator)
    # 5. The modules that were wrapped above cannot be copied, nor the model saved or resized.
    disable_full_model_methods(module, communicator.size)
    disable_quantized_saving(module)
    reject_embedding_search(module, communicator.size)
    # 6. Continuous batching uses packed attention, and a cache that the ranks size together.
    install_continuous_batching(module, communicator)
    # 7. The kernels snapshot each decoder layer, and treat any later change to it as the user's.
    injection = kernels.inject(module, model.spec, family, head_assignments, communicator)
    if runner and injection:
        runner.set_injection(injection)
    # 8. Both paths avoid cuDNN attention.
    if communicator.device.type == "cuda":
        _disable_cudnn_attention(module.base_model)
    return injection


def install_zero3_wrappers(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Enable transformers' ZeRO-3 handling, and reject copies and saves of partitioned weights."""
    mark_partitioned(model, settings)
    guard_zero3_model(model)


def _disable_cudnn_attention(model: nn.Module) -> None:
    """On recent GPUs torch prefers cuDNN attention, which builds a plan for each sequence length.
    In decoding that happens for every token, and costs several times as much as the token."""
    wrap_method(model, "forward", _wrap_without_cudnn_attention)


def _wrap_without_cudnn_attention(forward: Method) -> Method:
    backends = torch.backends.cuda

    @wraps(forward)
    def forward_without_cudnn(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not backends.cudnn_sdp_enabled():
            return forward(*args, **kwargs)
        backends.enable_cudnn_sdp(False)
        try:
            return forward(*args, **kwargs)
        finally:
            backends.enable_cudnn_sdp(True)

    return forward_without_cudnn

"""Finding the parameters of a vLLM model that a load left unset.

vLLM's own check skips quantized models, and the linear, embedding and expert layers of the others.
"""

from collections.abc import Collection, Iterator

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from shardkit.integrations.vllm.write_tracker import WriteTracker

_EXPERT_WEIGHT_SUFFIXES = ("_weight", "_qweight", "_weight_packed")


def iter_unset_parameters(
    model: torch.nn.Module, tracker: WriteTracker, loaded_names: Collection[str], *, is_draft: bool
) -> Iterator[str]:
    """Yield the unset parameters' names. `loaded_names` is what `model.load_weights` returned."""
    for module_name, module in model.named_modules():
        if is_draft and isinstance(module, VocabParallelEmbedding):
            continue  # vLLM replaces it with the target model's.
        if isinstance(module, StackedColumnParallelLinear):
            yield from (f"{module_name}.{shard}" for shard in module.pop_missing_shards())
        for name, parameter in module.named_parameters(module_name, recurse=False):
            written_count = tracker.count_written_elements(parameter)
            if written_count == parameter.numel() or _is_optional(module, name):
                continue
            is_skipped = written_count == 0 and name not in loaded_names
            if is_skipped or (written_count > 0 and _is_unpadded_expert_weight(module, name)):
                yield name


def _is_optional(module: torch.nn.Module, name: str) -> bool:
    """Return whether vLLM creates the parameter even for checkpoints that do not need it."""
    quant_method = getattr(module, "quant_method", None)
    if isinstance(quant_method, BaseKVCacheMethod):  # KV cache scales have defaults.
        return True
    if not isinstance(module, RoutedExperts):
        return name.endswith("input_scale_ub")  # It comes from the quantization config.
    if name.endswith(("w13_bias", "w2_bias")):  # GPTQ always has them.
        return not module.moe_config.has_bias
    # Weight-only NVFP4 ignores the input scales.
    return name.endswith("input_global_scale") and getattr(quant_method, "use_a16", False)


def _is_unpadded_expert_weight(module: torch.nn.Module, name: str) -> bool:
    """Return whether a complete load writes every element of the stacked experts' parameter."""
    if not isinstance(module, RoutedExperts) or not name.endswith(_EXPERT_WEIGHT_SUFFIXES):
        return False
    config = module.moe_config
    return (
        config.hidden_dim == config.hidden_dim_unpadded
        and config.intermediate_size_per_partition
        == config.intermediate_size_per_partition_unpadded
        and not config.tp_shard_with_padding
    )

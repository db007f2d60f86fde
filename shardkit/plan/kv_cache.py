"""The size of the KV cache that transformers keeps on one rank."""

from collections.abc import Mapping

from shardkit.plan.attention_block import Attention
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.sharding_spec import HeadAssignment, ShardingPlan


def count_kv_cache_elements(
    model_spec: ModelSpec,
    family: Family,
    plan: ShardingPlan,
    *,
    context_length: int,
    sliding_windows: Mapping[int, int],
) -> list[int]:
    """Return each rank's cached elements for one sequence. `sliding_windows` is by layer index."""
    counts = [0] * plan.tp
    for block, path in family.iter_blocks(model_spec):
        steps = path.split(".")
        if not isinstance(block, Attention) or "encoder" in steps:
            continue
        layer_index = next((int(step) for step in steps if step.isdigit()), 0)
        token_count = min(context_length, sliding_windows.get(layer_index, context_length))
        heads = plan.heads[block.get_output_weight_name(path)]
        replicated_width, kv_head_width = _get_cached_widths(model_spec, block, path, heads)
        compressed_count = _count_compressed_elements(model_spec, path, context_length)
        for rank, rank_heads in enumerate(heads.ranks):
            counts[rank] += compressed_count
            counts[rank] += token_count * (replicated_width + kv_head_width * len(rank_heads.kv))
    return counts


def _count_compressed_elements(model_spec: ModelSpec, path: str, context_length: int) -> int:
    """Return the elements that the indexers and compressors under `path` cache on every rank."""
    count = 0
    for name in model_spec.modules[path].children:
        if name in ("indexer", "compressor"):
            attributes = model_spec.modules[f"{path}.{name}"].attributes
            width = attributes.get("head_dim") or attributes["index_head_dim"]
            tokens_per_entry = attributes.get("compress_rate", attributes.get("compress_ratio", 1))
            count += context_length // tokens_per_entry * width
            count += _count_compressed_elements(model_spec, f"{path}.{name}", context_length)
    return count


def _get_cached_widths(
    model_spec: ModelSpec, block: Attention, path: str, heads: HeadAssignment
) -> tuple[int, int]:
    """Return the elements that a token adds on every rank, and for each of a rank's KV heads."""
    attributes = model_spec.modules[path].attributes
    if attributes.get("is_kv_shared_layer"):
        return 0, 0
    if latent_width := attributes.get("kv_lora_rank"):  # One latent vector serves all heads.
        return latent_width + attributes["qk_rope_head_dim"], 0
    kv_inputs = [
        name
        for name, layout in block.inputs.items()
        if layout == "kv" and f"{path}.{name}" in model_spec.modules
    ]
    if len(kv_inputs) == 2:  # Keys and values may differ in width.
        return 0, sum(
            model_spec.get_feature_counts(f"{path}.{name}")[0] for name in kv_inputs
        ) // heads.kv
    return 0, 2 * heads.size

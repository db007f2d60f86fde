"""The Gemma families. The fused kernels do not support their norms after attention and the MLP."""

from dataclasses import replace

from shardkit.plan.blocks import Embedding, Experts
from shardkit.plan.families.llama import GATED_MLP, GQA
from shardkit.plan.family import Declaration, Family
from shardkit.plan.model_spec import ModelSpec

# The last `num_kv_shared_layers` have neither projection, and `attention_k_eq_v` removes v_proj.
_SHARED_KV_ATTENTION = replace(GQA, optional_names=("k_proj", "v_proj"))
_PER_LAYER_EMBEDDING = Embedding("embed_tokens_per_layer", optional=True)

GEMMA2 = Family((GQA, GATED_MLP))
GEMMA4 = Family(
    (
        _SHARED_KV_ATTENTION,
        GATED_MLP,
        Experts("layers.*.experts", optional=True),
        _PER_LAYER_EMBEDDING,
    )
)


def create_gemma3n_family(model_spec: ModelSpec) -> Family:
    # Activation sparsity needs statistics of the whole intermediate axis, so such an MLP is
    # replicated.
    dense_mlps = [
        replace(GATED_MLP, path=f"layers.{index}.mlp")
        for index, sparsity in enumerate(model_spec.config["activation_sparsity_pattern"])
        if not sparsity
    ]
    return Family((_SHARED_KV_ATTENTION, *dense_mlps, _PER_LAYER_EMBEDDING))


FAMILIES: dict[str, Declaration] = {
    **dict.fromkeys(["gemma2", "gemma3_text"], GEMMA2),
    "gemma3n_text": create_gemma3n_family,
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], GEMMA4),
}

"""Families with DeepSeek's latent attention.

The low-rank projections, the KV cache and any sparse-attention indexer serve all heads, so they are
replicated. The indexer reads only replicated activations, so every rank selects the same tokens.
"""

from dataclasses import replace

from shardkit.plan.attention_block import Attention
from shardkit.plan.families.llama import EXPERTS, OPTIONAL_GATED_MLP, SHARED_EXPERTS
from shardkit.plan.family import Declaration, Family
from shardkit.plan.grouped_output import GroupedOutputAttention

LATENT_ATTENTION = Attention(
    "layers.*.self_attn",
    {"q_proj": "query", "q_b_proj": "query", "kv_b_proj": "query"},
    "o_proj",
    "v_head_dim",
    follows={"num_heads": "heads"},
    optional_names=("q_proj", "q_b_proj"),  # `q_lora_rank` selects one of them.
)
_MLP_BLOCKS = (OPTIONAL_GATED_MLP, EXPERTS, SHARED_EXPERTS)


def _create_latent_family(*extra_inputs: str, per_head: tuple[str, ...] = ()) -> Family:
    """Return DeepSeek-V3's family with more projections and tensors that are sharded by head."""
    attention = replace(
        LATENT_ATTENTION,
        inputs={**LATENT_ATTENTION.inputs, **dict.fromkeys(extra_inputs, "query")},
        per_head=dict.fromkeys(per_head, 0),
    )
    return Family((attention, *_MLP_BLOCKS))


DEEPSEEK_V4 = Family(
    (
        GroupedOutputAttention(
            "layers.*.self_attn",
            {"q_b_proj": "query", "o_a_proj": "query"},
            "o_b_proj",
            follows={"num_heads": "heads", "num_key_value_groups": "groups"},
            per_head={"sinks": 0},
            head_count="config.num_attention_heads",
            group_counts=("config.o_groups", "o_a_proj.n_groups"),
        ),
        *_MLP_BLOCKS,
    )
)

FAMILIES: dict[str, Declaration] = {
    **dict.fromkeys(
        ["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "mistral4", "youtu"], _create_latent_family()
    ),
    "axk2": _create_latent_family("q_gate_proj"),
    "dots3_note_text": _create_latent_family("g_proj"),
    "hy_v4": _create_latent_family("gate_proj", per_head=("sinks",)),
    "mistral_large4_text": _create_latent_family(
        per_head=("softmax_scaling.scale", "softmax_scaling.bias")
    ),
    "deepseek_v4": DEEPSEEK_V4,
}

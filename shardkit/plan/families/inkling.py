"""The Inkling family, whose attention has a depthwise convolution over each KV head."""

from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import BatchedExperts
from shardkit.plan.families.llama import EXPERTS, OPTIONAL_GATED_MLP, QKV
from shardkit.plan.family import Declaration, Family

INKLING = Family(
    (
        Attention(
            "layers.*.self_attn",
            QKV | {"r_proj": "query"},
            "o_proj",
            follows={
                "num_heads": "heads",
                "num_key_value_heads": "kv_heads",
                "num_key_value_groups": "groups",
            },
            per_kv_head={"k_sconv.conv1d.weight": 0, "v_sconv.conv1d.weight": 0},
        ),
        OPTIONAL_GATED_MLP,
        EXPERTS,
        BatchedExperts(
            "layers.*.mlp.shared_experts", ("up_proj", "gate_proj"), "down_proj", optional=True
        ),
    )
)

FAMILIES: dict[str, Declaration] = {"inkling_text": INKLING}

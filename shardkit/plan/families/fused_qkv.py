"""Families with one fused QKV projection, whose layout depends on the config."""

from shardkit.plan.attention_block import Attention, Layout, Quantity
from shardkit.plan.blocks import MLP
from shardkit.plan.family import Declaration, Family
from shardkit.plan.model_spec import ModelSpec


def create_falcon_family(model_spec: ModelSpec) -> Family:
    layout: Layout = "packed" if model_spec.config["multi_query"] else "query"
    follows: dict[str, Quantity] = {
        "num_heads": "heads",
        "num_kv_heads": "kv_heads",
        "num_key_value_groups": "groups",
    }
    attention = Attention(
        "h.*.self_attention",
        {"query_key_value": "grouped" if model_spec.config["new_decoder_architecture"] else layout},
        "dense",
        follows=follows,
        per_head_arguments={"alibi": -3, "attention_mask": -3}
        if model_spec.config["alibi"]
        else {},
    )
    return Family((attention, MLP("h.*.mlp", ("dense_h_to_4h",), "dense_4h_to_h")))


def create_gpt_bigcode_family(model_spec: ModelSpec) -> Family:
    attention = Attention(
        "h.*.attn",
        {"c_attn": "packed" if model_spec.config["multi_query"] else "query"},
        "c_proj",
        follows={"num_heads": "heads", "embed_dim": "width", "num_key_value_groups": "groups"},
    )
    return Family((attention, MLP("h.*.mlp", ("c_fc",), "c_proj")))


MPT = Family(
    (
        Attention(
            "blocks.*.attn",
            {"Wqkv": "packed"},
            "out_proj",
            follows={"n_heads": "heads"},
            per_head_arguments={"position_bias": 0},
        ),
        MLP("blocks.*.ffn", ("up_proj",), "down_proj"),
    )
)

FAMILIES: dict[str, Declaration] = {
    "falcon": create_falcon_family,
    "gpt_bigcode": create_gpt_bigcode_family,
    "mpt": MPT,
}

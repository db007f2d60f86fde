"""Llama-style families, both dense and mixture-of-experts."""

from dataclasses import replace

from shardkit.plan.attention_block import Attention, Layout
from shardkit.plan.blocks import MLP, BatchedExperts, Experts
from shardkit.plan.family import Declaration, DecoderLayerSpec, Family, KernelSpec
from shardkit.plan.model_spec import ModelSpec

QKV: dict[str, Layout] = {"q_proj": "query", "k_proj": "kv", "v_proj": "kv"}
GQA = Attention("layers.*.self_attn", QKV, "o_proj", follows={"num_key_value_groups": "groups"})
GATED_MLP = MLP("layers.*.mlp", ("up_proj", "gate_proj"), "down_proj")
OPTIONAL_GATED_MLP = replace(GATED_MLP, optional=True)
EXPERTS = Experts("layers.*.mlp.experts", optional=True)
SHARED_EXPERT = replace(OPTIONAL_GATED_MLP, path="layers.*.mlp.shared_expert")
SHARED_EXPERTS = replace(OPTIONAL_GATED_MLP, path="layers.*.mlp.shared_experts")
PACKED_MLP = replace(GATED_MLP, inputs=("gate_up_proj",), packed=True)
# OLMo 2 normalizes the queries and the keys before it splits them into heads.
CROSS_HEAD_NORM_GQA = replace(GQA, norms={"q_norm": "query", "k_norm": "kv"})
RMS_KERNELS = KernelSpec(
    "layers.*",
    "input_layernorm",
    "post_attention_layernorm",
    lambda config, layer: DecoderLayerSpec(config.hidden_act, "rms", layer.self_attn.scaling),
)

LLAMA = Family((GQA, GATED_MLP), RMS_KERNELS)

QWEN3 = Family(
    (GQA, GATED_MLP),
    replace(
        RMS_KERNELS,
        create_layer_spec=lambda config, layer: replace(
            RMS_KERNELS.create_layer_spec(config, layer),
            head_norms=(layer.self_attn.q_norm, layer.self_attn.k_norm),
        ),
    ),
)

PHI = Family(
    (replace(GQA, output="dense"), MLP("layers.*.mlp", ("fc1",), "fc2")),
    KernelSpec(
        "layers.*",
        "input_layernorm",
        "input_layernorm",
        lambda config, _: DecoderLayerSpec(
            config.hidden_act,
            order="parallel",
            unsupported_reason="qk_layernorm" if config.qk_layernorm else None,
        ),
    ),
)

PHI3 = Family(
    (
        replace(
            GQA,
            inputs={"qkv_proj": "packed"},
            follows={
                "num_key_value_groups": "groups",
                "num_key_value_heads": "kv_heads",
                "config.num_attention_heads": "heads",
            },
        ),
        PACKED_MLP,
    ),
    RMS_KERNELS,
)

OLMO2 = Family((CROSS_HEAD_NORM_GQA, GATED_MLP))
OLMOE = Family((CROSS_HEAD_NORM_GQA, replace(EXPERTS, optional=False)))

LLAMA4 = Family(
    (
        replace(
            GQA,
            follows={
                "num_key_value_groups": "groups",
                "num_key_value_heads": "kv_heads",
                "num_attention_heads": "heads",
            },
        ),
        replace(OPTIONAL_GATED_MLP, path="layers.*.feed_forward"),
        replace(OPTIONAL_GATED_MLP, path="layers.*.feed_forward.shared_expert"),
        BatchedExperts(
            "layers.*.feed_forward.experts",
            ("gate_up_proj",),
            "down_proj",
            packed=True,
            transposed=True,
            optional=True,
        ),
    )
)

MINICPM5_MOE = Family(
    (
        replace(GQA, inputs={"q_gate_proj": "query", "k_proj": "kv", "v_proj": "kv"}),
        OPTIONAL_GATED_MLP,
        EXPERTS,
        SHARED_EXPERTS,
    )
)


def create_cohere_family(model_spec: ModelSpec) -> Family:
    if not model_spec.config["use_qk_norm"]:
        return Family((GQA, GATED_MLP))
    # Each head is normalized separately, with a weight of its own.
    attention = replace(GQA, per_head={"q_norm.weight": 0}, per_kv_head={"k_norm.weight": 0})
    return Family((attention, GATED_MLP))


def create_minimax_m3_family(model_spec: ModelSpec) -> Family:
    """Each indexer head selects the tokens of one KV head, so it is on that head's ranks."""
    index_head_count = model_spec.config["index_n_heads"]
    kv_head_count = model_spec.config["num_key_value_heads"]
    if index_head_count != kv_head_count:
        raise model_spec.create_mismatch_error(
            f"index_n_heads={index_head_count} differs from num_key_value_heads={kv_head_count}. "
            "Check both in config.json"
        )
    attention = replace(
        GQA,
        follows={"num_key_value_groups": "groups", "indexer.num_heads": "kv_heads"},
        per_kv_head={"indexer.q_proj.weight": 0},
        optional_names=("indexer.num_heads", "indexer.q_proj.weight"),
    )
    mlp = replace(PACKED_MLP, optional=True)
    return Family((attention, mlp, EXPERTS, replace(mlp, path=SHARED_EXPERTS.path)))


FAMILIES: dict[str, Declaration] = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": QWEN3,
    "phi": PHI,
    "phi3": PHI3,
    "mixtral": Family((GQA, replace(EXPERTS, optional=False))),
    "qwen2_moe": Family((GQA, OPTIONAL_GATED_MLP, EXPERTS, SHARED_EXPERT)),
    "qwen3_moe": Family((GQA, OPTIONAL_GATED_MLP, EXPERTS)),
    "gpt_oss": Family((replace(GQA, per_head={"sinks": 0}), replace(EXPERTS, optional=False))),
    "cohere": create_cohere_family,
    "flint": Family(
        (replace(GQA, per_head={"sinks": 0}), OPTIONAL_GATED_MLP, EXPERTS, SHARED_EXPERT)
    ),
    "hunyuan_v1_dense": Family((GQA, GATED_MLP)),
    "llama4_text": LLAMA4,
    "minicpm5_moe": MINICPM5_MOE,
    "minimax_m3_vl_text": create_minimax_m3_family,
    "phi4_multimodal": Family(PHI3.blocks),
    **dict.fromkeys(["olmo2", "olmo3"], OLMO2),
    **dict.fromkeys(["olmoe", "flex_olmo", "minimax_m2"], OLMOE),
}

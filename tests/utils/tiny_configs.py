"""Builds a tiny causal LM of any type by overriding the sizes that its config defines."""

import copy
import dataclasses

import transformers

from tests.utils import tiny_overrides_attention, tiny_overrides_mixers
from tests.utils.models import BASE_CONFIG, randomize_weights

TINY_SIZES = BASE_CONFIG | {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "eos_token_id": 2,
    "sliding_window": 6,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "n_shared_experts"], 1),
    **dict.fromkeys(
        [
            "moe_intermediate_size",
            "shared_expert_intermediate_size",
            "shared_experts_intermediate_size",
            "shared_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "dense_intermediate_size",
            "prefix_dense_intermediate_size",
            "intermediate_size_mlp",
            "ffn_hidden_size",
            "expert_ffn_hidden_size",
        ],
        48,
    ),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    "mamba_n_heads": 8,
    "mamba_chunk_size": 8,
    "vocab_size_per_layer_input": BASE_CONFIG["vocab_size"],
    "hidden_size_per_layer_input": 16,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 24,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "head_dim": 8,
}
HYBRID_LAYER_TYPES = ["linear_attention", "full_attention"]
# The default configs of these types have no attention layer, unlike any real checkpoint.
FULL_SIZE_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": HYBRID_LAYER_TYPES * 2},
}
CONFIG_OVERRIDES = FULL_SIZE_OVERRIDES | {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "glm4_moe": {"use_qk_norm": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def create_tiny_config(model_type, **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(config_class)}
    fields |= set(config_class.attribute_map)
    sizes = TINY_SIZES | (LATENT_ATTENTION if "kv_lora_rank" in fields else {})
    settings = {name: value for name, value in sizes.items() if name in fields}
    for overrides_by_type in (
        CONFIG_OVERRIDES,
        tiny_overrides_attention.CONFIG_OVERRIDES,
        tiny_overrides_mixers.CONFIG_OVERRIDES,
    ):
        settings |= overrides_by_type.get(model_type, {})
    # Some config classes modify their arguments.
    return config_class(**copy.deepcopy(settings | overrides))


def build_tiny_model(model_type):
    config = create_tiny_config(model_type)
    return randomize_weights(transformers.AutoModelForCausalLM.from_config(config))

"""Tiny config overrides for the hybrids of attention and recurrent mixers.

With two groups, each rank has whole groups at TP 2, and two ranks share one at TP 3.
"""

LAYER_TYPES = {"layer_types": ["linear_attention", "full_attention"] * 2}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 24}
QWEN4 = DELTA_NET | {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
    "hc_lowrank": 8,
}
NGRAM_EMBEDDING = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 2}

CONFIG_OVERRIDES = {
    "qwen3_next": DELTA_NET,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
    "lara_mini": DELTA_NET,
    "olmo_hybrid": DELTA_NET,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | NGRAM_EMBEDDING,
    "qwen4_exp_text": QWEN4 | NGRAM_EMBEDDING,
    "kimi_linear": LAYER_TYPES | {"linear_num_heads": 4, "linear_head_dim": 16},
    "bailing_hybrid": LAYER_TYPES,
    "nemotron_h": {
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 8,
        "use_bias": True,
    },
    "falcon_h1": {
        "mamba_d_ssm": 128,
        "mamba_n_groups": 2,
        "mamba_rms_norm": True,
        "ssm_multipliers": [0.5, 1.5, 0.75, 1.25, 2.0],
    },
}

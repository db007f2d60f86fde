"""The tiny config settings that enable each attention variant on short prompts."""

from tests.utils.models import BART

# The indexer must select fewer tokens than a prompt has.
_INDEXER = {"index_topk": 4, "index_n_heads": 8, "index_head_dim": 16}
_SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
_SHARED_KV = {"layer_types": _SLIDING_AND_FULL * 2, "num_kv_shared_layers": 2}
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

CONFIG_OVERRIDES = {
    "axk2": _INDEXER,
    "cohere": {"use_qk_norm": True},
    "deepseek_v32": _INDEXER,
    "deepseek_v4": _INDEXER
    | {
        "index_topk": 2,
        "num_key_value_heads": 1,
        "q_lora_rank": 32,
        "o_groups": 4,
        "o_lora_rank": 12,
        "partial_rotary_factor": 0.5,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    },
    "dots3_note_text": _INDEXER
    | {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 24,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 12,
    },
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV
    | {"attention_k_eq_v": True, "use_double_wide_mlp": True, "enable_moe_block": True},
    "gemma4_unified_text": _SHARED_KV | {"attention_k_eq_v": True},
    "glm_moe_dsa": _INDEXER | {"indexer_types": ["full", "shared"] * 2},
    "hy_v4": _INDEXER,
    "inkling_text": {
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "mlp_layer_types": ["dense", "sparse"] * 2,
        "swa_num_attention_heads": 8,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 16,
        "sliding_window_size": 6,
        "rel_extent": 8,
        "d_rel": 4,
        "n_shared_experts": 2,
    },
    "kolibri1_1": {"index_num_heads": 2},
    "llama4_text": {"interleave_moe_layer_step": 2, "attention_chunk_size": 6, "floor_scale": 4},
    "marian": BART | {"decoder_attention_heads": 4, "decoder_vocab_size": None},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse"] * 2,
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
    "phi4_multimodal": {
        "original_max_position_embeddings": 256,
        "vision_config": _ENCODER | {"num_hidden_layers": 2},
        "audio_config": _ENCODER
        | {
            "num_blocks": 1,
            "ext_pw_out_channel": 16,
            "depthwise_separable_out_channel": 16,
            "nemo_conv_channels": 16,
        },
    },
    # Its initializer zeroes the pad token's embedding in the reference model only.
    "youtu": {"pad_token_id": None},
}

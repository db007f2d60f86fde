"""Tiny real transformers models, in which every weight, bias and norm affects the logits."""

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
)

BASE_CONFIG = {
    "vocab_size": 211,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 168,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GPT_NEO = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 5}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GQA = {"num_key_value_heads": 2}
OPT = {"ffn_dim": 168}
# name: (model type, config)
MODELS = {
    "llama": ("llama", {}),
    "llama-gqa-tied": (
        "llama",
        {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True},
    ),
    "llama-mqa-biased": (
        "llama",
        {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True, "head_dim": 16},
    ),
    "llama-scaled-rope": ("llama", {"num_key_value_heads": 2, "rope_parameters": LLAMA3_ROPE}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled-by-layer": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu", "n_inner": 120},
    ),
    "gpt_neo": ("gpt_neo", GPT_NEO),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox-fast-gelu": ("gpt_neox", {"hidden_act": "gelu_fast", "attention_bias": False}),
    "gpt_neox-sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "bloom": ("bloom", {"num_attention_heads": 6}),
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 48}),
    "opt-gelu": ("opt", OPT | {"activation_function": "gelu", "enable_bias": False}),
    "gptj": ("gptj", {"rotary_dim": 16}),
    "mistral": ("mistral", GQA | {"sliding_window": 5}),
    "qwen2": ("qwen2", GQA),
    "qwen3": ("qwen3", GQA | {"head_dim": 160}),
    "phi": ("phi", GQA),
    "phi3": ("phi3", GQA | {"original_max_position_embeddings": 256}),
}
KERNEL_MODELS = list(MODELS)
GEMMA = GQA | {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 16}
EXPERTS = GQA | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "first_k_dense_replace": 1,
}
T5 = {"d_kv": 16, "d_ff": 168, "num_decoder_layers": 2, "decoder_start_token_id": 0}
MODELS |= {
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "phi-head-norms": ("phi", {"qk_layernorm": True}),
    "falcon-7b": ("falcon", {"multi_query": True}),
    "falcon-40b": (
        "falcon",
        {"new_decoder_architecture": True, "num_attention_heads": 8, "num_kv_heads": 2},
    ),
    "falcon-rw": (
        "falcon",
        {"multi_query": False, "alibi": True, "bias": True, "parallel_attn": False},
    ),
    "gpt_bigcode": ("gpt_bigcode", {}),
    "gpt_bigcode-mha": ("gpt_bigcode", {"multi_query": False}),
    "mpt": ("mpt", {"num_attention_heads": 6, "use_cache": True}),
    "mixtral": ("mixtral", GQA | {"num_local_experts": 12}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 56}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "deepseek_v3": ("deepseek_v3", LATENT_ATTENTION),
    "deepseek_v3-no-q-lora": (
        "deepseek_v3",
        LATENT_ATTENTION | {"q_lora_rank": None, "n_shared_experts": 0},
    ),
    "gpt_oss": ("gpt_oss", GQA | {"num_local_experts": 6, "head_dim": 16, "sliding_window": 5}),
    "t5": ("t5", T5),
    "flan-t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bert": ("bert", {}),
}
BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 6,
    "encoder_ffn_dim": 168,
    "decoder_ffn_dim": 120,
    "decoder_start_token_id": 1,
    "forced_eos_token_id": None,
}
WHISPER = BART | {
    "num_mel_bins": 8,
    "max_source_positions": 16,
    "max_target_positions": 32,
    "begin_suppress_tokens": None,
}
BERT_RELATIVES = [
    "camembert",
    "data2vec-text",
    "electra",
    "ernie",
    "megatron-bert",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
]
BART_RELATIVES = [
    "blenderbot",
    "blenderbot-small",
    "m2m_100",
    "mbart",
    "pegasus",
    "plbart",
]
T5_RELATIVES = ["mt5", "umt5"]
MISTRAL_LARGE4 = {
    **{name: value for name, value in LATENT_ATTENTION.items() if name != "q_lora_rank"},
    "head_dim": 8,
    "index_topk": 4,
    "index_n_heads": 8,
    "index_head_dim": 16,
}
# Types whose blocks another entry of MODELS already tests.
RELATED_MODELS = {
    **{name: (name, {}) for name in BERT_RELATIVES},
    **{name: (name, BART) for name in BART_RELATIVES},
    **{name: (name, T5) for name in T5_RELATIVES},
    "mistral4": ("mistral4", LATENT_ATTENTION),
    "mistral_large4_text": ("mistral_large4_text", MISTRAL_LARGE4),
}
MODELS |= RELATED_MODELS | {
    "roberta": ("roberta", {}),
    "bart": ("bart", BART),
    "whisper": ("whisper", WHISPER),  # Only the decoder, unless `auto_class` is given.
}
AUTO_CLASSES = {
    **dict.fromkeys(["bert", "roberta", *BERT_RELATIVES], AutoModelForMaskedLM),
    **dict.fromkeys(["t5", "bart", *T5_RELATIVES, *BART_RELATIVES], AutoModelForSeq2SeqLM),
    "mistral4": AutoModelForImageTextToText,
    "mistral_large4_text": AutoModel,
}


def randomize_weights(model):
    torch.manual_seed(0)
    hidden_size = model.config.get_text_config().hidden_size
    for name, parameter in sorted(model.named_parameters()):
        if parameter.ndim > 1:
            parameter.data.normal_(0, hidden_size**-0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.25)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.25)
    return model.eval().requires_grad_(False)


def build_model(name, auto_class=None, **config_overrides):
    model_type, settings = MODELS[name]
    auto_class = auto_class or AUTO_CLASSES.get(model_type, AutoModelForCausalLM)
    return randomize_weights(
        auto_class.from_config(
            AutoConfig.for_model(model_type, **BASE_CONFIG | settings | config_overrides)
        )
    )


def load_reference_model(source, dtype=torch.float32):
    architecture = AutoConfig.from_pretrained(source).architectures[0]
    # By default, a model that loads onto a GPU downloads kernels from the Hub.
    model_class = getattr(transformers, architecture)
    return model_class.from_pretrained(source, dtype=dtype, use_kernels=False)


def get_meta_context(style):
    if style == "accelerate":
        from accelerate import init_empty_weights

        return init_empty_weights()
    if style == "deepspeed":
        from deepspeed import OnDevice

        return OnDevice(dtype=torch.float16, device="meta")
    return torch.device("meta")


def build_meta_models_in_all_dtypes(source):
    """Return a meta model for each combination of meta context, initial dtype and later cast."""

    def build_meta_model(style, dtype, cast_dtype):
        with get_meta_context(style):
            config = AutoConfig.from_pretrained(source)
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        return model.to(getattr(torch, cast_dtype)) if cast_dtype else model

    dtypes = ["float32", "bfloat16", "float16"]
    return {
        f"{style}, {initial_dtype}, {cast_dtype}": build_meta_model(
            style, initial_dtype, cast_dtype
        )
        for style in ("torch", "accelerate")
        for initial_dtype in dtypes
        for cast_dtype in [None, *dtypes]
    }


def make_prompts(lengths, device="cpu", vocab_size=BASE_CONFIG["vocab_size"]):
    """Return a left-padded batch of random token ids below `vocab_size`."""
    generator = torch.Generator().manual_seed(sum(lengths))
    ids = torch.randint(2, vocab_size, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def compute_logit_error(logits, reference):
    """Return the relative L2 error after subtracting each row's mean, which softmax ignores."""
    logits, reference = (rows.double() for rows in (logits, reference))
    logits, reference = (rows - rows.mean(-1, keepdim=True) for rows in (logits, reference))
    return ((logits - reference).norm() / reference.norm()).item()

"""The configs and TP sizes for which vLLM 0.36 expects the tensors that `layout.py` plans."""

import json
from collections.abc import Mapping
from typing import Any

from shardkit.errors import ShardkitError

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_VOCABULARY_ALIGNMENT = 64

# The only supported value of each config field. None matches any falsy value.
_REQUIRED_FIELDS: dict[str, object] = {
    "hidden_act": "silu",
    "is_causal": True,
    "compression_config": None,
    "per_layer_config": None,
    "kv_lora_rank": None,
}
# vLLM builds Llama and Qwen2 from transformers' modules. It has its own Mistral and Qwen3
# implementations, in which these fields produce different tensors than in transformers.
_REQUIRED_FIELDS_BY_MODEL_TYPE: dict[str, dict[str, object]] = {
    "mistral": dict.fromkeys(
        ["attention_bias", "bias", "qkv_bias", "mlp_bias", "ada_rms_norm_t_cond"]
    ),
    "qwen3": {"attention_bias": None, "qk_norm": True},
}
_UNSUPPORTED_ADVICE = "Run `shardkit convert`, then `vllm serve SHARDS --load-format shardkit`."


def get_padded_vocabulary_size(size: int) -> int:
    return size + -size % _VOCABULARY_ALIGNMENT


def check_family(config: Mapping[str, Any]) -> None:
    """Check the model type and class. `config` can be the raw fields of a config.json that
    transformers could only load by running remote code."""
    model_type = str(config.get("model_type"))
    if model_type not in _ARCHITECTURES:
        raise ShardkitError(
            f"Cannot export the model family {model_type!r} for vLLM, only "
            f"{', '.join(_ARCHITECTURES)}. {_UNSUPPORTED_ADVICE}"
        )
    if config.get("auto_map"):
        raise ShardkitError(
            "config.json refers to remote code (auto_map), and export supports only "
            f"transformers' own {_ARCHITECTURES[model_type]}. To use that class, remove auto_map."
        )
    _check_field(config, "architectures", [_ARCHITECTURES[model_type]], allow_unset=True)


def check_config(config: Mapping[str, Any], tp: int) -> None:
    """Check the config fields and the TP size. `config` must include transformers' defaults."""
    check_family(config)
    for name, expected in (
        _REQUIRED_FIELDS | _REQUIRED_FIELDS_BY_MODEL_TYPE.get(config["model_type"], {})
    ).items():
        _check_field(config, name, expected, allow_unset=not expected)
    if dimension := _find_indivisible_dimension(config, tp):
        candidates = range(1, config["num_attention_heads"] + 1)
        sizes = [size for size in candidates if not _find_indivisible_dimension(config, size)]
        raise ShardkitError(
            f"vLLM cannot split {dimension} over {tp!r} ranks. "
            f"Use a TP size that it allows: {', '.join(map(str, sizes))}."
        )


def _check_field(
    config: Mapping[str, Any], name: str, expected: object, *, allow_unset: bool
) -> None:
    value = config.get(name, expected)
    if value != expected and (value or not allow_unset):
        supported = json.dumps(expected) if expected else "it unset"
        raise ShardkitError(
            f"config.json has {name} = {json.dumps(value)[:200]}, but a {config['model_type']} "
            f"model can be exported for vLLM only with {supported}. "
            f"{_UNSUPPORTED_ADVICE}"
        )


def _find_indivisible_dimension(config: Mapping[str, Any], tp: int) -> str | None:
    """Describe a dimension that `tp` does not divide. vLLM requires equal shapes on all ranks."""
    head_count = config["num_attention_heads"]
    kv_head_count = config["num_key_value_heads"]
    mlp_width = config["intermediate_size"]
    vocabulary_size = config["vocab_size"]
    if not isinstance(tp, int) or tp < 1 or head_count % tp:
        return f"{head_count} attention heads"
    if kv_head_count % tp and tp % kv_head_count:
        return f"{kv_head_count} KV heads"
    if mlp_width % tp:
        return f"an MLP of width {mlp_width}"
    if (padded_size := get_padded_vocabulary_size(vocabulary_size)) % tp:
        return f"a vocabulary of {vocabulary_size}, padded to {padded_size},"
    return None

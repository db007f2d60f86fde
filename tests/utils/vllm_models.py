"""Tiny checkpoints with sizes that vLLM's CPU backend accepts."""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import transformers

from tests.utils.files import edit_config, edit_weights
from tests.utils.models import randomize_weights
from tests.utils.quantized_checkpoints import (
    PROJECTIONS,
    STACKED_EXPERTS,
    Case,
    save_quantized_checkpoint,
)
from tests.utils.quantized_formats import FORMATS, quantize_fp8
from tests.utils.tiny_configs import create_tiny_config
from tests.utils.tiny_multimodal import build_multimodal_model

# vLLM cannot build the other types that it shares with shardkit: on a CPU, or from a config that
# has only transformers' own fields.
TEXT_TYPES = """
    apertus arcee axk1 beam bloom cohere cohere2 cohere2_moe cwm deepseek_v2 deepseek_v3 dots1
    ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 flex_olmo gemma gemma2 gemma3_text
    gemma3n_text gemma4_text glm glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hrm_text hunyuan_v1_dense
    hunyuan_v1_moe hyperclovax internlm3 iquestcoder jais2 kolibri1 lfm2_moe lfm3 llama llama4_text
    mellum minicpm3 ministral3 mistral mixtral nemotron nemotron_h olmo olmo2 olmo3 olmoe opt phi
    phi3 qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3
    starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905
MULTIMODAL_TYPES = ["gemma3", "gemma4", "idefics3", "mistral3", "qwen2_audio", "qwen3_5", "whisper"]
SIZES = {"num_attention_heads": 4, "head_dim": 32, "intermediate_size": 128}
EXPERT_SIZES = [
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "intermediate_size_mlp",
]

_WIDE = {"hidden_size": 256, "intermediate_size": 512}
_WIDE_HEADS = _WIDE | {"num_key_value_heads": 2, "head_dim": 128}
_WIDE_LATENT_ATTENTION = {
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"], 128),
    "qk_rope_head_dim": 64,
}
_WIDE_EXPERTS = {"moe_intermediate_size": 256}
_ROUTERS = ["lm_head", "re:.*mlp.gate$"]
# format: the fields that published configs have and that vLLM requires
_FORMAT_CONFIGS = {
    "awq": {"zero_point": True},
    "ct-fp8-block": {"ignore": _ROUTERS},
    "ct-w4a16": {"ignore": _ROUTERS},
    "fp8": {"weight_block_size": [128, 128], "modules_to_not_convert": ["model.layers.1.mlp.gate"]},
    "gptq": {"sym": True},
}
QUANTIZED_CASES = {
    f"{model}-{name}": Case(model, {PROJECTIONS: name}, sizes, _FORMAT_CONFIGS.get(name, {}))
    for model, sizes, names in [
        ("qwen3", _WIDE_HEADS, [*_FORMAT_CONFIGS, "ct-fp8-tensor", "ct-w4a16-asymmetric"]),
        ("qwen3_moe", _WIDE_HEADS | _WIDE_EXPERTS, ["awq", "ct-w4a16", "fp8", "gptq"]),
        ("deepseek_v3", _WIDE | _WIDE_EXPERTS | _WIDE_LATENT_ATTENTION, ["fp8"]),
    ]
    for name in names
} | {"gpt_oss-mxfp4": Case("gpt_oss", {STACKED_EXPERTS: "mxfp4"}, _WIDE_HEADS)}
# vLLM's kernels need the published block size.
_FP8_FORMAT = replace(FORMATS["fp8"], quantize=partial(quantize_fp8, block=(128, 128)))


def build_text_model(model_type, **overrides):
    fields = create_tiny_config(model_type).to_dict()
    sizes = {name: 64 for name in EXPERT_SIZES if isinstance(fields.get(name), int)}
    sizes |= {
        name: size
        for name, size in SIZES.items()
        if isinstance(fields.get(name), int) and "kv_lora_rank" not in fields
    }
    config = create_tiny_config(model_type, **sizes | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return randomize_weights(model).to(torch.bfloat16)


def write_checkpoint(directory, name, **overrides):
    """`name` is a model type or a key of `QUANTIZED_CASES`."""
    model_type = name
    if case := QUANTIZED_CASES.get(name):
        model_type = case.model
        with mock.patch.dict(FORMATS, fp8=_FP8_FORMAT):
            source = save_quantized_checkpoint(
                replace(case, sizes=case.sizes | overrides), directory.parent
            )
        source.directory.rename(directory)
    elif name in MULTIMODAL_TYPES:
        build_multimodal_model(name).to(torch.bfloat16).save_pretrained(directory)
    else:
        build_text_model(name, **overrides).save_pretrained(directory)
    # vLLM expects the config fields and keys of the published checkpoints.
    if model_type in ("axk1", "deepseek_v3", "dots1"):
        edit_config(directory, topk_method="noaux_tc")
    if model_type == "gemma3":
        edit_weights(directory, _nest_vision_keys)


def _nest_vision_keys(weights):
    return {
        key.replace("vision_tower.", "vision_tower.vision_model."): tensor
        for key, tensor in weights.items()
    }

"""Tiny quantized checkpoints, each with a plain checkpoint of the values that it represents."""

import atexit
import functools
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.utils.files import edit_config
from tests.utils.models import MODELS, build_model, randomize_weights
from tests.utils.quantized_formats import FORMATS
from tests.utils.tiny_configs import create_tiny_config
from tests.utils.tiny_multimodal import build_multimodal_model

PROJECTIONS = r"\.\d+\..*(_proj\w*|\.w[123]|\.c_attn|\.c_fc|dense\w*|query_key_value)\.weight$"
STACKED_EXPERTS = r"experts\.(gate_up|down)_proj$"
# compressed-tensors and MXFP4 need whole groups.
SIZES = {"intermediate_size": 160}
EXPERT_SIZES = SIZES | {"moe_intermediate_size": 64}


@dataclass(frozen=True)
class Case:
    model: str
    formats: dict[str, str]
    """The format of the keys that match each pattern. The first match applies."""
    sizes: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    """Changes to the `quantization_config` of the last format."""


def get_config_group(format_name, *targets):
    config = FORMATS[format_name].config
    return config["config_groups"]["group_0"] | {"targets": targets, "format": config["format"]}


# Heads of 12 features put the ranks' boundaries inside groups and inside packed words.
_NARROW_HEADS = SIZES | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 12}
CASES = {
    name: Case("llama-mqa-biased", {PROJECTIONS: name}, _NARROW_HEADS)
    for name in FORMATS.keys() - {"mxfp4"}
}
CASES = dict(sorted(CASES.items())) | {
    "gpt-oss": Case("gpt_oss", {STACKED_EXPERTS: "mxfp4"}, SIZES),
    # The gate and up projections each end in a partial block.
    "qwen3-moe-fp8": Case("qwen3_moe", {PROJECTIONS: "fp8"}),
    "qwen3-moe-nvfp4": Case("qwen3_moe", {PROJECTIONS: "ct-nvfp4"}, EXPERT_SIZES),
    "mixtral-desc-act": Case("mixtral", {PROJECTIONS: "gptq-desc-act"}, {"num_local_experts": 3}),
    "mixtral-down-only": Case("mixtral", {r"\.w2\.": "fp8-tensor"}, {"num_local_experts": 3}),
    "deepseek-v3": Case(
        "deepseek_v3",
        {PROJECTIONS: "fp8"},
        config={"fmt": "e4m3", "modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate"]},
    ),
    "deepseek-v3-awq": Case("deepseek_v3", {PROJECTIONS: "awq"}),
    "deepseek-v4": Case(
        "deepseek_v4",
        {
            r"\.experts\.\d+\.w": "fp4",
            r"attn\.(wq_[ab]|wkv|wo_[ab])\.weight|shared_experts\.w": "fp8-e8m0",
        },
        EXPERT_SIZES,
    ),
    "llama4": Case("llama4_text", {f"{PROJECTIONS}|{STACKED_EXPERTS}": "ct-w8a8"}),
    "qwen3-vl-moe": Case(
        "qwen3_vl_moe", {rf"language_model.*{PROJECTIONS}|{STACKED_EXPERTS}": "fp8"}
    ),
    "qwen3.5-moe": Case("qwen3_5_moe", {rf"language_model.*{PROJECTIONS}": "fp8"}),
    "llava": Case(
        "llava",
        {f"(?<!lm_head){PROJECTIONS}": "ct-w8a16"},
        config={"ignore": ["language_model.lm_head", r"re:model\.language_model\.norm"]},
    ),
    "phi3-fused": Case("phi3", {PROJECTIONS: "fp8"}),
    # transformers divides these fused matrices into separate projections.
    "hrm-divided": Case("hrm_text", {PROJECTIONS: "ct-w8a16"}),
    "hrm-divided-fp8": Case("hrm_text", {PROJECTIONS: "fp8-tensor"}),
    "bloom-fused": Case("bloom", {PROJECTIONS: "awq"}),
    "gpt2-gptq": Case("gpt2", {PROJECTIONS: "gptq"}),
    "gpt2-ct": Case("gpt2", {PROJECTIONS: "ct-w4a16"}),
    "padded-words": Case("llama", {PROJECTIONS: "ct-w8a16"}, {"intermediate_size": 101}),
    "quantized-vocabulary": Case("llama", {"lm_head|embed_tokens": "ct-w4a16-asymmetric"}),
    # The shapes alone fit either group: 8 bits per channel is 4 bits with twice the inputs.
    "ct-mixed": Case(
        "llama",
        {"down_proj": "ct-w8a16", "q_proj": "ct-fp8-block", "[ug].*_proj": "ct-w4a16"},
        SIZES,
        {
            "format": "mixed-precision",
            "config_groups": {
                "default": get_config_group("ct-w4a16", "Linear"),
                "down": get_config_group("ct-w8a16", "re:.*down_proj"),
                "query": get_config_group(
                    "ct-fp8-block", *(f"model.layers.{index}.self_attn.q_proj" for index in (0, 1))
                ),
            },
        },
    ),
    "gptq-dynamic": Case(
        "llama",
        {"down_proj": "gptq-channel", "mlp": "gptq"},
        config={"dynamic": {"-:.*attn": {}, "+:.*down_proj": {"bits": 8, "group_size": -1}}},
    ),
}


@dataclass(frozen=True)
class QuantizedSource:
    directory: Path
    reference: Path
    """A plain float32 checkpoint with the same values."""


def build_case_model(case):
    if case.model in MODELS:
        return build_model(case.model, **case.sizes)
    if case.model in ("llava", "qwen3_vl_moe", "qwen3_5_moe"):
        return build_multimodal_model(case.model)
    config = create_tiny_config(case.model, **case.sizes)
    return randomize_weights(AutoModelForCausalLM.from_config(config))


def quantize_tensor(key, weight, quantized_format, model_type):
    """Return the tensors that replace `weight` by key, as the published checkpoints of
    `model_type` lay them out, and their values."""
    method = quantized_format.config["quant_method"]
    is_transposed = (model_type, method) in (("gpt2", "gptq"), ("gpt_oss", "mxfp4"))
    if weight.ndim == 2:
        tensors, values = quantized_format.quantize(weight.T if is_transposed else weight)
        tensors = {key.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
        return tensors, values.T if is_transposed else values
    if model_type == "llama4_text":
        path, _, attribute = key.rpartition(".")
        names = ("gate_proj", "up_proj") if attribute == "gate_up_proj" else ("down_proj",)
        tensors = {}
        values = weight.clone()
        for index, expert in enumerate(values):
            for name, matrix in zip(names, expert.T.chunk(len(names)), strict=True):
                expert_key = f"{path}.{index}.{name}.weight"
                expert_tensors, matrix[:] = quantize_tensor(
                    expert_key, matrix.contiguous(), quantized_format, model_type
                )
                tensors |= expert_tensors
        return tensors, values
    results = [quantized_format.quantize(each.T if is_transposed else each) for each in weight]
    tensors = {
        f"{key}_{suffix}".replace("_weight", ""): torch.stack([each[suffix] for each, _ in results])
        for suffix in results[0][0]
    }
    values = torch.stack([values for _, values in results])
    return tensors, values.mT if is_transposed else values


def save_quantized_checkpoint(case, directory, seed=0):
    """`seed` other than 0 gives a fine-tune."""
    source = QuantizedSource(directory / "quantized", directory / "reference")
    model = build_case_model(case)
    model.save_pretrained(source.reference)
    shutil.copytree(source.reference, source.directory)
    torch.manual_seed(seed)
    plain = {}
    quantized = {}
    for key, weight in load_file(source.reference / "model.safetensors").items():
        names = [name for pattern, name in case.formats.items() if re.search(pattern, key)]
        tensors = {key: weight}
        if names and weight.ndim > 1:
            # Uneven magnitudes make a scale that is applied to the wrong group matter.
            factors = 0.25 + torch.rand(weight.shape[-2], 1) * torch.rand(weight.shape[-1]) * 2
            tensors, weight = quantize_tensor(
                key, weight * factors, FORMATS[names[0]], model.config.model_type
            )
        plain[key] = weight
        quantized |= tensors
    assert quantized.keys() != plain.keys()
    for weights, path in ((plain, source.reference), (quantized, source.directory)):
        weights = {key: tensor.contiguous().clone() for key, tensor in weights.items()}
        save_file(weights, path / "model.safetensors", {"format": "pt"})
    *_, last_format = case.formats.values()
    edit_config(source.directory, quantization_config=FORMATS[last_format].config | case.config)
    return source


@functools.cache
def get_quantized_source(name, seed=0):
    """Return a `QuantizedSource` that lasts as long as this process. Do not modify it."""
    directory = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    atexit.register(shutil.rmtree, directory)
    return save_quantized_checkpoint(CASES[name], directory, seed)

"""Converting, resharding, merging, dequantizing and rejecting quantized checkpoints."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from shardkit.tensors import download_buffer
from tests.utils.adapters import save_adapter
from tests.utils.files import (
    edit_config,
    edit_manifest,
    edit_weights,
    list_part_names,
    read_directory,
)
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.quantized_checkpoints import (
    CASES,
    Case,
    get_config_group,
    get_quantized_source,
    save_quantized_checkpoint,
)
from tests.utils.reference import TOLERANCE

DOWN_PROJ = "model.layers.0.mlp.down_proj"
# One case for each way in which tensors are laid out or assembled.
LAYOUT_CASES = [
    "gptq-desc-act",
    "ct-w4a16-asymmetric",
    "gpt-oss",
    "qwen3-moe-fp8",
    "mixtral-down-only",
    "llama4",
    "qwen3-vl-moe",
    "gpt2-gptq",
]
ALL_CASES = [
    name if name in LAYOUT_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES
]


def read_weights(directory):
    return {
        key: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for key, tensor in load_file(directory / "model.safetensors").items()
    }


def read_json(path):
    return json.loads(path.read_text())


def copy_source(name, tmp_path):
    return shutil.copytree(get_quantized_source(name).directory, tmp_path / "source")


def assert_loads_as(source, reference):
    inputs = make_prompts([5])
    logits = shardkit.load(source, device="cpu")(**inputs).logits
    assert compute_logit_error(logits, load_reference_model(reference)(**inputs).logits) < TOLERANCE


def edit_quantization_config(directory, **changes):
    settings = read_json(directory / "config.json")["quantization_config"]
    edit_config(directory, quantization_config=settings | changes)


@pytest.mark.parametrize("name", ALL_CASES)
def test_resharding_and_merging_are_exact(name, make_shards, tmp_path):
    source = get_quantized_source(name).directory
    summary = shardkit.convert(make_shards(source, 3), tmp_path / "resharded", 2)
    assert summary.format_version == 2
    assert read_directory(tmp_path / "resharded") == read_directory(make_shards(source, 2))
    shardkit.verify(make_shards(source, 3), against=source)
    merged = shardkit.merge(make_shards(source, 3), tmp_path / "merged")
    assert read_weights(merged) == read_weights(source)
    assert read_json(merged / "config.json") == read_json(source / "config.json")


@pytest.mark.parametrize("name", ALL_CASES)
def test_dequantize_writes_the_plain_checkpoint(name, make_shards, tmp_path):
    source = get_quantized_source(name)
    summary = shardkit.convert(source.directory, tmp_path / "out", 2, dequantize=True)
    assert summary == replace(
        shardkit.inspect(make_shards(source.reference, 2)), source="quantized"
    )
    merged = shardkit.merge(tmp_path / "out", tmp_path / "merged")
    torch.testing.assert_close(
        load_file(merged / "model.safetensors"),
        load_file(source.reference / "model.safetensors"),
        rtol=1e-6,
        atol=0,
    )
    assert read_json(merged / "config.json") == read_json(source.reference / "config.json")
    # Another TP size of the quantized shards gives the same bytes.
    shardkit.verify(tmp_path / "out", against=make_shards(source.directory, 3))


def test_dtype_casts_only_the_unquantized_tensors(make_shards, tmp_path):
    source = get_quantized_source("qwen3-moe-fp8").directory
    shards = make_shards(source, 2, "bfloat16")
    shardkit.verify(shards, against=source)
    actual = read_weights(shardkit.merge(shards, tmp_path))
    for key, expected in read_weights(source).items():
        if "_proj." in key:
            assert actual[key] == expected
        else:
            assert actual[key][0] == torch.bfloat16


def test_dtype_of_shards_ignores_the_scales(tmp_path):
    source = copy_source("ct-w4a16", tmp_path)
    edit_weights(
        source,
        lambda weights: {
            key: tensor if "weight_" in key else tensor.bfloat16()
            for key, tensor in weights.items()
        },
    )
    for dequantize in (False, True):
        summary = shardkit.convert(source, tmp_path / "out", 2, dequantize=dequantize, dry_run=True)
        assert summary.dtype == "bfloat16"


def add_prediction_layer(weights):
    """DeepSeek-V3 stores its multi-token prediction layer as layer 61."""
    return weights | {
        key.replace("layers.1.", "layers.61."): tensor.clone()
        for key, tensor in weights.items()
        if "layers.1." in key
    }


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3-awq"])
def test_unused_prediction_layer_is_kept_or_dequantized(name, tmp_path):
    source = copy_source(name, tmp_path)
    edit_weights(source, add_prediction_layer)
    shardkit.convert(source, tmp_path / "out", 2)
    assert read_weights(shardkit.merge(tmp_path / "out", tmp_path / "a")) == read_weights(source)
    shardkit.convert(source, tmp_path / "plain", 2, dequantize=True)
    shardkit.verify(tmp_path / "plain", against=source)
    weights = read_weights(shardkit.merge(tmp_path / "plain", tmp_path / "b"))
    key = "model.layers.61.mlp.experts.3.up_proj.weight"
    assert weights[key] == weights[key.replace("61", "1")]
    assert weights[key][0] == torch.float32


def test_unused_prediction_layer_need_not_fit_a_scheme(tmp_path):
    source = copy_source("deepseek-v3-awq", tmp_path)
    edit_weights(source, add_prediction_layer)
    edit_weights(source, lambda weights: weights.pop("model.layers.61.self_attn.o_proj.qzeros"))
    shardkit.convert(source, tmp_path / "out", 2)
    assert read_weights(shardkit.merge(tmp_path / "out", tmp_path / "a")) == read_weights(source)


@pytest.mark.parametrize("format_name", ["fp8", "gptq"])
def test_layer_that_a_smaller_variant_ignores_is_loaded(format_name, tmp_path):
    """transformers lists layer 46 as unused for every GLM-4.5, although only Air has 46 layers."""
    sizes = {"num_hidden_layers": 47, "first_k_dense_replace": 47}
    case = Case("glm4_moe", {r"layers\.(0|46)\.mlp\.": format_name}, sizes)
    source = save_quantized_checkpoint(case, tmp_path)
    assert_loads_as(source.directory, source.reference)


def test_unused_8_bit_floats_need_format_2(source, tmp_path):
    extra = {"extra": torch.ones(4).to(torch.float8_e4m3fn)}
    edit_weights(source, lambda weights: weights | extra)
    assert shardkit.convert(source, tmp_path / "out", 2).format_version == 2


@pytest.mark.parametrize("dequantize", [False, True])
def test_streaming_downloads_each_byte_once(dequantize, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 20_000)
    monkeypatch.setattr(download_buffer, "PREFETCH_BYTES", 100_000)
    source = get_quantized_source("qwen3-moe-fp8").directory
    hub.add("org/model", read_directory(source))
    shardkit.convert("org/model", tmp_path / "streamed", 3, dequantize=dequantize)
    shardkit.convert(source, tmp_path / "local", 3, dequantize=dequantize)
    assert list_part_names(tmp_path / "streamed") == list_part_names(tmp_path / "local")
    # The header is requested once to plan, and once more to be hashed.
    assert hub.count_weight_bytes_sent() < 1.05 * (source / "model.safetensors").stat().st_size


def test_push_and_pull_keep_the_shards(hub, make_shards, tmp_path):
    shards = make_shards(get_quantized_source("qwen3-moe-fp8").directory, 2)
    shardkit.push(shards, "org/shards")
    shardkit.pull("org/shards", tmp_path / "pulled")
    assert read_directory(tmp_path / "pulled") == read_directory(shards)


def test_interrupted_conversion_resumes(make_shards, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    source = get_quantized_source("gpt-oss").directory
    with pytest.raises(KeyboardInterrupt):
        shardkit.convert(source, tmp_path / "out", 2, progress=interrupt)
    shardkit.convert(source, tmp_path / "out", 2)
    assert read_directory(tmp_path / "out") == read_directory(make_shards(source, 2))
    with pytest.raises(ShardkitError, match="contains different or corrupt shards"):
        shardkit.convert(source, tmp_path / "out", 2, dequantize=True)


@pytest.mark.parametrize("name", ["llava", "qwen3.5-moe"])
def test_text_only_keeps_the_quantized_language_model(name, tmp_path):
    source = get_quantized_source(name)
    shardkit.convert(source.directory, tmp_path / "out", 2, text_only=True)
    shardkit.verify(tmp_path / "out", against=source.directory)
    merged = shardkit.merge(tmp_path / "out", tmp_path / "merged")
    assert "language_model" not in (merged / "config.json").read_text()
    inputs = make_prompts([9], vocab_size=150)
    expected = load_reference_model(source.reference)(**inputs).logits
    actual = shardkit.load(merged, device="cpu")(**inputs).logits
    assert compute_logit_error(actual, expected) < TOLERANCE


def test_verify_reports_another_scale_or_scheme(make_shards, tmp_path):
    shards = make_shards(get_quantized_source("gptq-desc-act").directory, 2)
    source = copy_source("gptq-desc-act", tmp_path)
    edit_quantization_config(source, checkpoint_format="gptq_v2")
    with pytest.raises(ShardkitError, match=r"(?s)has quantized=.*in quantization_config"):
        shardkit.verify(shards, against=source)
    edit_quantization_config(source, checkpoint_format="gptq")
    edit_weights(source, lambda weights: weights[f"{DOWN_PROJ}.scales"][0].mul_(2))
    with pytest.raises(ShardkitError, match=f"differs from the source in {DOWN_PROJ}.scales"):
        shardkit.verify(shards, against=source)


def test_manifest_with_a_misplaced_scale_is_corrupt(make_shards, tmp_path):
    source = get_quantized_source("qwen3-moe-fp8").directory
    shards = shutil.copytree(make_shards(source, 2), tmp_path / "shards")
    name = f"{DOWN_PROJ}.weight_scale_inv"
    edit_manifest(shards, lambda fields: fields["tensors"][name]["split"]["ranges"].reverse())
    with pytest.raises(ShardkitError, match=f"does not match the tensor {name}"):
        shardkit.inspect(shards)


def change_weight_settings(**changes):
    group = get_config_group("ct-w4a16", "Linear")
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


def set_tensor(key, tensor):
    return lambda weights: weights | {key: tensor}


def set_weight_formats(weights):
    for key in weights:
        if key.endswith("weight_format"):
            weights[key].fill_(2)


# name: (case, changes to quantization_config, change to the weights, part of the message)
UNSUPPORTED = {
    "3 bits": ("gptq", {"bits": 3}, dict, "gptq: bits=3 is not supported"),
    "marlin": ("gptq", {"checkpoint_format": "marlin"}, dict, "checkpoint_format='marlin'"),
    "wrong group size": ("gptq", {"group_size": 64}, dict, "does not fit a weight of shape"),
    "wrong bits": ("gptq", {"bits": 8}, dict, "GPTQ int8"),
    "wrong desc_act": ("gptq-desc-act", {"desc_act": False}, dict, "g_idx of"),
    "invalid pattern": ("gptq", {"dynamic": {"(": {}}}, dict, "invalid pattern '('"),
    "other method": ("gptq", {"quant_method": "auto-round"}, dict, "'auto-round' is not supported"),
    "gemv": ("awq", {"version": "gemv"}, dict, "awq: version='gemv'"),
    "scaled activation": (
        "awq",
        {},
        set_tensor("model.layers.0.mlp.act.scales", torch.ones(160)),
        "act.scales",
    ),
    "nf4": ("bitsandbytes", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, dict, "'nf4'"),
    "tiled": ("bitsandbytes", {}, set_weight_formats, "weight_format"),
    "6 bits": ("ct-w4a16", change_weight_settings(num_bits=6), dict, "num_bits=6"),
    "actorder": ("ct-w4a16", change_weight_settings(actorder="group"), dict, "actorder='group'"),
    "sparse": (
        "ct-w4a16",
        {"sparsity_config": {"format": "sparse-bitmask"}},
        dict,
        "sparse-bitmask",
    ),
    "transform": ("ct-w4a16", {"transform_config": {"config_groups": {}}}, dict, "run time"),
    "mxfp6": ("ct-w4a16", {"format": "mxfp6-pack-quantized"}, dict, "mxfp6-pack-quantized"),
    "unknown tensor": (
        "ct-w4a16",
        {},
        set_tensor(f"{DOWN_PROJ}.weight_g_idx", torch.zeros(160, dtype=torch.int32)),
        "weight_g_idx",
    ),
    "missing scale": (
        "fp8",
        {},
        lambda weights: weights.pop(f"{DOWN_PROJ}.weight_scale_inv"),
        f"lacks {DOWN_PROJ}.weight_scale_inv",
    ),
    "missing Llama 4 expert": (
        "llama4",
        {},
        lambda weights: {key: each for key, each in weights.items() if "experts.1.up" not in key},
        "experts.1.up_proj.weight with the shape",
    ),
    "missing expert": (
        "qwen3-moe-fp8",
        {},
        lambda weights: {key: each for key, each in weights.items() if "experts.4." not in key},
        "has index 5, expected 4",
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_checkpoint_is_rejected_before_writing(name, tmp_path):
    case, settings, change, expected_message = UNSUPPORTED[name]
    source = copy_source(case, tmp_path)
    edit_quantization_config(source, **settings)
    edit_weights(source, change)
    with pytest.raises(ShardkitError, match=re.escape(expected_message)):
        shardkit.convert(source, tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


def move_quantization_config(directory, key):
    fields = read_json(directory / "config.json")
    fields[key] = fields.pop("quantization_config")
    (directory / "config.json").write_text(json.dumps(fields))
    return fields[key]


def test_missing_quantization_config_is_named(tmp_path):
    source = copy_source("gptq", tmp_path)
    move_quantization_config(source, "notes")
    with pytest.raises(ShardkitError, match=r"no quantization_config.*quantize_config\.json"):
        shardkit.convert(source, tmp_path / "out", 2)


def test_compression_config_is_read_kept_and_removed(tmp_path):
    source = copy_source("ct-w8a8", tmp_path)
    settings = move_quantization_config(source, "compression_config")
    shardkit.convert(source, tmp_path / "out", 2)
    assert_loads_as(tmp_path / "out", get_quantized_source("ct-w8a8").reference)
    merged = shardkit.merge(tmp_path / "out", tmp_path / "merged")
    assert read_json(merged / "config.json")["compression_config"] == settings
    shardkit.convert(source, tmp_path / "plain", 2, dequantize=True)
    assert "compression_config" not in read_json(tmp_path / "plain" / "config.json")
    shardkit.verify(tmp_path / "plain", against=source)


@pytest.mark.parametrize("is_stale", [False, True])
def test_merge_keeps_a_config_that_quantizes_only_the_kv_cache(is_stale, source, tmp_path):
    settings = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": get_config_group("ct-w8a8", "Linear")} if is_stale else {},
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    }
    edit_config(source, quantization_config=settings)
    edit_weights(source, set_tensor("model.layers.0.self_attn.k_scale", torch.ones(1)))
    shardkit.convert(source, tmp_path / "out", 2)
    merged = shardkit.merge(tmp_path / "out", tmp_path / "merged")
    assert read_weights(merged) == read_weights(source)
    expected = None if is_stale else settings
    assert read_json(merged / "config.json").get("quantization_config") == expected


def test_config_alone_plans_only_dequantized_shards(tmp_path):
    source = copy_source("fp8", tmp_path)
    expected = shardkit.convert(source, tmp_path / "out", 2, dequantize=True, dry_run=True)
    (source / "model.safetensors").unlink()
    summary = shardkit.convert(source, tmp_path / "out", 2, dequantize=True, dry_run=True)
    assert summary.ranks == expected.ranks
    with pytest.raises(ShardkitError, match="cannot be planned from its config alone"):
        shardkit.convert(source, tmp_path / "out", 2, dry_run=True)


def test_partly_quantized_experts_need_dequantize(tmp_path):
    reference = get_quantized_source("qwen3-moe-fp8").reference
    key = "model.layers.1.mlp.experts.2.up_proj.weight"
    source = copy_source("qwen3-moe-fp8", tmp_path)
    edit_weights(source, set_tensor(key, load_file(reference / "model.safetensors")[key]))
    edit_weights(source, lambda weights: weights.pop(f"{key}_scale_inv"))
    with pytest.raises(ShardkitError, match=f"unquantized {key}. Convert with --dequantize"):
        shardkit.convert(source, tmp_path / "out", 2)
    shardkit.convert(source, tmp_path / "out", 2, dequantize=True)
    shardkit.verify(tmp_path / "out", against=reference)


@pytest.mark.parametrize("dequantize", [False, True])
def test_adapter_is_not_merged_into_quantized_weights(dequantize, tmp_path):
    source = get_quantized_source("gptq")
    save_adapter(source.reference, tmp_path / "adapter")
    with pytest.raises(ShardkitError, match="adapter into a quantized checkpoint"):
        shardkit.convert(
            source.directory,
            tmp_path / "out",
            2,
            adapter=tmp_path / "adapter",
            dequantize=dequantize,
        )

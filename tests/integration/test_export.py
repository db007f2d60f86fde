"""vLLM exports, checked without vLLM. `vllm_check.py` loads them with the real loader."""

import json
import re
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import shardkit
from shardkit import ShardkitError
from shardkit.cli.app import app
from shardkit.tensors import download_buffer
from tests.utils.files import edit_config, edit_weights, flip_byte, get_part_path, read_directory


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def build_expected_tensors(source, tp, rank, dtype):
    """Return the state dict that vLLM's modules have on `rank`."""
    weights = load_file(source / "model.safetensors")
    config = read_config(source)
    weights = {name: tensor.to(dtype or tensor.dtype) for name, tensor in weights.items()}
    if "lm_head.weight" not in weights:
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    expected = {}
    for name, tensor in weights.items():
        module = name.split(".")[-2]
        kv_head_count = config["num_key_value_heads"]
        if module in ("lm_head", "embed_tokens"):
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % 64)).chunk(tp)[rank]
        elif module in ("k_proj", "v_proj") and kv_head_count < tp:
            tensor = tensor.chunk(kv_head_count)[rank // (tp // kv_head_count)]
        elif module in ("o_proj", "down_proj"):
            tensor = tensor.chunk(tp, 1)[rank] if tensor.ndim == 2 else tensor
        elif module.endswith("proj"):
            tensor = tensor.chunk(tp)[rank]
        expected[name] = tensor
    for fused, modules in [("qkv", ["q", "k", "v"]), ("gate_up", ["gate", "up"])]:
        for name in [name for name in expected if f".{modules[0]}_proj" in name]:
            prefix, suffix = name.split(f".{modules[0]}_proj")
            projections = [expected.pop(f"{prefix}.{module}_proj{suffix}") for module in modules]
            expected[f"{prefix}.{fused}_proj{suffix}"] = torch.cat(projections)
    for layer in range(config["num_hidden_layers"]):
        for scale_name in ("q", "k", "v", "prob"):
            expected[f"model.layers.{layer}.self_attn.attn._{scale_name}_scale"] = torch.tensor(1.0)
    return expected


def assert_exported(source, out, tp, dtype=None):
    for rank in range(tp):
        parts = out.glob(f"model-rank-{rank}-part-*.safetensors")
        actual = {name: tensor for part in parts for name, tensor in load_file(part).items()}
        torch.testing.assert_close(
            actual, build_expected_tensors(source, tp, rank, dtype), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("name", "tp", "changes"),
    [
        ("llama", 1, {}),
        ("llama", 4, {"vocab_size": 3}),
        ("llama-gqa-tied", 6, {"vocab_size": 192}),
        ("llama-mqa-biased", 2, {}),
        ("mistral", 2, {}),
        ("qwen2", 4, {}),
        ("qwen3", 2, {}),
    ],
)
def test_each_rank_matches_vllm_layout(name, tp, changes, checkpoint, out):
    source = checkpoint(name, **changes)
    assert shardkit.export(source, out, tp, engine="vllm") == out
    assert_exported(source, out, tp)
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert (out / "vllm.yaml").read_text().endswith(f"tensor-parallel-size: {tp}\n")
    assert (out / "sharded-state-only.safetensors").exists() == (tp == 1)
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize(("name", "source_tp"), [("llama-gqa-tied", 5), ("qwen2", 3), ("qwen3", 1)])
def test_export_from_shards_matches_export_from_source(
    name, source_tp, checkpoint, make_shards, out, tmp_path
):
    shardkit.export(checkpoint(name), out, 2, dtype="fp16")
    shardkit.export(make_shards(checkpoint(name), source_tp, "fp16"), tmp_path / "other", 2)
    assert read_directory(out) == read_directory(tmp_path / "other")
    assert_exported(checkpoint(name), out, 2, torch.float16)
    assert read_config(out)["dtype"] == "float16"


def test_hub_source_is_downloaded_once(hub, checkpoint, out, monkeypatch):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 20_000)
    source = checkpoint("qwen2")
    hub.add("org/model", read_directory(source))
    shardkit.export("org/model", out, 4)
    assert_exported(source, out, 4)
    assert (
        0.99 < hub.count_weight_bytes_sent() / (source / "model.safetensors").stat().st_size < 1.001
    )


def test_config_is_corrected_to_match_weights(source, out, caplog):
    """The source has float32 weights and an lm_head that differs from its embedding."""
    edit_config(source, tie_word_embeddings=True, dtype="float16", architectures=None)
    shardkit.export(source, out, 2)
    assert_exported(source, out, 2)
    expected_changes = {
        "tie_word_embeddings": False,
        "dtype": "float32",
        "architectures": ["LlamaForCausalLM"],
    }
    assert read_config(out) == read_config(source) | expected_changes
    assert (
        "float32, so the exported config.json has dtype=float32 instead of float16" in caplog.text
    )


def test_mixed_dtypes_are_preserved_and_config_has_dominant_dtype(source, out):
    edit_weights(source, lambda w: {k: v.half() if v.ndim > 1 else v for k, v in w.items()})
    edit_config(source, dtype=None)
    shardkit.export(source, out, 2)
    assert_exported(source, out, 2)
    assert read_config(out)["dtype"] == "float16"


def test_peak_memory_is_below_one_tensor(checkpoint, out, monkeypatch):
    source = checkpoint("llama-gqa-tied", vocab_size=100_001)
    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 2)
    tracemalloc.start()
    shardkit.export(source, out, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6 < (out / "model-rank-1-part-0.safetensors").stat().st_size
    assert_exported(source, out, 2)  # The padding is written from a reused buffer.


def test_interrupted_multi_part_export_resumes(source, out, monkeypatch):
    monkeypatch.setattr("shardkit.conversion.exporters.vllm.layout.MAX_FILE_BYTES", 100_000)
    replace = Path.replace

    def replace_or_fail(path, target):
        if target.name == "config.json":
            raise OSError("device disconnected")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        with pytest.raises(ShardkitError, match="again to resume"):
            shardkit.export(source, out, 2)
    assert (out / "model-rank-1-part-3.safetensors").exists()
    with pytest.raises(ShardkitError, match="not empty"):
        shardkit.export(source, out, 4)
    shardkit.export(source, out, 2, progress=lambda *_: pytest.fail("A part was written again."))
    assert_exported(source, out, 2)
    with pytest.raises(ShardkitError, match="not empty"):
        shardkit.export(source, out, 2)


def test_source_modified_during_export_is_rejected(source, out):
    touch = (source / "model.safetensors").touch
    with pytest.raises(ShardkitError, match=re.escape("model.safetensors changed")):
        shardkit.export(source, out, 2, progress=lambda *_: touch())
    assert not out.exists()


def test_corrupt_shards_are_rejected(shards, out):
    flip_byte(get_part_path(shards, 1), -1)
    with pytest.raises(ShardkitError, match=re.escape(get_part_path(shards, 1).name)):
        shardkit.export(shards, out, 2)
    assert not (out / "config.json").exists()


def test_fused_tensor_with_mixed_dtypes_is_rejected(source, out):
    key = "model.layers.1.self_attn.k_proj.weight"
    edit_weights(source, lambda weights: weights | {key: weights[key].half()})
    with pytest.raises(ShardkitError, match=re.escape(f"{key} is float16")):
        shardkit.export(source, out, 2)
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "tp", "changes", "message"),
    [
        ("llama", 3, {}, "4 attention heads over 3 ranks. Use a TP size that it allows: 1, 2, 4."),
        ("llama", 0, {}, "over 0 ranks"),
        ("llama", "2", {}, "over '2' ranks"),
        ("llama-gqa-tied", 3, {}, "2 KV heads over 3"),
        ("llama-gqa-tied", 6, {}, "211, padded to 256, over 6"),
        ("llama", 4, {"intermediate_size": 170}, "width 170 over 4"),
        ("llama", 2, {"model_type": "gpt2"}, "family 'gpt2'"),
        ("llama", 2, {"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "family 'own'"),
        ("llama", 2, {"auto_map": {"AutoModel": "a.B"}}, "auto_map"),
        ("llama", 2, {"architectures": ["LlamaModel"]}, '["LlamaModel"], but'),
        ("llama", 2, {"architectures": ["MiniCPMForCausalLM"]}, 'with ["LlamaForCausalLM"]'),
        ("llama", 2, {"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ("llama", 2, {"is_causal": False}, "is_causal = false"),
        ("llama", 2, {"compression_config": {"bits": 4}}, "compression_config"),
        ("llama", 2, {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("mistral", 2, {"mlp_bias": True}, "mlp_bias = true"),
        ("mistral", 2, {"layer_types": ["full_attention"] * 2}, "family 'ministral'"),
        ("qwen3", 2, {"attention_bias": True}, "attention_bias = true"),
        ("qwen3", 2, {"qk_norm": None}, "qk_norm = null"),
    ],
)
def test_unsupported_config_is_rejected_without_reading_weights(
    name, tp, changes, message, checkpoint, out, tmp_path
):
    shutil.copy(checkpoint(name) / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ShardkitError, match=re.escape(message)):
        shardkit.export(tmp_path, out, tp)
    assert not out.exists()


@pytest.mark.parametrize("is_merged", [False, True])
def test_quantized_weights_are_rejected(is_merged, source, out, tmp_path):
    quantized = tmp_path / "quantized"
    shardkit.convert(source, quantized, 2, quantize="int8")
    if is_merged:
        quantized = shardkit.merge(quantized, tmp_path / "merged")
    with pytest.raises(ShardkitError, match=r"quantized weights .* --load-format shardkit"):
        shardkit.export(quantized, out, 2)
    assert not out.exists()


def test_export_command_forwards_options(source, out, tmp_path):
    inner = shutil.move(source, tmp_path / "inner")
    shutil.copy(inner / "model.safetensors", inner / "model.v.safetensors")
    command = ["export", str(tmp_path), str(out), "--tp", "2", "--subfolder", "inner"]
    command += ["--variant", "v", "--dtype", "bf16", "--engine"]
    assert "engine='tgi' is not supported. Use --engine vllm" in str(
        CliRunner().invoke(app, [*command, "tgi"]).exception
    )
    result = CliRunner().invoke(app, [*command, "vllm"])
    assert (result.exit_code, result.stdout) == (0, f"{out}\n")
    assert_exported(inner, out, 2, torch.bfloat16)

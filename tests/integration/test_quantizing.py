"""`convert --quantize`, against plain transformers with the compressed-tensors package."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from typer.testing import CliRunner

import shardkit
from shardkit import ShardkitError
from shardkit.cli.app import app
from shardkit.plan.quantization_presets import PRESETS
from shardkit.shards.reader.resolver import open_shard_directory
from shardkit.tensors import download_buffer, quantize
from tests.integration.test_hub_integrity import count_weight_bytes, shuffle_into_files
from tests.integration.test_resume import call_after_blocks, make_raiser, record_written_parts
from tests.utils.adapters import save_adapter
from tests.utils.files import edit_weights, list_part_names, read_directory
from tests.utils.models import MODELS, build_model, load_reference_model, make_prompts
from tests.utils.reference import assert_matches_reference, compare_models
from tests.utils.rounding import assert_transformers_loads, round_model
from tests.utils.tiny_multimodal import build_multimodal_model
from tools.plan_large_models import plan_from_config

REPO = "org/model"
UP_PROJ = "model.layers.1.mlp.up_proj.weight"
# The default widths of the tiny models are not multiples of int4's group size.
WIDTH_FIELDS = ("d_ff", "ffn_dim", "moe_intermediate_size", "shared_expert_intermediate_size")


def get_aligned_widths(name):
    fields = [field for field in WIDTH_FIELDS if field in MODELS[name][1]]
    return {"intermediate_size": 160} | dict.fromkeys(fields, 96)


@pytest.fixture
def aligned_checkpoint(checkpoint):
    return lambda name: checkpoint(name, **get_aligned_widths(name))


def convert_and_merge(source, directory, tp, **options):
    shardkit.convert(source, directory / "shards", tp, **options)
    return shardkit.merge(directory / "shards", directory / "merged")


def get_quantized_names(shards):
    return set(open_shard_directory(shards).manifest.quantized)


@pytest.mark.parametrize(
    ("name", "preset_name"),
    [
        *((name, preset) for name in ("llama-gqa-tied", "gpt2", "qwen2_moe") for preset in PRESETS),
        ("bloom", "int8"),
        ("falcon-7b", "fp8"),
        ("mixtral", "int4"),
        ("deepseek_v3", "int8"),
        ("gpt_oss", "int4"),
        ("gpt_oss", "fp8"),
        ("t5", "int8"),
        ("bert", "int8"),
    ],
)
def test_transformers_loads_the_merged_shards(name, preset_name, aligned_checkpoint, tmp_path):
    source = aligned_checkpoint(name)
    merged = convert_and_merge(source, tmp_path, 3, quantize=preset_name)
    shardkit.verify(tmp_path / "shards", against=source)
    model = round_model(load_reference_model(source), tmp_path / "shards")
    assert_transformers_loads(merged, model)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("preset_name", PRESETS)
def test_compressed_tensors_modules_load_the_merged_shards(
    preset_name, aligned_checkpoint, tmp_path
):
    """Unlike dequantizing on load, this builds the layers from `targets` and `ignore`."""
    source = aligned_checkpoint("llama-gqa-tied")
    merged = convert_and_merge(source, tmp_path, 2, quantize=preset_name)
    model = AutoModelForCausalLM.from_pretrained(
        merged, quantization_config=CompressedTensorsConfig(dequantize=False)
    )
    assert model.state_dict().keys() - load_file(merged / "model.safetensors").keys() == {
        "lm_head.weight"
    }
    model(torch.tensor([[5]]))
    expected = round_model(load_reference_model(source), tmp_path / "shards")
    for name, parameter in expected.named_parameters():
        assert torch.equal(model.get_parameter(name), parameter), name


def compare_with_rounded_model(source, shards):
    engine = shardkit.load(shards, device="cpu")
    reference = round_model(load_reference_model(source), shards)
    return compare_models(engine, reference, make_prompts([11, 7, 1]), 4)


@pytest.mark.parametrize(
    ("name", "preset_name"), [("bloom", "int8"), ("gpt2", "int4"), ("qwen2_moe", "fp8")]
)
def test_ranks_run_the_shards(name, preset_name, ranks, aligned_checkpoint, tmp_path):
    source = aligned_checkpoint(name)
    shardkit.convert(source, tmp_path, 2, quantize=preset_name)
    assert_matches_reference(ranks(2).run(compare_with_rounded_model, source, tmp_path))


def test_projections_and_experts_are_quantized_but_not_routers(aligned_checkpoint, tmp_path):
    merged = convert_and_merge(aligned_checkpoint("mixtral"), tmp_path, 2, quantize="int8")
    suffixes = [f"self_attn.{letter}_proj.weight" for letter in "qkvo"]
    suffixes += ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    assert get_quantized_names(tmp_path / "shards") == {
        f"model.layers.{layer}.{suffix}" for layer in range(2) for suffix in suffixes
    }
    # vLLM knows only the source's keys, and builds a router as a linear layer.
    block = "model.layers.0.block_sparse_moe"
    assert f"{block}.experts.11.w3.weight_packed" in load_file(merged / "model.safetensors")
    ignored = json.loads((merged / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", f"{block}.gate"} <= set(ignored)


def test_fused_experts_are_written_one_matrix_at_a_time(aligned_checkpoint, tmp_path):
    source = aligned_checkpoint("qwen2_moe")
    load_reference_model(source).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "fused/model.safetensors")
    shardkit.convert(source, tmp_path / "expected", 2, quantize="int4")
    merged = convert_and_merge(tmp_path / "fused", tmp_path, 2, quantize="int4")
    assert list_part_names(tmp_path / "shards") == list_part_names(tmp_path / "expected")
    model = round_model(load_reference_model(source), tmp_path / "shards")
    assert_transformers_loads(merged, model)


@pytest.mark.parametrize("model_type", ["llava", "qwen3_5_moe", "llama4"])
@pytest.mark.parametrize("text_only", [False, True])
def test_only_the_language_model_is_quantized(model_type, text_only, tmp_path):
    source = tmp_path / "source"
    build_multimodal_model(model_type).save_pretrained(source)
    plain = convert_and_merge(source, tmp_path / "plain", 1, text_only=text_only)
    merged = convert_and_merge(source, tmp_path, 2, quantize="int8", text_only=text_only)
    shardkit.verify(tmp_path / "shards", against=source)
    assert text_only or all("language_model" in x for x in get_quantized_names(tmp_path / "shards"))
    model = round_model(load_reference_model(plain), tmp_path / "shards")
    assert_transformers_loads(merged, model)


@pytest.mark.parametrize("preset_name", PRESETS)
def test_bytes_do_not_depend_on_tp_size_or_threads(
    preset_name, aligned_checkpoint, tmp_path, monkeypatch
):
    source = aligned_checkpoint("qwen2_moe")
    options = {"quantize": preset_name, "dtype": "bfloat16"}
    results = []
    for tp, thread_count, tile_elements in [(1, 1, 1 << 18), (3, 4, 1000), (4, 2, 5000)]:
        monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", thread_count)
        monkeypatch.setattr(quantize, "_TILE_ELEMENTS", tile_elements)
        results.append(read_directory(convert_and_merge(source, tmp_path / str(tp), tp, **options)))
    assert results[0] == results[1] == results[2]
    summary = shardkit.convert(tmp_path / "4/shards", tmp_path / "resharded", 3)
    assert summary.quantized_with == preset_name
    assert list_part_names(tmp_path / "resharded") == list_part_names(tmp_path / "3/shards")


@pytest.mark.parametrize("preset_name", PRESETS)
def test_one_step_equals_quantizing_the_plain_shards(preset_name, aligned_checkpoint, tmp_path):
    source = aligned_checkpoint("llama")
    adapter = tmp_path / "adapter"
    save_adapter(source, adapter, target_modules="all-linear", use_dora=True)
    options = {"adapter": adapter, "dtype": "float16"}
    summary = shardkit.convert(source, tmp_path / "one", 2, quantize=preset_name, **options)
    shardkit.convert(source, tmp_path / "plain", 3, **options)
    assert summary == shardkit.convert(
        tmp_path / "plain", tmp_path / "two", 2, quantize=preset_name
    )
    assert read_directory(tmp_path / "one") == read_directory(tmp_path / "two")
    shardkit.verify(tmp_path / "one", against=source, adapter=adapter)
    shardkit.verify(tmp_path / "one", against=tmp_path / "plain")
    with pytest.raises(ShardkitError, match="differs from the source"):
        shardkit.verify(tmp_path / "one", against=source)


@pytest.mark.parametrize(
    ("name", "preset_name"), [("llama", "int8"), ("llama", "int4"), ("mixtral", "fp8")]
)
def test_hub_source_is_downloaded_once_into_a_bounded_buffer(
    name, preset_name, hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 30_000)
    monkeypatch.setattr(download_buffer, "PREFETCH_BYTES", 60_000)
    monkeypatch.setattr(quantize, "_TILE_ELEMENTS", 1000)
    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 2)
    source = tmp_path / "source"
    layer_count = 8 if name == "llama" else 1
    build_model(name, num_hidden_layers=layer_count, intermediate_size=160).save_pretrained(source)
    files = shuffle_into_files(source, 2)
    hub.add(REPO, files)
    buffer_sizes = []
    record_read = download_buffer.DownloadBuffer._record_read

    def record_buffer_size(self, *args):
        record_read(self, *args)
        with self._condition:
            buffer_sizes.append(sum(path.stat().st_size for path in self._directory.iterdir()))

    monkeypatch.setattr(download_buffer.DownloadBuffer, "_record_read", record_buffer_size)
    shardkit.convert(REPO, tmp_path / "out", 3, quantize=preset_name)
    assert hub.count_weight_bytes_sent() == count_weight_bytes(files) > 2_000_000
    shardkit.verify(tmp_path / "out", against=REPO)
    assert max(buffer_sizes) < 400_000
    shardkit.convert(source, tmp_path / "local", 3, quantize=preset_name)
    assert list_part_names(tmp_path / "out") == list_part_names(tmp_path / "local")


def test_resume_keeps_finished_parts_of_the_same_format(source, tmp_path, monkeypatch):
    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 1)
    out = tmp_path / "out"
    interrupt = call_after_blocks(2, make_raiser(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        shardkit.convert(source, out, 2, quantize="int8", progress=interrupt)
    assert len(record_written_parts(shardkit.convert, source, out, 2, quantize="int8")) == 1
    shardkit.convert(source, tmp_path / "expected", 2, quantize="int8")
    assert read_directory(out) == read_directory(tmp_path / "expected")

    (source / "model.safetensors").touch()
    assert record_written_parts(shardkit.convert, source, out, 2, quantize="int8") == []
    for preset_name in ("fp8", None):
        with pytest.raises(ShardkitError, match="contains different"):
            shardkit.convert(source, out, 2, quantize=preset_name)


def test_verify_detects_one_changed_weight(source, tmp_path):
    merged = convert_and_merge(source, tmp_path, 2, quantize="int8")
    shardkit.verify(tmp_path / "shards", against=merged)
    edit_weights(source, lambda weights: weights[UP_PROJ][5, 7].add_(0.02))
    with pytest.raises(ShardkitError, match=f"differs from the source in {UP_PROJ}_packed"):
        shardkit.verify(tmp_path / "shards", against=source)


def test_verify_accepts_shards_that_were_cast_after_quantizing(source, tmp_path):
    shardkit.convert(source, tmp_path / "float32", 2, quantize="int8")
    shardkit.convert(tmp_path / "float32", tmp_path / "bfloat16", 3, dtype="bfloat16")
    assert shardkit.verify(tmp_path / "bfloat16", against=source).tp == 3


def test_quantized_source_is_rounded_again_only_with_dequantize(source, tmp_path):
    merged = convert_and_merge(source, tmp_path, 2, quantize="int8")
    with pytest.raises(ShardkitError, match=r"already quantized.*add --dequantize"):
        shardkit.convert(merged, tmp_path / "fp8", 2, quantize="fp8")
    result = convert_and_merge(merged, tmp_path / "fp8", 2, quantize="fp8", dequantize=True)
    shardkit.verify(tmp_path / "fp8/shards", against=merged)
    model = round_model(load_reference_model(source), tmp_path / "shards")
    assert_transformers_loads(result, round_model(model, tmp_path / "fp8/shards"))


@pytest.mark.parametrize(
    ("preset_name", "width", "message"),
    [
        (
            "int4",
            168,
            r"multiple of 32, but .*down_proj.weight has the shape \[96, 168\]. Use int8",
        ),
        ("int8", 170, r"multiple of 4, but .* Use fp8"),
        ("nf4", 168, "quantize='nf4' is invalid. Use one of int8, fp8, int4"),
    ],
)
def test_unsupported_request_writes_nothing(preset_name, width, message, checkpoint, tmp_path):
    source = checkpoint("llama", intermediate_size=width)
    with pytest.raises(ShardkitError, match=message):
        shardkit.convert(source, tmp_path / "out", 2, quantize=preset_name)
    assert not (tmp_path / "out").exists()


def test_non_finite_weight_is_named(source, tmp_path):
    edit_weights(source, lambda weights: weights[UP_PROJ][5, 7].fill_(torch.nan))
    with pytest.raises(ShardkitError, match=f"{UP_PROJ}.* contains nan"):
        shardkit.convert(source, tmp_path / "out", 2, quantize="int8")
    assert not (tmp_path / "out/shardkit.json").exists()


def test_commands_report_the_quantization(aligned_checkpoint, tmp_path, caplog):
    def run_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    out = tmp_path / "out"
    command = ["convert", aligned_checkpoint("llama"), out, "--tp=2", "--quantize=int4", "--json"]
    summary = json.loads(run_command(*command))
    assert "int4 is uncalibrated" in caplog.text
    assert summary == json.loads(run_command("inspect", out, "--json"))
    assert summary["quantized_with"] == "int4" and "int4" in summary["quantization"]
    assert f"{summary['quantization']}; --quantize int4, uncalibrated" in run_command(
        "inspect", out
    )
    output = run_command("convert", out, tmp_path / "plain", "--tp=1", "--dequantize")
    assert "quantization" not in output and not get_quantized_names(tmp_path / "plain")


def test_model_card_states_the_quantization_and_the_adapter(hub, source, tmp_path):
    hub.add(REPO, read_directory(source))
    save_adapter(source, tmp_path / "tuned", target_modules=["q_proj"])
    merged = convert_and_merge(REPO, tmp_path, 2, quantize="int8", adapter=tmp_path / "tuned")
    shardkit.push(tmp_path / "shards", "you/rounded")
    card = ModelCard(hub.repos["you/rounded"].files["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation) == (REPO, "quantized")
    assert "`--quantize int8`" in card.text and "uncalibrated" in card.text
    assert "adapter `tuned` is merged" in card.text

    shutil.rmtree(tmp_path / "shards")
    summary = shardkit.convert(merged, tmp_path / "shards", 2)
    shardkit.push(tmp_path / "shards", "you/kept")
    card = ModelCard(hub.repos["you/kept"].files["README.md"].decode())
    assert f"keep the source's quantization: `{summary.quantization}`" in card.text
    assert "uncalibrated" not in card.text


def test_int8_bloom_plans_at_45_gb_a_rank_on_four_gpus(tmp_path):
    summary = plan_from_config("BLOOM-176B, int8", 4, tmp_path)
    assert [rank.bytes / 1e9 for rank in summary.ranks] == pytest.approx([45] * 4, abs=0.5)

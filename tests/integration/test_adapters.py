"""Merging PEFT adapters during conversion, compared with PEFT's unmerged model."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlavaConfig,
    LlavaForConditionalGeneration,
)
from typer.testing import CliRunner

import shardkit
from shardkit import ShardkitError
from shardkit.cli.app import app
from shardkit.tensors import download_buffer
from tests.utils.adapters import edit_adapter_config, edit_adapter_weights, save_adapter
from tests.utils.files import list_part_names, read_directory
from tests.utils.models import load_reference_model, make_prompts
from tests.utils.tiny_multimodal import build_multimodal_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

TIED = "llama-gqa-tied"
ALL_LINEAR = {"target_modules": "all-linear"}
VOCABULARY = ["embed_tokens", "lm_head"]
EXPERT_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]
# name: (model, options of `save_adapter`)
CASES = {
    "rslora and patterns": (
        "llama",
        ALL_LINEAR
        | {"use_rslora": True, "rank_pattern": {"1.mlp.up_proj": 7}}
        | {"alpha_pattern": {"^model.layers.0.*": 11, "o_proj": 2}},
    ),
    "dora": ("llama", {"target_modules": ["o_proj", "up_proj", *VOCABULARY], "use_dora": True}),
    "one layer": ("llama", {"layers_to_transform": 0}),
    "conv1d": ("gpt2", ALL_LINEAR | {"lora_bias": True, "bias": "all"}),
    "conv1d dora": ("gpt2", ALL_LINEAR | {"use_dora": True, "bias": "lora_only"}),
    "tied, embedding only": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, separate layers": (TIED, {"target_modules": VOCABULARY}),
    "tied, one layer": (TIED, {"target_modules": VOCABULARY, "ensure_weight_tying": True}),
    "tied, saved head": (TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "tied, resized": (TIED, {"vocab_size": 230}),
    "tied, resized, saved head": (TIED, {"vocab_size": 230, "modules_to_save": ["lm_head"]}),
    "tied, resized, saved together": (
        TIED,
        {"vocab_size": 230, "modules_to_save": VOCABULARY, "ensure_weight_tying": True},
    ),
    "resized, adapted": ("llama", {"vocab_size": 230, "target_modules": VOCABULARY}),
    "resized head with bias": ("phi", ALL_LINEAR | {"vocab_size": 200}),
    "larger logits bias": ("bart", {"vocab_size": 230}),
    "smaller logits bias": ("bart", {"vocab_size": 200}),
    "experts": ("mixtral", ALL_LINEAR),
    "experts with patterns": (
        "qwen3_moe",
        {"target_modules": ["q_proj"], "target_parameters": [*EXPERT_PARAMETERS, "gate.weight"]}
        | {"rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {"gate.weight": 1}},
    ),
    "transposed experts": (
        "gpt_oss",
        {"target_modules": [], "target_parameters": EXPERT_PARAMETERS},
    ),
    "tied by the config alone": ("flan-t5", {"target_modules": ["lm_head"]}),
    "encoder-decoder": ("t5", {"target_modules": ["q", "wo", "lm_head"]}),
}
STILL_TIED = {"tied, one layer", "tied, resized", "tied, resized, saved together"}


def assert_same_output(actual_model, expected_model):
    inputs = {"input_ids": make_prompts([40, 40], vocab_size=200)["input_ids"]}
    if expected_model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        actual = actual_model(**inputs)[0]
        torch.testing.assert_close(actual, expected_model(**inputs)[0], atol=1e-4, rtol=0)


def convert_and_load(base, directory, **options):
    """Convert with `directory / "adapter"`, and load the result of `merge` with transformers."""
    shardkit.convert(base, directory / "out", 2, adapter=directory / "adapter", **options)
    return load_reference_model(shardkit.merge(directory / "out", directory / "merged"))


@pytest.mark.parametrize("case", CASES)
def test_merged_model_matches_peft_with_equal_bytes_at_any_tp(case, checkpoint, tmp_path):
    name, options = CASES[case]
    base = checkpoint(name)
    expected = save_adapter(base, tmp_path / "adapter", **options)
    merged = convert_and_load(base, tmp_path)
    assert_same_output(merged, expected)
    if name == TIED:
        assert merged.config.tie_word_embeddings == (case in STILL_TIED)

    shardkit.convert(tmp_path / "adapter", tmp_path / "tp3", 3)
    shardkit.verify(tmp_path / "tp3", against=tmp_path / "merged")
    shardkit.verify(tmp_path / "tp3", against=base, adapter=tmp_path / "adapter")


def test_torch_thread_count_is_restored(source, tmp_path):
    thread_count = torch.get_num_threads()
    save_adapter(source, tmp_path / "adapter")
    shardkit.convert(tmp_path / "adapter", tmp_path / "out", 2)
    assert torch.get_num_threads() == thread_count


def test_loaded_shards_match_peft(checkpoint, tmp_path):
    options = CASES["tied, resized, saved head"][1]
    expected = save_adapter(checkpoint(TIED), tmp_path / "adapter", **options)
    shardkit.convert(tmp_path / "adapter", tmp_path / "out", 1)
    assert_same_output(shardkit.load(tmp_path / "out", device="cpu"), expected)


def test_classification_adapter_adds_its_head(source, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(source, num_labels=5)
    expected = save_adapter(source, tmp_path / "adapter", model=model, task_type="SEQ_CLS")
    assert_same_output(convert_and_load(source, tmp_path), expected)
    shardkit.verify(tmp_path / "out", against=tmp_path / "adapter")


@pytest.mark.parametrize("text_only", [False, True])
def test_multimodal_adapter_with_a_convolution_matches_peft(text_only, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = LlavaConfig(
        text_config=sizes | {"model_type": "llama", "vocab_size": 211},
        vision_config=sizes | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        image_token_id=210,
        vision_feature_layer=-1,
    )
    LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    options = {"target_modules": ["patch_embedding", "q_proj"], "use_dora": True}
    options |= {"modules_to_save": VOCABULARY, "vocab_size": 230}
    expected = save_adapter(tmp_path / "base", tmp_path / "adapter", **options)
    merged = convert_and_load(tmp_path / "base", tmp_path, text_only=text_only)
    assert_same_output(merged, expected)
    shardkit.verify(tmp_path / "out", against=tmp_path / "adapter")
    if not text_only:
        inputs = {"input_ids": torch.full((1, 4), 210), "pixel_values": torch.randn(1, 3, 8, 8)}
        torch.testing.assert_close(merged(**inputs)[0], expected(**inputs)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"vocab_size": 230, "modules_to_save": ["lm_head"]}])
def test_adapter_of_the_causal_lm_applies_to_its_multimodal_base(options, tmp_path):
    base = tmp_path / "base"
    build_multimodal_model("gemma3").save_pretrained(base)
    shardkit.convert(base, tmp_path / "text", 1, text_only=True)
    text_checkpoint = shardkit.merge(tmp_path / "text", tmp_path / "text-checkpoint")
    expected = save_adapter(text_checkpoint, tmp_path / "adapter", **options)
    with pytest.raises(ShardkitError, match="with --text-only"):
        convert_and_load(base, tmp_path)
    assert_same_output(convert_and_load(base, tmp_path, text_only=True), expected)
    shardkit.verify(tmp_path / "out", against=base, adapter=tmp_path / "adapter")


def test_adapter_of_the_base_model_class_applies_under_a_head(source, tmp_path):
    expected = save_adapter(source, tmp_path / "adapter", model=AutoModel.from_pretrained(source))
    assert_same_output(convert_and_load(source, tmp_path).model, expected)


def test_adapter_with_per_expert_and_renamed_keys_matches_peft(checkpoint, tmp_path):
    """transformers 4 had one module per expert, so adapters of that time use its keys."""
    base = checkpoint("mixtral")
    save_adapter(base, tmp_path / "adapter", target_modules=["q_proj"])
    weights = {}
    for key, tensor in load_file(base / "model.safetensors").items():
        if "block_sparse_moe" in key:
            prefix = f"base_model.model.{key.removesuffix('.weight')}"
            weights[f"{prefix}.lora_A.weight"] = 0.1 * torch.randn(4, tensor.shape[1])
            weights[f"{prefix}.lora_B.weight"] = 0.1 * torch.randn(tensor.shape[0], 4)
    edit_adapter_weights(tmp_path / "adapter", lambda existing: existing | weights)
    edit_adapter_config(tmp_path / "adapter", target_modules=["q_proj", "gate", "w1", "w2", "w3"])
    expected = peft.PeftModel.from_pretrained(load_reference_model(base), tmp_path / "adapter")
    assert_same_output(convert_and_load(base, tmp_path), expected)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_merged_values_are_rounded_once_to_the_output_dtype(dtype, source, tmp_path):
    load_reference_model(source, torch.bfloat16).save_pretrained(source)
    model = save_adapter(source, tmp_path / "adapter", modules_to_save=["lm_head"])
    convert_and_load(source, tmp_path, dtype=dtype)
    expected = model.merge_and_unload().to(getattr(torch, dtype or "bfloat16")).state_dict()
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), dict(expected))
    shardkit.verify(tmp_path / "out", against=tmp_path / "adapter")


def test_pickled_adapter_gives_the_same_parts(source, tmp_path):
    model = save_adapter(source, tmp_path / "adapter")
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    for name in ("adapter", "pickled"):
        shardkit.convert(tmp_path / name, tmp_path / f"{name}-out", 2)
    assert list_part_names(tmp_path / "pickled-out") == list_part_names(tmp_path / "adapter-out")


def test_tokenizer_of_the_adapter_replaces_that_of_the_base(checkpoint_with_tokenizer, tmp_path):
    base = shutil.copytree(checkpoint_with_tokenizer, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    (base / "chat_template.jinja").write_text("base")
    save_adapter(base, tmp_path / "adapter", vocab_size=212)
    shardkit.convert(tmp_path / "adapter", tmp_path / "inherited", 2)
    assert AutoTokenizer.from_pretrained(tmp_path / "inherited").chat_template == "base"

    tokenizer.add_tokens(["added"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    shardkit.convert(tmp_path / "adapter", tmp_path / "out", 2)
    actual = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (actual.encode("added"), actual.chat_template) == ([211], None)


def test_manifest_records_the_adapter_through_resharding(source, shards, tmp_path):
    save_adapter(source, tmp_path / "my-lora")
    arguments = ["convert", source, tmp_path / "out", "--tp=2", "--adapter", tmp_path / "my-lora"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    shardkit.convert(tmp_path / "out", tmp_path / "resharded", 3)
    manifest = json.loads((tmp_path / "resharded/shardkit.json").read_text())
    assert (manifest["adapter"]["id"], manifest["format_version"]) == ("my-lora", 2)
    plain_manifest = json.loads((shards / "shardkit.json").read_text())
    assert "adapter" not in plain_manifest and plain_manifest["format_version"] == 1


def test_retrained_adapter_is_detected(source, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(source, adapter)
    shardkit.convert(adapter, tmp_path / "out", 2)
    shardkit.convert(source, tmp_path / "out", 2, adapter=adapter)
    with pytest.raises(ShardkitError, match=r"(?s)q_proj.*pass the adapter with --adapter"):
        shardkit.verify(tmp_path / "out", against=source)
    edit_adapter_config(adapter, lora_alpha=7)
    with pytest.raises(ShardkitError, match=r"differs from the source in .*q_proj"):
        shardkit.verify(tmp_path / "out", against=adapter)
    with pytest.raises(ShardkitError, match="different or corrupt shards"):
        shardkit.convert(adapter, tmp_path / "out", 2)


@pytest.mark.parametrize("case", ["dora", "conv1d dora", "tied, saved head", "experts"])
def test_streamed_base_is_downloaded_once_and_released(
    case, hub, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 20_000)
    monkeypatch.setattr(download_buffer, "PREFETCH_BYTES", 100_000)
    name, options = CASES[case]
    base = checkpoint(name)
    save_adapter(base, tmp_path / "adapter", **options)
    shardkit.convert(tmp_path / "adapter", tmp_path / "expected", 3)
    hub.add("org/base", read_directory(base))
    segments = []

    def list_segments(*_):
        segments[:] = (tmp_path / "out").glob("*/window/*")

    monkeypatch.setattr(
        "shardkit.conversion.planner.ConversionPlan.check_inputs_unchanged", list_segments
    )
    shardkit.convert("org/base", tmp_path / "out", 3, adapter=tmp_path / "adapter")
    assert list_part_names(tmp_path / "out") == list_part_names(tmp_path / "expected")
    assert hub.count_weight_bytes_sent() < 1.001 * (base / "model.safetensors").stat().st_size
    assert segments == []
    shardkit.verify(tmp_path / "out", against="org/base", adapter=tmp_path / "adapter")


def test_hub_adapter_finds_its_base_and_appears_in_the_card(hub, source, tmp_path):
    save_adapter(source, tmp_path / "adapter")
    edit_adapter_config(tmp_path / "adapter", base_model_name_or_path="org/base")
    hub.add("org/base", read_directory(source))
    card = {"README.md": b"---\nlicense: mit\n---\n"}
    commit = hub.add("org/lora", read_directory(tmp_path / "adapter") | card)
    assert shardkit.convert("org/lora", tmp_path / "out", 2).source == "org/base"

    edit_adapter_config(tmp_path / "adapter", lora_alpha=7)
    hub.add("org/lora", read_directory(tmp_path / "adapter"))
    shardkit.verify(tmp_path / "out", against="org/lora")
    shardkit.verify(tmp_path / "out", against="org/base", adapter="org/lora")
    shardkit.push(tmp_path / "out", "org/shards")
    text = hub.repos["org/shards"].files["README.md"].decode()
    assert f"adapter `org/lora` at commit `{commit}`" in text and "license, `mit`," in text


@pytest.mark.parametrize("changes_adapter", [False, True])
def test_interrupted_conversion_resumes_only_with_the_same_adapter(
    changes_adapter, hub, source, tmp_path, monkeypatch
):
    adapter = tmp_path / "adapter"
    save_adapter(source, adapter, use_dora=True)
    hub.add("org/base", read_directory(source))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shardkit.conversion.writer.commit_shards", interrupt)
        shardkit.convert("org/base", tmp_path / "out", 2, adapter=adapter)
    for path in (tmp_path / "out").glob("*/files/rank-00001/*"):
        path.unlink()
    if changes_adapter:
        edit_adapter_config(adapter, lora_alpha=7)
    totals = set()
    summary = shardkit.convert(
        "org/base",
        tmp_path / "out",
        2,
        adapter=adapter,
        progress=lambda _, total: totals.add(total),
    )
    assert (totals.pop() > summary.model_bytes) == changes_adapter
    shardkit.verify(tmp_path / "out", against=source, adapter=adapter)


def change_config(**changes):
    return lambda directory: edit_adapter_config(directory, **changes)


def change_weights(change):
    return lambda directory: edit_adapter_weights(directory, change)


def map_weights(function):
    return change_weights(lambda weights: {key: function(each) for key, each in weights.items()})


def add_weight(name, *shape):
    return change_weights(lambda weights: weights | {f"base_model.model.{name}": torch.ones(shape)})


def filter_weights(omitted):
    return change_weights(lambda weights: {k: v for k, v in weights.items() if omitted not in k})


# name: (the change to the adapter's directory, the expected message)
INVALID_ADAPTERS = {
    "other method": (change_config(peft_type="IA3"), "peft_type=IA3"),
    "activated lora": (change_config(alora_invocation_tokens=[5]), "alora_invocation_tokens"),
    "pissa": (change_config(init_lora_weights="pissa"), "init_lora_weights=pissa"),
    "invalid pattern": (change_config(rank_pattern={"(": 2}), "rank_pattern.*regular expression"),
    "wrong rank": (change_config(r=8), r"has the shape \[4, 96\].*\[8, 96\]"),
    "no magnitude": (change_config(use_dora=True), "use_dora=True"),
    "no base": (change_config(base_model_name_or_path=None), "BASE OUT --adapter"),
    "moved base": (change_config(base_model_name_or_path="./moved"), "moved.*BASE OUT --adapter"),
    "deeper base": (filter_weights("layers.1."), "layers.1.self_attn.q_proj.*no weights"),
    "one factor": (filter_weights("lora_B"), r"\['A'\]"),
    "empty": (filter_weights("lora"), "no LoRA weights"),
    "not gathered": (map_weights(lambda _: torch.empty(0)), "ZeRO-3"),
    "diverged": (map_weights(lambda each: each * torch.nan), "_proj.weight has .* NaN"),
    "unknown parameter": (add_weight("score.weight", 2, 96), "has no score.weight"),
    "unknown variant": (add_weight("lm_head.lora_E", 2), "lora_E, which is not part of LoRA"),
    "wrong width": (add_weight("model.norm.weight", 64), r"norm.weight has the shape \[64\]"),
    "half resized": (add_weight("lm_head.weight", 230, 96), "embed_tokens.weight needs the shape"),
    "ambiguous base": (
        lambda directory: (directory / "model.safetensors").touch(),
        "both model weights and a PEFT adapter",
    ),
}


@pytest.mark.parametrize("case", INVALID_ADAPTERS)
def test_invalid_adapter_is_rejected_by_name(case, checkpoint, tmp_path):
    change, message = INVALID_ADAPTERS[case]
    save_adapter(checkpoint("llama"), tmp_path / "adapter")
    change(tmp_path / "adapter")
    with pytest.raises(ShardkitError, match=message):
        shardkit.convert(tmp_path / "adapter", tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


def test_wrong_base_is_rejected(source, shards, checkpoint, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(source, adapter)
    for base, message in {
        checkpoint("gpt2"): "GPT2LMHeadModel has no module model.layers.0",
        checkpoint("qwen2"): r"B of model.layers.0.self_attn.v_proj has the shape \[96, 4\]",
        shards: "contains shards",
    }.items():
        with pytest.raises(ShardkitError, match=message):
            shardkit.convert(base, tmp_path / "out", 2, adapter=adapter)
    with pytest.raises(ShardkitError, match="Merge it with `shardkit convert`"):
        shardkit.export(adapter, tmp_path / "out", 2)


def test_adapter_beside_its_base_is_merged_on_request(source, tmp_path):
    expected = save_adapter(source, source)
    shardkit.convert(source, tmp_path / "out", 1, adapter=source)
    assert_same_output(shardkit.load(tmp_path / "out", device="cpu"), expected)

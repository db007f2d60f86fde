"""Converting multimodal checkpoints, with and without `text_only` and `architecture`."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from shardkit.model.family_lookup import find_family
from shardkit.model.introspection import create_model_spec
from shardkit.plan.families import REGISTERED_FAMILIES
from shardkit.plan.family import Family
from shardkit.shards.reader.shard_reader import ShardReader
from tests.utils.files import read_directory
from tests.utils.models import build_model, make_prompts
from tests.utils.tiny_multimodal import build_multimodal_model

INPUTS = make_prompts([9], vocab_size=100)
PROCESSOR_FILES = [
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
]


def read_manifest(directory):
    with ShardReader(directory) as reader:
        return reader.manifest


def test_multimodal_checkpoint_round_trips_with_its_processor_files(tmp_path):
    source = tmp_path / "source"
    build_multimodal_model("llava").save_pretrained(source)
    (source / "qformer_tokenizer").mkdir()
    for name in [*PROCESSOR_FILES, "qformer_tokenizer/tokenizer_config.json"]:
        (source / name).write_text("{}")
    shardkit.convert(source, tmp_path / "tp2", 2)
    shardkit.convert(tmp_path / "tp2", tmp_path / "tp3", 3)
    shardkit.verify(tmp_path / "tp3", against=source)
    sharded_names = [name for name, t in read_manifest(tmp_path / "tp3").tensors.items() if t.split]
    assert "model.language_model.layers.0.mlp.up_proj.weight" in sharded_names
    assert all(name.startswith(("model.language_model.", "lm_head.")) for name in sharded_names)
    merged = shardkit.merge(tmp_path / "tp3", tmp_path / "merged")
    assert read_directory(merged).keys() == read_directory(source).keys()
    actual, expected = (load_file(each / "model.safetensors") for each in (merged, source))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [
        ("gemma3", "Gemma3ForCausalLM"),
        ("mistral3", "MistralForCausalLM"),
        ("qwen3_5_moe", "Qwen3_5MoeForCausalLM"),
    ],
)
def test_text_only_writes_the_causal_lm(model_type, class_name, tmp_path):
    source = tmp_path / "source"
    model = build_multimodal_model(model_type)
    model.save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    shardkit.convert(source, tmp_path / "full", 3)
    shardkit.convert(source, tmp_path / "text", 2, text_only=True)
    shardkit.convert(tmp_path / "full", tmp_path / "resharded", 2, text_only=True)
    manifest = read_manifest(tmp_path / "text")
    assert manifest == read_manifest(tmp_path / "resharded")
    assert (manifest.architecture, manifest.unused) == (class_name, {})
    assert "preprocessor_config.json" not in manifest.files
    shardkit.verify(tmp_path / "text", against=source)

    merged = shardkit.merge(tmp_path / "text", tmp_path / "merged")
    text_model, report = transformers.AutoModelForCausalLM.from_pretrained(
        merged, output_loading_info=True
    )
    assert type(text_model).__name__ == class_name and not any(report.values())
    torch.testing.assert_close(text_model(**INPUTS).logits, model(**INPUTS).logits)


def test_text_only_shards_are_compared_with_the_source(tmp_path):
    source = tmp_path / "source"
    output_directory = tmp_path / "out"
    model = build_multimodal_model("llava")
    model.save_pretrained(source)
    shardkit.convert(source, output_directory, 2, text_only=True)
    model.save_pretrained(source)  # The same values in newer files.
    shardkit.convert(source, output_directory, 2, text_only=True)
    with pytest.raises(ShardkitError, match="contains different"):
        shardkit.convert(source, output_directory, 2)
    model.lm_head.weight[3, 3] += 1
    model.save_pretrained(source)
    with pytest.raises(ShardkitError, match=r"lm_head\.weight"):
        shardkit.verify(output_directory, against=source)


@pytest.mark.parametrize("options", [{"text_only": True}, {"architecture": "LlavaModel"}])
def test_interrupted_conversion_resumes(options, tmp_path):
    source = tmp_path / "source"
    build_multimodal_model("llava").save_pretrained(source)
    with (
        mock.patch("shardkit.conversion.writer.commit_shards", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        shardkit.convert(source, tmp_path / "resumed", 2, **options)
    shardkit.convert(source, tmp_path / "resumed", 2, **options)
    shardkit.convert(source, tmp_path / "expected", 2, **options)
    assert read_manifest(tmp_path / "resumed") == read_manifest(tmp_path / "expected")
    shardkit.verify(tmp_path / "resumed", against=source)


def test_text_only_ignores_a_token_id_outside_the_vocabulary(tmp_path):
    model = build_multimodal_model("idefics3")
    model.config.pad_token_id = transformers.Idefics3Config().pad_token_id
    model.save_pretrained(tmp_path / "source")
    shardkit.convert(tmp_path / "source", tmp_path / "out", 2, text_only=True)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.pad_token_id == model.config.text_config.pad_token_id


def test_text_only_is_rejected_without_a_causal_lm_class(tmp_path):
    build_multimodal_model("qwen3_vl").save_pretrained(tmp_path / "source")
    with pytest.raises(ShardkitError, match=r"no class for qwen3_vl_text\. Omit --text-only"):
        shardkit.convert(tmp_path / "source", tmp_path / "out", 2, text_only=True)


def test_text_only_has_no_effect_on_a_text_model(source, shards, tmp_path):
    shardkit.convert(source, tmp_path / "out", 2, text_only=True)
    assert read_manifest(tmp_path / "out").files == read_manifest(shards).files


def test_architecture_overrides_the_config(tmp_path):
    source = tmp_path / "source"
    class_name = "LlamaForSequenceClassification"
    model = build_model("llama", transformers.AutoModelForSequenceClassification)
    model.save_pretrained(source)
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(source)
    with pytest.raises(ShardkitError, match=r"lacks lm_head\.weight"):
        shardkit.convert(source, tmp_path / "tp2", 2)
    with pytest.raises(ShardkitError, match="no class LlamaForNothing"):
        shardkit.convert(source, tmp_path / "tp2", 2, architecture="LlamaForNothing")
    with pytest.raises(ShardkitError, match="'GemmaForCausalLM' is not a class for"):
        shardkit.convert(source, tmp_path / "tp2", 2, architecture="GemmaForCausalLM")
    shardkit.convert(source, tmp_path / "tp2", 2, architecture=class_name)
    shardkit.convert(tmp_path / "tp2", tmp_path / "tp3", 3)
    assert read_manifest(tmp_path / "tp3").architecture == class_name
    shardkit.verify(tmp_path / "tp3", against=source)
    merged = shardkit.merge(tmp_path / "tp3", tmp_path / "merged")
    assert json.loads((merged / "config.json").read_text())["architectures"] == [class_name]


def test_multimodal_family_has_no_kernels_and_yields_to_a_registered_one():
    model = build_multimodal_model("llava")
    assert find_family(create_model_spec(model)).kernels is None
    family = Family(())
    with mock.patch.dict(REGISTERED_FAMILIES, llava=family):
        model_spec = create_model_spec(model)
        assert (model_spec.prefix, find_family(model_spec)) == ("model.", family)

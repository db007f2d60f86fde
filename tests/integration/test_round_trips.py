"""Merging, resharding, and loading at a different TP size."""

import json
import logging
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_weights, flip_byte, get_part_path, read_directory
from tests.utils.models import MODELS, build_model, load_reference_model, make_prompts
from tests.utils.reference import (
    DEVICES,
    assert_matches_reference,
    compare_with_reference,
)
from tests.utils.tiny_configs import build_tiny_model


def load_all_tensors(directory):
    return {k: t for path in directory.glob("*.safetensors") for k, t in load_file(path).items()}


def assert_bit_identical(directory, source):
    actual = load_all_tensors(directory)
    expected = load_all_tensors(source)
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (actual[key], tensor))), key


def check_round_trips(source, first_tp, second_tp, directory):
    shardkit.convert(source, directory / "first", first_tp)
    shardkit.verify(directory / "first", against=source)
    assert_bit_identical(shardkit.merge(directory / "first", directory / "merged"), source)
    shardkit.convert(directory / "first", directory / "resharded", second_tp)
    shardkit.convert(source, directory / "direct", second_tp)
    assert read_directory(directory / "resharded") == read_directory(directory / "direct")


@settings(max_examples=40)
@given(
    name=st.sampled_from(["llama", "llama-gqa-tied", "phi3", "mixtral", "gpt2", "falcon-40b"]),
    kv_head_count=st.integers(1, 4),
    group_size=st.integers(1, 3),
    head_size=st.sampled_from([2, 6, 8]),
    vocab_size=st.integers(3, 300),
    intermediate_size=st.integers(12, 130),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    data=st.data(),
)
def test_random_shapes_round_trip(
    tmp_path_factory,
    name,
    kv_head_count,
    group_size,
    head_size,
    vocab_size,
    intermediate_size,
    dtype,
    data,
):
    directory = tmp_path_factory.mktemp("random")
    head_count = kv_head_count * group_size
    sizes = {"num_attention_heads": head_count, "hidden_size": head_count * head_size}
    sizes |= {"num_kv_heads" if "falcon" in name else "num_key_value_heads": kv_head_count}
    model = build_model(name, vocab_size=vocab_size, intermediate_size=intermediate_size, **sizes)
    model.to(dtype).save_pretrained(directory / "source")
    first_tp, second_tp = (data.draw(st.integers(1, head_count)) for _ in range(2))
    check_round_trips(directory / "source", first_tp, second_tp, directory)


@pytest.mark.parametrize(
    "name", {model_type: name for name, (model_type, _) in MODELS.items()}.values()
)
def test_each_family_round_trips(name, checkpoint, tmp_path):
    check_round_trips(checkpoint(name), 3, 2, tmp_path)


@pytest.mark.skipif("lara_mini" not in CONFIG_MAPPING, reason="needs a newer transformers")
def test_source_tensor_split_across_parameters_round_trips(tmp_path):
    build_tiny_model("lara_mini").save_pretrained(tmp_path / "source")
    check_round_trips(tmp_path / "source", 2, 3, tmp_path)
    records = json.loads((tmp_path / "first" / "shardkit.json").read_text())["tensors"].values()
    assert any(any(p[1]) for record in records for p in record["placements"] or ())


def test_unprefixed_tied_and_unused_keys_round_trip(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("llama-gqa-tied"), tmp_path / "source")
    extras = {"value_head.weight": torch.tensor([float("nan"), -0.0]), "steps": torch.tensor(7)}

    def edit_keys(weights):
        extras["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        return {key.removeprefix("model."): tensor for key, tensor in weights.items()} | extras

    edit_weights(source, edit_keys)
    check_round_trips(source, 4, 3, tmp_path)


def test_transformers_and_accelerate_load_merged_checkpoint(
    checkpoint, make_shards, tmp_path, monkeypatch
):
    monkeypatch.setattr("shardkit.conversion.exporters.huggingface.MAX_FILE_BYTES", 300_000)
    source = checkpoint("mixtral")
    merged = shardkit.merge(make_shards(source, 3, "bfloat16"), tmp_path / "merged")
    assert len(list(merged.glob("model-*-of-*.safetensors"))) > 3
    expected = load_reference_model(source, torch.bfloat16)(**make_prompts([6])).logits
    for options in ({}, {"device_map": "auto", "max_memory": {"cpu": "1GB"}}):
        model = AutoModelForCausalLM.from_pretrained(merged, **options)
        assert torch.equal(model(**make_prompts([6])).logits, expected)
    shardkit.verify(make_shards(source, 3, "bfloat16"), against=merged)


def test_merge_rejects_non_empty_directory(shards, source, tmp_path):
    original_files = read_directory(tmp_path)
    for out in (source, shards):
        with pytest.raises(ShardkitError, match="not empty"):
            shardkit.merge(shards, out)
    assert read_directory(tmp_path) == original_files


def test_corruption_is_not_propagated(shards, tmp_path):
    flip_byte(get_part_path(shards, 1), -5)
    for command in (
        partial(shardkit.merge, shards, tmp_path / "merged"),
        partial(shardkit.convert, shards, tmp_path / "resharded", 3),
        partial(shardkit.load, shards, device="cpu"),
    ):
        with pytest.raises(ShardkitError, match="rank-00001/") as caught:
            command()
        assert "checksums" in str(caught.value)
    assert not (tmp_path / "merged" / "config.json").exists()
    assert not (tmp_path / "resharded" / "shardkit.json").exists()


@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt2", "mixtral", "t5"])
@pytest.mark.parametrize(("stored_tp", "runtime_tp"), [(4, 3), (2, 1), (1, 2), (None, 2)])
def test_load_at_different_tp_size_matches_reference(
    stored_tp, runtime_tp, name, checkpoint, make_shards, ranks
):
    source = checkpoint(name)
    location = make_shards(source, stored_tp) if stored_tp else source
    assert_matches_reference(ranks(runtime_tp).run(compare_with_reference, source, location))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored_tp", [3, None])
def test_reshard_on_load_matches_reference_and_logs_one_hint(
    stored_tp, device, checkpoint, make_shards, caplog
):
    source = checkpoint("llama", vocab_size=70_001)
    location = make_shards(source, stored_tp) if stored_tp else source
    with caplog.at_level(logging.INFO, "shardkit"):
        engine = shardkit.load(location, device=device, dtype="float16")
    assert caplog.text.count(f"shardkit convert {location} OUT --tp 1 --dtype float16") == 1
    assert engine.kernel_inject == (device == "cuda")
    expected = load_reference_model(source, torch.float16).state_dict()
    assert all(torch.equal(t.cpu(), expected[k]) for k, t in engine.module.state_dict().items())

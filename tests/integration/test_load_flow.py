"""What a load builds and keeps, and how a model passed as `model=` keeps its settings."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig, LlamaModel

import shardkit
from shardkit import ShardkitError
from tests.utils import fake_op
from tests.utils.files import edit_weights
from tests.utils.models import build_model


@pytest.mark.parametrize("stored_tp", [1, 2, None], ids=["shards", "resharded", "checkpoint"])
@pytest.mark.parametrize("has_user_model", [False, True])
def test_load_builds_one_meta_model(stored_tp, has_user_model, checkpoint, make_shards):
    """With `model=`, one reference serves both the dtypes and the fused kernels, and a source that
    is sharded on load also needs its own model."""
    source = checkpoint("llama", hidden_size=192)
    location = make_shards(source, stored_tp) if stored_tp else source
    with torch.device("meta"):
        model = build_model("llama", hidden_size=192) if has_user_model else None
    with mock.patch.object(
        LlamaModel, "__init__", autospec=True, side_effect=LlamaModel.__init__
    ) as constructor:
        engine = fake_op.load(location, model=model, dtype="bfloat16")
    assert constructor.call_count == (2 if has_user_model and stored_tp != 1 else 1)
    assert engine.kernel_inject
    assert engine.load_plan.count_bytes(0) == sum(each.nbytes for each in engine.parameters())


@pytest.mark.parametrize("stored_tp", [2, None], ids=["resharded", "checkpoint"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_attention_heads": 2}, "head counts of model.layers.0.self_attn"),
        ({"num_hidden_layers": 1}, "no parameter for model.layers.1"),
    ],
)
def test_user_model_must_match_a_source_that_is_sharded_on_load(
    changes, message, stored_tp, checkpoint, make_shards
):
    source = checkpoint("llama")
    with torch.device("meta"):
        model = build_model("llama", **changes)
    with pytest.raises(ShardkitError, match=message):
        shardkit.load(make_shards(source, 2) if stored_tp else source, model=model, device="cpu")


def test_unused_tensors_do_not_select_the_dtype(source):
    edit_weights(source, lambda weights: weights | {"extra": torch.zeros(10**6).bfloat16()})
    assert shardkit.load(source, device="cpu").dtype == torch.float32


def test_settings_assigned_to_both_configs_are_kept(source):
    GenerationConfig(eos_token_id=[2, 7], repetition_penalty=1.5).save_pretrained(source)
    with torch.device("meta"):
        model = build_model("llama")
    model.config.eos_token_id = model.generation_config.eos_token_id = 5
    actual = shardkit.load(source, model=model, device="cpu").generation_config
    assert (actual.eos_token_id, actual.repetition_penalty) == (5, 1.5)


def test_peft_rejects_the_engine_in_place_of_its_model(source):
    engine = shardkit.load(source, device="cpu")
    with pytest.raises(ShardkitError, match=r"Pass engine\.module"):
        get_peft_model(engine, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))


def add_pooling_module(directory):
    (directory / "modules.json").write_text(json.dumps([{"path": "1_Pooling"}]))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text("{}")


def test_resharding_keeps_nested_auxiliary_files(source, tmp_path):
    add_pooling_module(source)
    shardkit.convert(source, tmp_path / "tp2", 2)
    shardkit.convert(tmp_path / "tp2", tmp_path / "tp1", 1)
    assert (tmp_path / "tp1/1_Pooling/config.json").read_text() == "{}"


def test_push_accepts_a_tp_size_with_more_optional_files(hub, source, tmp_path):
    shardkit.convert(source, tmp_path / "tp1", 1)
    shardkit.push(tmp_path / "tp1", "org/shards")
    add_pooling_module(source)
    shardkit.convert(source, tmp_path / "tp2", 2)
    shardkit.push(tmp_path / "tp2", "org/shards")
    shutil.copy(source / "modules.json", source / "LICENSE")
    shardkit.convert(source, tmp_path / "tp3", 3)
    with pytest.raises(ShardkitError, match="they differ in LICENSE"):
        shardkit.push(tmp_path / "tp3", "org/shards")

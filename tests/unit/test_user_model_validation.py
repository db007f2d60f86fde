"""Values of `model=` that `load` rejects."""

import re

import pytest
import torch
import transformers

import shardkit
from shardkit import ShardkitError
from tests.utils.models import build_model


@pytest.mark.parametrize(
    ("config_overrides", "message"),
    [
        ({"num_hidden_layers": 3}, "needs model.layers.2"),
        ({"num_hidden_layers": 1}, "no parameter for model.layers.1"),
        ({"intermediate_size": 8}, "[8, 96] in LlamaForCausalLM and [168, 96] in the shards"),
        ({"num_attention_heads": 2}, "head counts of model.layers.0.self_attn"),
    ],
)
def test_mismatched_meta_model_is_rejected(config_overrides, message, checkpoint, make_shards):
    with torch.device("meta"):
        model = build_model("llama", **config_overrides)
    with pytest.raises(ShardkitError, match=re.escape(message)) as error:
        shardkit.load(make_shards(checkpoint("llama"), 1), model=model, device="cpu")
    assert "convert again" not in str(error.value)


def test_materialized_model_is_rejected(checkpoint, make_shards):
    shards = make_shards(checkpoint("llama"), 1)
    with pytest.raises(ShardkitError, match=re.escape("has values already in lm_head.weight")):
        shardkit.load(shards, model=build_model("llama"), device="cpu")


def test_model_class_is_rejected(checkpoint, make_shards):
    shards = make_shards(checkpoint("llama"), 1)
    with pytest.raises(ShardkitError, match="not a class"):
        shardkit.load(shards, model=transformers.LlamaForCausalLM, device="cpu")


def test_uninitialized_buffer_is_rejected(checkpoint, make_shards):
    with torch.device("meta"):
        model = build_model("llama")
        model.model.register_buffer("table", torch.ones(4), persistent=False)
    with pytest.raises(ShardkitError, match=re.escape("model.table")):
        shardkit.load(make_shards(checkpoint("llama"), 1), model=model, device="cpu")

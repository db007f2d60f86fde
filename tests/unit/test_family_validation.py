"""Models and family declarations that `convert` rejects."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import transformers

import shardkit
from shardkit import ShardkitError
from shardkit.families import Family
from shardkit.plan.families import REGISTERED_FAMILIES
from shardkit.plan.families.llama import GATED_MLP, GQA


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("codegen", {}, "no separate q, k and v"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
    ],
)
def test_unsupported_model_is_rejected_with_reason(model_type, settings, message, tmp_path):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(ShardkitError, match=re.escape(message)):
        shardkit.convert(tmp_path, tmp_path / "out", 2, dry_run=True)


def test_unknown_tp_plan_style_is_rejected(tmp_path, monkeypatch):
    config = transformers.OlmoConfig
    plan = config.base_model_tp_plan | {"layers.*.mlp.up_proj": "diagonal"}
    monkeypatch.setattr(config, "base_model_tp_plan", plan)
    config().save_pretrained(tmp_path)
    with pytest.raises(ShardkitError, match="'diagonal'"):
        shardkit.convert(tmp_path, tmp_path / "out", 2, dry_run=True)


INVALID_FAMILIES = {
    "model.layer.*.mlp": lambda: Family((replace(GATED_MLP, path="layer.*.mlp"),)),
    "gate_proj has the MLP's intermediate size": lambda: Family(
        (replace(GATED_MLP, inputs=("up_proj",)),)
    ),
    "no tensor sink": lambda: Family((replace(GQA, per_head={"sink": 0}),)),
    "query or kv": lambda: Family((replace(GQA, inputs=("q_proj",)),)),
    "heads or kv_heads": lambda: Family((replace(GQA, follows={"num_heads": "head"}),)),
    "tuple of": lambda: Family(GQA),
    "takes a Family": lambda: (GQA, GATED_MLP),
}


@pytest.mark.parametrize("message", INVALID_FAMILIES)
def test_invalid_family_is_rejected(message, source, tmp_path):
    with (
        mock.patch.dict(REGISTERED_FAMILIES),
        pytest.raises(ShardkitError, match=re.escape(message)),
    ):
        shardkit.register_family("llama", INVALID_FAMILIES[message]())
        shardkit.convert(source, tmp_path / "out", 2)

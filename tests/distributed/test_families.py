"""Families derived from base_model_tp_plan, task heads, registered families and remote code."""

import os
import re
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import shardkit
from shardkit import ShardkitError
from shardkit.plan.families import REGISTERED_FAMILIES
from tests.utils.files import edit_config
from tests.utils.models import build_model, load_reference_model, make_prompts
from tests.utils.reference import (
    assert_matches_reference,
    compare_models,
    compare_with_reference,
    get_error_message,
    get_load_error,
)
from tests.utils.tiny_configs import build_tiny_model
from tools import sweep
from tools.plan_large_models import LARGE_MODELS, plan_from_config


@pytest.mark.parametrize(
    "model_type", ["cohere2", "glm4", "glm4_moe", "granite_swa", "minicpm3", "qwen3_next"]
)
def test_derived_family_matches_reference(model_type, ranks, tmp_path):
    assert sweep.check(model_type, ranks, tmp_path)[0] == "passed"


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("llama", "AutoModel"),
        ("llama", "AutoModelForSequenceClassification"),
        ("bert", "AutoModel"),
        ("bert", "AutoModelForSequenceClassification"),
        ("bert", "AutoModelForTokenClassification"),
        ("t5", "AutoModel"),
        ("t5", "AutoModelForTextEncoding"),
    ],
)
def test_task_head_matches_checkpoint_architecture(name, auto_class, ranks, tmp_path):
    model = build_model(name, getattr(transformers, auto_class), num_labels=5)
    model.save_pretrained(tmp_path / "source")
    summary = shardkit.convert(tmp_path / "source", tmp_path / "out", 2)
    assert summary.architecture == type(model).__name__
    assert_matches_reference(
        ranks(2).run(compare_with_reference, tmp_path / "source", tmp_path / "out")
    )


def call_with_family_file(path, function, *args):
    with (
        mock.patch.dict(os.environ, SHARDKIT_FAMILIES=str(path)),
        mock.patch.dict(REGISTERED_FAMILIES),
        mock.patch.object(transformers.OlmoConfig, "base_model_tp_plan", None),
    ):
        return function(*args)


def test_documented_family_matches_reference(ranks, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    family_file = tmp_path / "family.py"
    source = tmp_path / "source"
    output_directory = tmp_path / "out"
    section = page.partition("## Your own family")[2]
    family_file.write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    build_tiny_model("olmo").save_pretrained(source)
    with pytest.raises(ShardkitError, match="does not know"):
        call_with_family_file("", shardkit.convert, source, output_directory, 3)
    call_with_family_file(family_file, shardkit.convert, source, output_directory, 3)
    assert_matches_reference(
        ranks(3).run(
            call_with_family_file, family_file, compare_with_reference, source, output_directory
        )
    )


REMOTE_CODE = """
    from pathlib import Path
    from transformers import LlamaConfig, LlamaForCausalLM

    Path({marker!r}).touch()

    class CustomConfig(LlamaConfig):
        model_type = "custom"
        base_model_tp_plan = dict(LlamaConfig.base_model_tp_plan)

    class CustomForCausalLM(LlamaForCausalLM):
        config_class = CustomConfig
"""


def write_remote_code(source, code):
    (source / "custom.py").write_text(textwrap.dedent(code))
    classes = {
        "AutoConfig": "custom.CustomConfig",
        "AutoModelForCausalLM": "custom.CustomForCausalLM",
    }
    edit_config(source, model_type="custom", architectures=["CustomForCausalLM"], auto_map=classes)


def test_remote_code_with_inherited_tp_plan_is_rejected(source, tmp_path):
    code = REMOTE_CODE.format(marker=str(tmp_path / "executed"))
    write_remote_code(source, re.sub(r".*base_model_tp_plan.*", "", code))
    with pytest.raises(ShardkitError, match="no base_model_tp_plan of its own"):
        shardkit.convert(source, tmp_path / "out", 2, trust_remote_code=True)


def call_with_bypassed_lm_head(shards):
    engine = shardkit.load(shards, device="cpu")
    head = engine.module.lm_head
    del engine.module.lm_head
    engine.module.lm_head = lambda hidden_states: hidden_states @ head.weight.T
    return get_error_message(engine, **make_prompts([3]))


def test_logits_that_bypass_lm_head_are_rejected(shards, ranks):
    for message in ranks(2).run(call_with_bypassed_lm_head, shards):
        assert "split_vocabulary" in message


def compare_remote_code_model(source, shards):
    engine = shardkit.load(shards, device="cpu", trust_remote_code=True)
    assert type(engine.module).__name__ == "CustomForCausalLM"
    return compare_models(engine, load_reference_model(source), make_prompts([7, 3]), 4)


def test_remote_code_runs_only_when_trusted(source, checkpoint, ranks, tmp_path):
    marker = tmp_path / "executed"
    output_directory = tmp_path / "out"
    write_remote_code(source, REMOTE_CODE.format(marker=str(marker)))
    with pytest.raises(ShardkitError, match="--trust-remote-code"):
        shardkit.convert(source, output_directory, 2)
    assert not marker.exists()

    shardkit.convert(source, output_directory, 2, trust_remote_code=True)
    marker.unlink()
    for message in ranks(2).run(get_load_error, output_directory):
        assert "--trust-remote-code" in message
    assert not marker.exists()
    assert_matches_reference(
        ranks(2).run(compare_remote_code_model, checkpoint("llama"), output_directory)
    )


@pytest.mark.parametrize(
    ("name", "tp"), [(n, tp) for n in LARGE_MODELS for tp in LARGE_MODELS[n][2]]
)
def test_large_model_is_planned_from_config_only(name, tp, tmp_path):
    summary = plan_from_config(name, tp, tmp_path)
    billions = summary.model_bytes / torch.bfloat16.itemsize / 1e9
    assert billions == pytest.approx(int(re.findall(r"(\d+)B", name)[-1]), rel=0.03)
    assert max(rank.bytes for rank in summary.ranks) <= 1.1 * summary.model_bytes / tp

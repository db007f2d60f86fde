"""The reports and task heads of shards with a merged adapter."""

import pytest
import torch
import transformers
from typer.testing import CliRunner

import shardkit
from shardkit.cli.app import app
from tests.utils.adapters import save_adapter
from tests.utils.models import load_reference_model, make_prompts


def test_inspect_names_the_adapter(source, tmp_path):
    save_adapter(source, tmp_path / "my-lora")
    assert shardkit.convert(tmp_path / "my-lora", tmp_path / "out", 2).adapter == "my-lora"
    assert "adapter  my-lora" in CliRunner().invoke(app, ["inspect", str(tmp_path / "out")]).stdout


@pytest.mark.parametrize(
    ("task_type", "suffix"),
    [("TOKEN_CLS", "ForTokenClassification"), ("QUESTION_ANS", "ForQuestionAnswering")],
)
def test_task_type_selects_the_head(task_type, suffix, checkpoint, tmp_path):
    base = checkpoint("bert")
    model = getattr(transformers, f"AutoModel{suffix}").from_pretrained(base)
    expected = save_adapter(base, tmp_path / "adapter", model=model, task_type=task_type)
    shardkit.convert(tmp_path / "adapter", tmp_path / "out", 2)
    actual = load_reference_model(shardkit.merge(tmp_path / "out", tmp_path / "merged"))
    inputs = make_prompts([9])
    torch.testing.assert_close(actual(**inputs)[0], expected(**inputs)[0], atol=1e-4, rtol=0)

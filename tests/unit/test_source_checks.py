"""Source validation that `convert` runs before it writes any output."""

import json
import re
import shutil

import pytest
import torch

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_config
from tests.utils.models import load_reference_model

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
CUSTOM_TOKENIZER = {
    "tokenizer_class": "Custom",
    "auto_map": {"AutoTokenizer": ["custom.Custom", None]},
}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("tokenizer.json", LFS_POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.model", LFS_POINTER, "tokenizer.model is a Git LFS pointer"),
        ("generation_config.json", LFS_POINTER, "generation_config.json is a Git LFS pointer"),
        ("tokenizer.json", '{"version": ', "Cannot load the tokenizer from tokenizer.json"),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json"),
        ("tokenizer_config.json", json.dumps(CUSTOM_TOKENIZER), "--trust-remote-code"),
        ("generation_config.json", '{"max_new_tokens": -1}', "max_new_tokens"),
    ],
)
def test_invalid_auxiliary_file_is_rejected_before_writing(
    name, content, expected, source, tmp_path
):
    (source / name).write_text(content)
    with pytest.raises(ShardkitError, match=re.escape(expected)):
        shardkit.convert(source, tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


def test_only_convert_prints_notices(source, tmp_path, caplog):
    edit_config(source, dtype="bfloat16")
    (source / "checkpoint-5").mkdir()
    for name in ("optimizer.pt", ".env", "checkpoint-5/config.json", "checkpoint-5/LICENSE"):
        (source / name).touch()
    shardkit.convert(source, tmp_path / "out", 1)
    notices = ["has no tokenizer", "--dtype bfloat16", "source: checkpoint-5/, optimizer.pt."]
    assert [notice for notice in notices if notice in caplog.text] == notices
    caplog.clear()
    shardkit.verify(tmp_path / "out", against=source)
    shardkit.load(source, device="cpu")
    shardkit.export(source, tmp_path / "exported", 1)
    assert not [notice for notice in notices if notice in caplog.text]


def test_complete_source_logs_no_notice(checkpoint_with_tokenizer, tmp_path, caplog):
    source = shutil.copytree(checkpoint_with_tokenizer, tmp_path / "source")
    edit_config(source, dtype="bfloat16")
    shardkit.convert(source, tmp_path / "out", 1, dtype="bfloat16")
    assert not [record for record in caplog.records if record.name == "shardkit"]


def test_merge_and_export_drop_a_stale_quantization_config(checkpoint, source, tmp_path):
    edit_config(source, quantization_config={"quant_method": "awq"})
    shardkit.convert(source, tmp_path / "out", 2)
    merged = shardkit.merge(tmp_path / "out", tmp_path / "merged")
    exported = shardkit.export(source, tmp_path / "exported", 2)
    assert "quantization_config" not in (exported / "config.json").read_text()
    expected = load_reference_model(checkpoint("llama")).state_dict()
    torch.testing.assert_close(load_reference_model(merged).state_dict(), expected, rtol=0, atol=0)
    shardkit.verify(tmp_path / "out", against=merged)

"""Malformed or malicious shards and checkpoints."""

import os
import re
import shutil

import pytest

import shardkit
from shardkit import ShardkitError
from shardkit.cli.render import print_summary
from tests.utils.files import edit_config, edit_manifest, edit_weights, read_directory


def add_file_entry(name):
    return lambda fields: fields["files"].update({name: fields["files"]["config.json"]})


def update_tensor_entry(**changes):
    return lambda fields: fields["tensors"]["model.norm.weight"].update(changes)


INVALID_MANIFESTS = {
    "absolute path": (add_file_entry("/etc/hostname"), "not a plain relative path"),
    "parent directory": (add_file_entry("shared/../../x"), "not a plain relative path"),
    "staging directory": (add_file_entry(".shardkit-staging/lock"), "not a plain relative path"),
    "part outside a rank directory": (
        add_file_entry("model.safetensors"),
        "not the name of a part",
    ),
    "tp too large": (lambda fields: fields.update(tp=10**9), "tp: Input should be less"),
    "oversized tensor": (update_tensor_entry(shape=[10**11]), "does not match the manifest"),
    "too many axes": (update_tensor_entry(shape=[1] * 1000), "at most 16"),
    "placement out of bounds": (
        update_tensor_entry(placements=[["k", [0], [0], [0], [10**11]]]),
        "are invalid for shape",
    ),
    "gap in placements": (
        update_tensor_entry(placements=[["k", [10**11], [0], [0], [96]]]),
        "do not cover every element of k",
    ),
    "newer format": (lambda fields: fields.update(format_version=3), "Upgrade shardkit"),
    "misnamed part": (add_file_entry("rank-00000/x.safetensors"), "not the name of a part"),
    "format too low": (add_file_entry("2_Dense/model.safetensors"), "format_version is 1"),
}


@pytest.mark.parametrize("case", INVALID_MANIFESTS)
def test_invalid_manifest_is_rejected(case, shards, tmp_path):
    change, message = INVALID_MANIFESTS[case]
    edit_manifest(shards, change)
    with pytest.raises(ShardkitError, match=re.escape(message)):
        shardkit.merge(shards, tmp_path / "out")


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**6},
        {"num_attention_heads": 10**9},
        {"num_labels": 10**10},
        {"model_type": "gpt2", "n_layer": 10**6},
        {"model_type": "gpt_neo", "attention_types": [[["global"], 10**12]]},
        {"model_type": "gpt_neo", "attention_types": [[["global"] * 4000, 4000]] * 10},
        {"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**12}},
    ],
    ids=lambda changes: str(changes)[:70],
)
def test_config_exceeding_size_limit_is_rejected(changes, source, tmp_path):
    edit_config(source, **changes)
    with pytest.raises(ShardkitError, match="the limit is"):
        shardkit.convert(source, tmp_path / "out", 1)


def test_unknown_activation_is_reported(source, tmp_path):
    edit_config(source, hidden_act="SILU")
    with pytest.raises(ShardkitError, match=r"from config\.json: nothing is named 'SILU'$"):
        shardkit.convert(source, tmp_path / "out", 2)


def test_model_exceeding_module_limit_is_rejected(source, tmp_path, monkeypatch):
    monkeypatch.setattr("shardkit.limits.MAX_MODULES", 20)
    with pytest.raises(ShardkitError, match="20 modules"):
        shardkit.convert(source, tmp_path / "out", 1)


def test_config_requiring_oversized_mask_is_rejected(checkpoint, tmp_path):
    source = checkpoint("gpt_neo", max_position_embeddings=64)
    source = shutil.copytree(source, tmp_path / "source")
    position_count = 100_000
    edit_config(source, max_position_embeddings=position_count)
    table_key = "transformer.wpe.weight"
    edit_weights(source, lambda w: w | {table_key: w[table_key].new_zeros(position_count, 96)})
    with pytest.raises(ShardkitError, match="computed buffers"):
        shardkit.load(source, device="cpu")


@pytest.mark.parametrize("name", ["shardkit.json", "config.json"])
@pytest.mark.parametrize("file_type", ["device", "pipe", "oversized"])
def test_special_or_oversized_file_is_rejected(file_type, name, shards):
    (shards / name).unlink()
    if file_type == "device":
        (shards / name).symlink_to("/dev/zero")
    elif file_type == "pipe":
        os.mkfifo(shards / name)
    else:
        (shards / name).touch()
        os.truncate(shards / name, 10**11)
    with pytest.raises(ShardkitError, match=re.escape(name)):
        shardkit.load(shards, device="cpu")
    (shards / name).unlink()


@pytest.mark.parametrize("link", ["rank-00000", "shared", ".shardkit-staging"])
def test_symlinks_are_followed_for_reads_and_rejected_for_writes(link, shards, source, tmp_path):
    (shards / link).mkdir(exist_ok=True)
    link_target = (shards / link).rename(tmp_path / "target")
    (shards / link).symlink_to(link_target)
    (link_target / "notes.txt").write_text("user data")
    expected = read_directory(link_target)
    shardkit.verify(shards)
    with pytest.raises(ShardkitError, match="symbolic link"):
        shardkit.convert(source, shards, 1, force=True)
    assert read_directory(link_target) == expected


def test_summary_escapes_markup_and_control_characters(shards, capsys):
    name = "[bold red]x[/]\x1b]0;title\x07"
    edit_manifest(shards, lambda fields: fields["source"].update(id=name))
    print_summary(shardkit.inspect(shards), as_json=False)
    assert r"[bold red]x[/]\x1b]0;title\x07" in capsys.readouterr().out

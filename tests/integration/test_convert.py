"""`convert` from a local checkpoint: output format, determinism and invalid input."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_config, edit_weights, read_directory
from tests.utils.models import build_model

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


def read_manifest(shards):
    return json.loads((shards / "shardkit.json").read_text())


@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt2"])
def test_parts_are_safetensors_files_matching_manifest_ranges(name, checkpoint, make_shards):
    source_tensors = load_file(checkpoint(name) / "model.safetensors")
    shards = make_shards(checkpoint(name), 3)
    manifest = read_manifest(shards)
    source_keys = {key for record in manifest["tensors"].values() for key in record["source_keys"]}
    assert source_keys == set(source_tensors)
    for rank in range(3):
        rank_tensors = {}
        for path in [*shards.glob(f"rank-{rank:05}/*"), *shards.glob("shared/*")]:
            assert (8 + int.from_bytes(path.read_bytes()[:8], "little")) % 4096 == 0
            rank_tensors |= load_file(path)
        assert rank_tensors.keys() == manifest["tensors"].keys()
        mapped_tensors = shardkit.open_shard(shards, rank)
        for key, record in manifest["tensors"].items():
            expected = source_tensors[record["source_keys"][0]]
            if split := record["split"]:
                axis = split["axis"]
                ranges = split["ranges"][rank]
                expected = torch.cat([expected.narrow(axis, a, b - a) for a, b in ranges], axis)
            assert torch.equal(rank_tensors[key], expected) and torch.equal(
                mapped_tensors[key], expected
            )


def test_tensors_spanning_blocks_and_parts_are_intact(checkpoint, tmp_path, monkeypatch):
    source = checkpoint("llama", vocab_size=30_011)
    monkeypatch.setattr("shardkit.shards.shard_layout.MAX_FILE_BYTES", 200_000)
    shardkit.convert(source, tmp_path, 2)
    sizes = sorted(path.stat().st_size for path in tmp_path.glob("rank-00000/*"))
    assert len(sizes) > 3 and sizes[-3] <= 200_000
    halves = [shardkit.open_shard(tmp_path, rank)["lm_head.weight"] for rank in range(2)]
    assert torch.equal(torch.cat(halves), load_file(source / "model.safetensors")["lm_head.weight"])


def test_output_is_independent_of_thread_count_and_source_path(source, tmp_path, monkeypatch):
    shardkit.convert(source, tmp_path / "a", 2, dtype="bf16")
    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 1)
    source_copy = shutil.copytree(source, tmp_path / "elsewhere" / "source")
    shardkit.convert(source_copy, tmp_path / "b", 2, dtype=torch.bfloat16)
    assert read_directory(tmp_path / "a") == read_directory(tmp_path / "b")


def test_multi_file_source_gives_identical_parts(source, tmp_path):
    build_model("llama").save_pretrained(tmp_path / "many", max_shard_size="100KB")
    for directory in (source, tmp_path / "many"):
        shardkit.convert(directory, tmp_path / f"{directory.name}-out", 2)
    files = [read_manifest(tmp_path / out)["files"] for out in ("source-out", "many-out")]
    assert files[0] == files[1]


def test_each_tensor_keeps_its_dtype_unless_cast(source, tmp_path):
    edit_weights(source, lambda w: {k: t if "norm" in k else t.bfloat16() for k, t in w.items()})
    assert shardkit.convert(source, tmp_path / "kept", 1).dtype == "bfloat16"
    uncast_tensors = shardkit.open_shard(tmp_path / "kept")
    assert (uncast_tensors[UP_PROJ].dtype, uncast_tensors["model.norm.weight"].dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    shardkit.convert(source, tmp_path / "cast", 1, dtype="float16")
    for name, tensor in shardkit.open_shard(tmp_path / "cast").items():
        assert tensor.dtype == torch.float16 and torch.equal(tensor, uncast_tensors[name].half())


def test_only_config_tokenizer_and_license_files_are_copied(source, tmp_path):
    for name in ["LICENSE.txt", "merges.txt", "chat_template.jinja", ".env", "optimizer.pt"]:
        (source / name).write_text(name)
    shardkit.convert(source, tmp_path / "out", 1)
    auxiliary_files = {k: v for k, v in read_directory(tmp_path / "out").items() if "/" not in k}
    assert str(tmp_path).encode() not in auxiliary_files.pop("shardkit.json")
    expected = ["LICENSE.txt", "merges.txt", "chat_template.jinja"]
    expected += ["config.json", "generation_config.json"]
    assert auxiliary_files == {name: (source / name).read_bytes() for name in expected}


def test_dry_run_predicts_the_result_and_writes_nothing(source, tmp_path):
    dry_run_summary = shardkit.convert(source, tmp_path / "out", 3, dry_run=True)
    assert not (tmp_path / "out").exists()
    shardkit.convert(source, tmp_path / "out", 3)
    assert dry_run_summary == shardkit.inspect(tmp_path / "out")
    for rank in dry_run_summary.ranks:
        rank_tensors = shardkit.open_shard(tmp_path / "out", rank.rank)
        assert rank.bytes == sum(tensor.nbytes for tensor in rank_tensors.values())


@pytest.mark.parametrize("tp", [2, 4])
def test_rank_file_size_is_within_five_percent_of_even_partition(tp, checkpoint, make_shards):
    source = checkpoint(
        "llama",
        hidden_size=512,
        intermediate_size=1376,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    shards = make_shards(source, tp)
    for rank in range(tp):
        files = [*shards.glob(f"rank-{rank:05}/*"), *shards.glob("shared/*")]
        size_ratio = (
            sum(path.stat().st_size for path in files)
            / (source / "model.safetensors").stat().st_size
        )
        assert size_ratio <= 1.05 / tp


def set_float16_overflow(weights):
    weights[UP_PROJ][3, 3] = 1e6


INVALID_INPUTS = {
    "no config": (lambda directory: (directory / "config.json").unlink(), {}, "no config.json"),
    "malformed config": (
        lambda directory: (directory / "config.json").write_text("{"),
        {},
        "config.json",
    ),
    "unknown model_type": (
        lambda directory: edit_config(directory, model_type="yeti"),
        {},
        "family 'yeti'",
    ),
    "unsupported family": (
        lambda directory: edit_config(directory, model_type="vit"),
        {},
        "family 'vit'",
    ),
    "invalid config": (
        lambda directory: edit_config(directory, hidden_size="wide"),
        {},
        "hidden_size",
    ),
    "non-string architecture": (
        lambda directory: edit_config(directory, architectures=[5]),
        {},
        "must be strings",
    ),
    "configuration_files": (
        lambda directory: edit_config(directory, configuration_files=["a"]),
        {},
        "refers to other config files",
    ),
    "no weights": (
        lambda directory: (directory / "model.safetensors").unlink(),
        {},
        "model.safetensors",
    ),
    "too many ranks": (lambda directory: None, {"tp": 5}, "tp=5 exceeds num_attention_heads=4"),
    "no ranks": (lambda directory: None, {"tp": 0}, "tp=0 is invalid"),
    "bad dtype": (lambda directory: None, {"dtype": "int4"}, "Cannot cast to int4"),
    "revision of a directory": (lambda directory: None, {"revision": "main"}, "only to a Hub id"),
    "missing tensor": (
        lambda directory: edit_weights(directory, lambda w: w.pop(UP_PROJ)),
        {},
        f"lacks {UP_PROJ}",
    ),
    "wrong shape": (
        lambda directory: edit_weights(directory, lambda w: w | {UP_PROJ: w[UP_PROJ][:-1]}),
        {},
        rf"{UP_PROJ} has the shape \[167, 96\].*\[168, 96\]",
    ),
    "overflow": (
        lambda directory: edit_weights(directory, set_float16_overflow),
        {"dtype": "fp16"},
        f"{UP_PROJ} contains 1e\\+06",
    ),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected_without_changing_files(case, source, shards, tmp_path):
    edit_source, options, message = INVALID_INPUTS[case]
    edit_source(source)
    original_files = read_directory(tmp_path)
    for out in (tmp_path / "new" / "deeper", shards):
        with pytest.raises(ShardkitError, match=message):
            shardkit.convert(source, out, **{"tp": 2, "force": True} | options)
    assert read_directory(tmp_path) == original_files and not (tmp_path / "new").exists()


def test_missing_source_is_rejected(tmp_path):
    with pytest.raises(ShardkitError, match="no directory"):
        shardkit.convert(tmp_path / "absent", tmp_path / "out", 2)


@pytest.mark.hub
def test_missing_hub_revision_is_rejected(tmp_path):
    with pytest.raises(ShardkitError, match="openai-community/gpt2"):
        shardkit.convert("openai-community/gpt2", tmp_path / "out", 2, revision="no-such-branch")


@pytest.mark.parametrize("force", [False, True])
def test_non_empty_output_directory_is_never_modified(force, source, tmp_path):
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / "config.json").write_text("user data")
    original_files = read_directory(tmp_path)
    for out in (tmp_path / "user", source, source / "config.json"):
        with pytest.raises(ShardkitError, match=r"not empty|Not a directory"):
            shardkit.convert(source, out, 2, force=force)
    assert read_directory(tmp_path) == original_files


def test_force_replaces_shards_and_preserves_other_files(source, shards, tmp_path):
    (shards / "notes.txt").write_text("user data")
    with pytest.raises(ShardkitError, match="--force"):
        shardkit.convert(source, shards, 1)
    open_tensors = shardkit.open_shard(shards, 1, verify=False)
    shardkit.convert(source, shards, 1, force=True)
    shardkit.convert(source, tmp_path / "fresh", 1)
    assert read_directory(shards) == read_directory(tmp_path / "fresh") | {
        "notes.txt": b"user data"
    }
    assert torch.equal(open_tensors[UP_PROJ], load_file(source / "model.safetensors")[UP_PROJ][88:])

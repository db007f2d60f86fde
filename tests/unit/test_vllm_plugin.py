"""The parts of the vLLM plug-in that need no vLLM. `vllm_plugin_check.py` runs the real loader."""

import json

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from shardkit.integrations.vllm import block_cache
from shardkit.integrations.vllm.deferred_checkpoint import DeferredCheckpoint
from shardkit.integrations.vllm.model_directory import write_model_directory
from shardkit.integrations.vllm.shard_reference import resolve_reference, select_tp
from shardkit.shards.checksums import BLOCK_BYTES
from shardkit.shards.reader.shard_reader import ShardReader
from tests.utils.files import edit_weights, flip_byte, get_part_path


def read_tensors(checkpoint):
    return {
        key: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        for key, tensor in checkpoint.iter_tensors()
    }


@pytest.fixture(scope="module")
def wide_shards(checkpoint, make_shards):
    """TP 2 shards whose parts have 11 blocks each."""
    return make_shards(checkpoint("llama", intermediate_size=40_000), 2)


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt2", "gpt_neox", "qwen3_moe"])
def test_tensors_equal_the_source(name, tp, checkpoint, make_shards):
    source = checkpoint(name)
    tensors = read_tensors(DeferredCheckpoint(ShardReader(make_shards(source, tp))))
    torch.testing.assert_close(tensors, load_file(source / "model.safetensors"), rtol=0, atol=0)


def test_small_cache_reads_each_block_once(wide_shards, monkeypatch):
    monkeypatch.setattr(block_cache, "MAX_BLOCKS", 12)
    checkpoint = DeferredCheckpoint(ShardReader(wide_shards))
    read_tensors(checkpoint)
    # The first block of a part can be evicted between the embedding and the unaligned tensors.
    assert 0 <= checkpoint.read_byte_count - checkpoint.total_byte_count <= BLOCK_BYTES


def test_slices_of_one_rank_read_no_block_of_another(wide_shards):
    checkpoint = DeferredCheckpoint(ShardReader(wide_shards))
    for key, tensor in checkpoint.iter_tensors():
        if ".mlp." in key:
            tensor.chunk(2, dim=1 if "down_proj" in key else 0)[1].sum()
    assert checkpoint.read_byte_count == get_part_path(wide_shards, 1).stat().st_size


def test_corrupt_block_is_an_error(shards):
    part = get_part_path(shards, 1)
    flip_byte(part, part.stat().st_size - 1)
    with pytest.raises(ShardkitError, match=f"{part.name} is corrupt"):
        read_tensors(DeferredCheckpoint(ShardReader(shards)))


def test_model_directory_has_tokenizer_and_header_of_source(
    checkpoint_with_tokenizer, make_shards, tmp_path
):
    source = checkpoint_with_tokenizer
    reader = ShardReader(make_shards(source, 2, "float16"))
    directory = write_model_directory(reader, tmp_path)
    (directory / "tokenizer.json").write_text("{}")
    assert write_model_directory(reader, tmp_path) == directory
    assert (directory / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert json.loads((directory / "config.json").read_text())["dtype"] == "float16"
    header = json.loads((directory / "model.safetensors").read_bytes()[8:])
    del header["__metadata__"]
    assert {key: (entry["dtype"], entry["shape"]) for key, entry in header.items()} == {
        key: ("F16", list(tensor.shape))
        for key, tensor in load_file(source / "model.safetensors").items()
    }


@pytest.mark.parametrize(
    ("tp_sizes", "tp", "expected"),
    [([1, 2, 4, 8], 2, 2), ([1, 4, 8], 2, 4), ([1, 2], 4, 2), ([2, 3], 1, 2)],
)
def test_closest_tp_size_is_selected(tp_sizes, tp, expected):
    assert select_tp(tp_sizes, tp=tp) == expected


def test_shards_replaced_during_start_are_an_error(shards, checkpoint):
    reference, _ = resolve_reference(str(shards), None, tp=2)
    shardkit.convert(checkpoint("gpt2"), shards, 2, force=True)
    with pytest.raises(ShardkitError, match="changed after vLLM read its config"):
        reference.open_reader(0, 2)


def test_hub_rank_keeps_its_commit_and_downloads_its_own_parts(hub, checkpoint, make_shards):
    source = checkpoint("llama")
    shardkit.push(make_shards(source, 4), "user/shards")
    reference, _ = resolve_reference("user/shards", None, tp=2)
    shardkit.push(make_shards(checkpoint("gpt2"), 4), "user/shards")
    reader = reference.open_reader(1, 2)
    assert sorted(path.name for path in reader.root.glob("rank-*")) == ["rank-00002", "rank-00003"]
    tensors = read_tensors(DeferredCheckpoint(reader))
    torch.testing.assert_close(tensors, load_file(source / "model.safetensors"), rtol=0, atol=0)


def test_hub_shards_open_offline_after_one_start(hub, source, tmp_path, monkeypatch):
    edit_weights(source, lambda weights: weights | {"extra.weight": torch.ones(3)})
    shardkit.convert(source, tmp_path / "shards", 2)
    shardkit.push(tmp_path / "shards", "user/shards")
    reference, _ = resolve_reference("user/shards", None, tp=2)
    for rank in range(2):
        reference.open_reader(rank, 2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # This is how vLLM resolves a Hub id when it is offline.
    snapshot = snapshot_download("user/shards", local_files_only=True, ignore_patterns="*")
    reference, _ = resolve_reference(snapshot, "main", tp=2)
    tensors = read_tensors(DeferredCheckpoint(reference.open_reader(0, 2)))
    torch.testing.assert_close(tensors, load_file(source / "model.safetensors"), rtol=0, atol=0)

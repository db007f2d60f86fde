"""Ranks may load from different directories, but must load the same weights."""

import os
import shutil
from unittest import mock

import pytest

import shardkit
from shardkit.loader import checkpoint_check
from tests.utils.files import edit_config, edit_weights
from tests.utils.reference import get_load_error


def load_rank_directory(directories):
    return get_load_error(directories[int(os.environ["RANK"])])


def test_each_rank_needs_only_its_directory(shards, ranks, tmp_path):
    shards_copy = shutil.copytree(shards, tmp_path / "other")
    shutil.rmtree(shards / "rank-00001")
    shutil.rmtree(shards_copy / "rank-00000")
    assert ranks(2).run(load_rank_directory, [shards, shards_copy]) == [None, None]


def test_shards_from_different_conversions_are_rejected(checkpoint, make_shards, ranks):
    directories = [make_shards(checkpoint("llama"), 2, dtype) for dtype in (None, "float16")]
    for message in ranks(2).run(load_rank_directory, directories):
        assert "different conversions" in message


@pytest.mark.parametrize(
    "modify",
    [
        lambda s: edit_weights(s, lambda w: w["model.layers.1.self_attn.v_proj.weight"].add_(1e-3)),
        lambda s: edit_weights(s, lambda w: w["model.embed_tokens.weight"][170:200].add_(1e-3)),
        lambda s: edit_config(s, rms_norm_eps=0.1),
    ],
)
def test_different_unsharded_checkpoints_are_rejected(modify, source, checkpoint, ranks):
    directories = [checkpoint("llama"), source]
    assert ranks(2).run(load_rank_directory, directories) == [None, None]
    modify(source)
    for message in ranks(2).run(load_rank_directory, directories):
        assert "different checkpoints" in message


def count_hashed_bytes(directories):
    hash_tensors = mock.Mock(wraps=checkpoint_check._hash_tensors)
    with mock.patch.object(checkpoint_check, "_hash_tensors", hash_tensors):
        assert load_rank_directory(directories) is None
    calls = hash_tensors.call_args_list
    return sum(tensor.nbytes for call in calls for tensor in call.args[0].values())


def test_checkpoint_copies_are_hashed_once_and_only_if_mtimes_differ(
    source, checkpoint, make_shards, ranks
):
    directories = [checkpoint("llama"), checkpoint("llama"), source]
    assert ranks(3).run(count_hashed_bytes, directories) == [0, 0, 0]
    (source / "model.safetensors").touch()
    rank_0_bytes, rank_1_bytes, rank_2_bytes = ranks(3).run(count_hashed_bytes, directories)
    assert (
        rank_0_bytes + rank_1_bytes
        == rank_2_bytes
        == shardkit.inspect(make_shards(directories[0], 1)).model_bytes
    )
    assert min(rank_0_bytes, rank_1_bytes) > 0.4 * rank_2_bytes

"""Auxiliary files in subdirectories, and auxiliary safetensors files."""

import json
import re

import pytest

import shardkit
from shardkit import ShardkitError
from tests.utils.auxiliary_files import (
    DENSE_WEIGHTS,
    MODULE_FILES,
    NESTED_CONFIGS,
    add_auxiliary_files,
)
from tests.utils.files import edit_manifest, flip_byte, read_directory


@pytest.mark.parametrize(("files", "version"), [({}, 1), (NESTED_CONFIGS, 1), (MODULE_FILES, 2)])
def test_only_auxiliary_safetensors_file_requires_format_2(files, version, shards):
    add_auxiliary_files(shards, files)
    assert json.loads((shards / "shardkit.json").read_text())["format_version"] == version
    assert shardkit.inspect(shards).format_version == version
    edit_manifest(shards, lambda fields: fields.update(format_version=3 - version))
    with pytest.raises(ShardkitError, match=re.escape(f"content is in format {version}")):
        shardkit.inspect(shards)


def test_auxiliary_files_are_preserved_by_push_pull_and_merge(hub, shards, tmp_path):
    add_auxiliary_files(shards, MODULE_FILES)
    shardkit.push(shards, "org/shards")
    assert read_directory(shardkit.pull("org/shards", tmp_path / "all")) == read_directory(shards)
    one_rank = shardkit.pull("org/shards", tmp_path / "one", ranks="1")
    merged = shardkit.merge("org/shards", tmp_path / "merged")
    for directory in (one_rank, merged):
        assert MODULE_FILES.items() <= read_directory(directory).items()
    assert "linear.weight" not in shardkit.open_shard(one_rank, 1)


def test_corrupt_auxiliary_file_is_reported(shards, tmp_path):
    add_auxiliary_files(shards, MODULE_FILES)
    flip_byte(shards / DENSE_WEIGHTS, -1)
    with pytest.raises(ShardkitError, match=re.escape(f"{DENSE_WEIGHTS} is corrupt")):
        shardkit.verify(shards)
    with pytest.raises(ShardkitError, match=re.escape(f"{DENSE_WEIGHTS} is corrupt")):
        shardkit.merge(shards, tmp_path / "merged")


def test_replacing_shards_removes_their_auxiliary_directories(shards, source):
    add_auxiliary_files(shards, MODULE_FILES)
    shardkit.convert(source, shards, 1, force=True)
    assert {path.name for path in shards.iterdir() if path.is_dir()} <= {"rank-00000", "shared"}

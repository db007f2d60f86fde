"""Errors for shards that Git changed: LFS pointers and converted line endings."""

import re
import shutil
import subprocess
from functools import partial

import pytest

import shardkit
from shardkit import ShardkitError
from tests.utils.files import get_part_path, read_directory

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize("name", ["part", "config.json", "shardkit.json"])
def test_git_lfs_pointer_is_reported(name, shards, tmp_path):
    path = get_part_path(shards, 0) if name == "part" else shards / name
    path.write_text(LFS_POINTER)
    for command in (
        partial(shardkit.load, shards, device="cpu"),
        partial(shardkit.verify, shards),
        partial(shardkit.pull, str(shards), tmp_path / "pulled"),
        partial(shardkit.merge, shards, tmp_path / "merged"),
    ):
        with pytest.raises(
            ShardkitError, match=re.escape(f"{path.name} is a Git LFS pointer")
        ) as caught:
            command()
        assert "git lfs pull" in str(caught.value)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(("autocrlf", "ending"), [("true", "CRLF"), ("input", "LF")])
def test_suggested_command_restores_line_endings(autocrlf, ending, source, tmp_path):
    (source / "LICENSE").write_bytes(b"first\r\nsecond\r\nno line ending")
    original = tmp_path / "original"
    clone = tmp_path / "the user's clone"
    shardkit.convert(source, original, 1)
    git = ["git", "-c", f"core.autocrlf={autocrlf}", "-c", "core.safecrlf=false"]
    for arguments in (["init"], ["add", "."], ["checkout-index", "--all", f"--prefix={clone}/"]):
        subprocess.run([*git, *arguments], cwd=original, check=True, capture_output=True)
    with pytest.raises(ShardkitError, match=re.escape(f"line endings converted to {ending},")):
        shardkit.verify(clone)
    with pytest.raises(ShardkitError, match="run: ") as caught:
        shardkit.load(clone, device="cpu")
    command = str(caught.value).partition("run: ")[2]
    subprocess.run(command, shell=True, check=True)
    assert shardkit.verify(clone).ranks == [0]
    assert read_directory(clone)["LICENSE"] == read_directory(source)["LICENSE"]


def test_edited_file_is_not_reported_as_line_ending_conversion(shards):
    path = shards / "config.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n").replace(b"silu", b"relu"))
    with pytest.raises(ShardkitError, match=re.escape("config.json")) as caught:
        shardkit.verify(shards)
    assert "line endings" not in str(caught.value)

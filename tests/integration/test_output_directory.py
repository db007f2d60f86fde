"""No command replaces or removes a file that it cannot prove it wrote."""

import os
import re
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import shardkit
from shardkit import ShardkitError
from tests.utils.auxiliary_files import MODULE_FILES, add_auxiliary_files
from tests.utils.files import read_directory
from tests.utils.models import build_model
from tools.stress import read_committed_files

COMMANDS = {
    "merge": lambda shards, out, **options: shardkit.merge(shards, out, **options),
    "export": lambda shards, out, **options: shardkit.export(shards, out, 2, **options),
    "convert": lambda shards, out, **options: shardkit.convert(shards, out, 1, **options),
    "pull": lambda shards, out, **options: shardkit.pull(str(shards), out, **options),
}


@contextmanager
def interrupt_moves(out, move_count):
    """Interrupt a command after it has moved `move_count` files from staging to `out`."""
    replace = os.replace
    moved_paths = []

    def replace_or_interrupt(source, target):
        if Path(target).is_relative_to(out) and ".shardkit-staging" not in Path(target).parts:
            if len(moved_paths) == move_count:
                raise KeyboardInterrupt
            moved_paths.append(target)
        replace(source, target)

    with mock.patch("os.replace", replace_or_interrupt), pytest.raises(KeyboardInterrupt):
        yield


def save_user_files(out, content):
    if content == "model":
        build_model("gpt2").save_pretrained(out)
    else:
        for name in ("config.json", "generation_config.json"):
            (out / name).write_text('{"saved_by": "user"}')


@pytest.mark.parametrize("content", ["model", "configs"])
@pytest.mark.parametrize("move_count", [0, 1])
@pytest.mark.parametrize("command", COMMANDS)
def test_files_saved_after_interruption_are_preserved(
    command, move_count, content, shards, tmp_path
):
    out = tmp_path / "out"
    with interrupt_moves(out, move_count):
        COMMANDS[command](shards, out)
    save_user_files(out, content)
    expected = read_committed_files(out)
    with pytest.raises(ShardkitError, match=re.escape("config.json")):
        COMMANDS[command](shards, out)
    with pytest.raises(ShardkitError):
        shardkit.verify(out)
    assert read_committed_files(out) == expected


@pytest.mark.parametrize("command", ["merge", "export", "convert"])
def test_files_saved_during_run_are_preserved(command, shards, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(ShardkitError, match=re.escape("config.json")):
        COMMANDS[command](shards, out, progress=lambda *_: save_user_files(out, "configs"))
    assert set(read_committed_files(out).values()) == {b'{"saved_by": "user"}'}


def test_user_copy_of_merge_output_file_is_preserved(shards, tmp_path):
    out = tmp_path / "out"
    with interrupt_moves(out, 0):
        shardkit.merge(shards, out)
    shutil.copy(shards / "generation_config.json", out)
    with pytest.raises(ShardkitError, match="not empty"):
        shardkit.merge(shards, out)
    assert list(read_committed_files(out)) == ["generation_config.json"]


@pytest.mark.parametrize("command", ["merge", "pull"])
def test_resume_succeeds_after_each_move_of_nested_files(command, shards, tmp_path):
    add_auxiliary_files(shards, MODULE_FILES)
    expected = read_directory(COMMANDS[command](shards, tmp_path / "expected"))
    for move_count in range(len(expected)):
        out = tmp_path / str(move_count)
        with interrupt_moves(out, move_count):
            COMMANDS[command](shards, out)
        assert read_directory(COMMANDS[command](shards, out)) == expected


def test_pending_commit_preserves_edited_obsolete_file(shards, source):
    add_auxiliary_files(shards, {"LICENSE": b"original", "NOTICE": b"original"})
    with interrupt_moves(shards, 0):
        shardkit.convert(source, shards, 1, force=True)
    (shards / "LICENSE").write_bytes(b"modified")
    assert shardkit.verify(shards).tp == 1
    assert (shards / "LICENSE").read_bytes() == b"modified" and not (shards / "NOTICE").exists()


def test_blocked_commit_completes_after_conflicting_file_is_moved(shards, source):
    with interrupt_moves(shards, 0):
        shardkit.convert(source, shards, 1, force=True)
    (shards / "config.json").write_text("{}")
    with pytest.raises(ShardkitError, match=re.escape("config.json")):
        shardkit.verify(shards)
    (shards / "config.json").rename(shards / "edited.json")
    assert shardkit.verify(shards).tp == 1


def test_forced_pull_preserves_edited_file(shards, tmp_path):
    out = shardkit.pull(str(shards), tmp_path / "out")
    (out / "config.json").write_text("{}")
    with pytest.raises(ShardkitError, match=re.escape("config.json")):
        shardkit.pull(str(shards), out, force=True)
    assert (out / "config.json").read_text() == "{}"


@pytest.mark.parametrize("command", COMMANDS)
def test_file_system_and_git_metadata_is_ignored(command, shards, tmp_path):
    out = tmp_path / "out"
    metadata = dict.fromkeys(["lost+found/#1", ".git/HEAD", ".gitattributes", ".DS_Store"], b"x")
    for name, data in metadata.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(data)
    COMMANDS[command](shards, out)
    COMMANDS[command](shards, tmp_path / "expected")
    assert read_directory(out) == read_directory(tmp_path / "expected") | metadata


@pytest.mark.parametrize("command", COMMANDS)
def test_only_parts_are_read_only(command, shards, tmp_path):
    out = tmp_path / "out"
    COMMANDS[command](shards, out)
    read_only = {name for name in read_directory(out) if not (out / name).stat().st_mode & 0o222}
    parts = {name for name in read_directory(out) if name.startswith(("rank-", "shared/"))}
    assert read_only == parts and bool(parts) == (command in ("convert", "pull"))


def test_directory_with_shards_and_checkpoint_is_ambiguous(hub, source, tmp_path):
    shards = tmp_path / "shards"
    out = tmp_path / "out"
    shardkit.convert(source, shards, 1)
    build_model("llama").save_pretrained(shards)
    expected = read_directory(shards)
    for call in (
        partial(shardkit.load, shards, device="cpu"),
        partial(shardkit.open_shard, shards),
        partial(shardkit.inspect, shards),
        partial(shardkit.verify, shards),
        partial(shardkit.push, shards, "org/shards"),
        partial(shardkit.convert, source, shards, 2, force=True),
        *(partial(command, shards, out) for command in COMMANDS.values()),
    ):
        with pytest.raises(ShardkitError, match=re.escape(f"{shards} is ambiguous")) as caught:
            call()
        assert "model.safetensors" in str(caught.value)
    assert read_directory(shards) == expected and not out.exists() and hub.repos == {}
    (shards / "shardkit.json").unlink()
    shardkit.convert(shards, out, 2)


@pytest.mark.parametrize("prefix", ["", "tp2/"])
def test_repository_with_shards_and_checkpoint_is_ambiguous(prefix, hub, source, shards):
    shard_files = {prefix + name: data for name, data in read_directory(shards).items()}
    hub.add("org/both", shard_files | read_directory(source))
    with pytest.raises(ShardkitError, match=r"org/both is ambiguous.*model\.safetensors"):
        shardkit.inspect("org/both")


@pytest.mark.parametrize(
    ("name", "is_ambiguous"),
    [
        ("pytorch_model.bin", True),
        ("model-00001-of-00002.safetensors", True),
        ("model.safetensors.index.fp16.json", True),
        ("model.fp16.safetensors", True),
        ("adapter_model.safetensors", True),
        ("training_args.bin", False),
        ("tokenizer.model", False),
    ],
)
def test_only_weight_files_make_shards_ambiguous(name, is_ambiguous, shards):
    (shards / name).touch()
    if is_ambiguous:
        with pytest.raises(ShardkitError, match="is ambiguous"):
            shardkit.verify(shards)
    else:
        assert shardkit.verify(shards).ranks == [0, 1]

"""An interrupted conversion is resumable and never leaves incomplete shards that open."""

import errno
import itertools
import logging
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import shardkit
from shardkit import ShardkitError
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from tests.utils.files import edit_config, edit_weights, flip_byte, get_part_path, read_directory
from tools import stress

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.slow
def test_conversion_recovers_from_random_sigkill(tmp_path):
    assert stress.run_kill_trials(6, tmp_path).total() == 6
    shutil.rmtree(tmp_path)


def test_replacement_is_atomic_under_sigkill_at_each_step(tmp_path):
    source, expected_files, previous_shards = stress.prepare_kill_inputs(tmp_path)
    states = []
    for step in itertools.count():
        out = shutil.copytree(previous_shards, tmp_path / f"out-{step}")
        if not stress.run_and_kill(source, out, die_at=step)[0]:
            break
        states.append(
            stress.check_after_kill(source, out, expected_files, read_directory(previous_shards))
        )
    assert [state for state, _ in itertools.groupby(states)] == ["earlier", "new"]


@pytest.fixture
def single_writer_thread(monkeypatch):
    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 1)


def call_after_blocks(block_count, action):
    calls = itertools.count(1)
    return lambda *_: next(calls) == block_count and action()


def make_raiser(error):
    def action():
        raise error

    return action


def record_written_parts(function, *args, **kwargs):
    with mock.patch.object(
        SafetensorsLayout, "fill", autospec=True, side_effect=SafetensorsLayout.fill
    ) as fill:
        function(*args, **kwargs)
    return [call.args[0].stem for call in fill.call_args_list]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_resume_rewrites_only_unfinished_parts(
    error, source, shards, tmp_path, single_writer_thread
):
    out = tmp_path / "out"
    with pytest.raises((KeyboardInterrupt, ShardkitError)):
        shardkit.convert(source, out, 2, progress=call_after_blocks(2, make_raiser(error)))
    with pytest.raises(ShardkitError, match="unfinished"):
        shardkit.load(out)
    assert record_written_parts(shardkit.convert, source, out, 2) == ["shared/00000"]
    shardkit.convert(source, tmp_path / "expected", 2)
    assert read_directory(out) == read_directory(tmp_path / "expected")


def rewrite_preserving_size_and_mtime(source):
    original = (source / "model.safetensors").stat()
    edit_weights(source, lambda weights: weights[UP_PROJ].add_(1))
    os.utime(source / "model.safetensors", ns=(original.st_atime_ns, original.st_mtime_ns))


def test_staged_parts_are_discarded_when_source_changes(source, tmp_path, single_writer_thread):
    with pytest.raises(KeyboardInterrupt):
        shardkit.convert(
            source,
            tmp_path / "out",
            2,
            progress=call_after_blocks(2, make_raiser(KeyboardInterrupt)),
        )
    rewrite_preserving_size_and_mtime(source)
    shardkit.convert(source, tmp_path / "out", 2)
    shardkit.verify(tmp_path / "out", against=source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (rewrite_preserving_size_and_mtime, "model.safetensors changed"),
        (lambda source: edit_config(source, rms_norm_eps=1.0), "config.json changed"),
        (lambda source: os.truncate(source / "model.safetensors", 9000), "was truncated"),
    ],
)
def test_source_modified_during_conversion_is_rejected(
    change, message, source, shards, single_writer_thread
):
    original = read_directory(shards)
    progress = call_after_blocks(1, lambda: change(source))
    with pytest.raises(ShardkitError, match=re.escape(message)):
        shardkit.convert(source, shards, 3, force=True, progress=progress)
    assert read_directory(shards) == original


def test_concurrent_convert_waits_and_reuses_output(source, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "shardkit"), ThreadPoolExecutor(1) as pool:
        futures = []

        def start_second():
            futures.append(pool.submit(shardkit.convert, source, tmp_path / "out", 2))
            while "Waiting" not in caplog.text and not futures[0].done():
                pass

        summary = shardkit.convert(
            source, tmp_path / "out", 2, progress=call_after_blocks(1, start_second)
        )
        assert futures[0].result() == summary
    assert "Waiting" in caplog.text and "already contains" in caplog.text
    shardkit.verify(tmp_path / "out", against=source)
    assert not (tmp_path / "out" / ".shardkit-staging").exists()


@pytest.mark.parametrize("force", [False, True])
def test_finished_conversion_is_not_rewritten(force, source, tmp_path):
    shardkit.convert(source, tmp_path / "out", 2)
    assert record_written_parts(shardkit.convert, source, tmp_path / "out", 2, force=force) == []


def test_touched_source_is_compared_by_value(source, tmp_path):
    shardkit.convert(source, tmp_path / "out", 2)
    (source / "model.safetensors").touch()
    assert record_written_parts(shardkit.convert, source, tmp_path / "out", 2) == []
    rewrite_preserving_size_and_mtime(source)
    with pytest.raises(ShardkitError, match="--force"):
        shardkit.convert(source, tmp_path / "out", 2)


def test_overwritten_output_is_detected(source, tmp_path):
    shardkit.convert(source, tmp_path / "out", 2)
    shardkit.convert(source, tmp_path / "other", 2, dtype="float16")
    subprocess.run(["cp", "-r", f"{tmp_path}/other/.", tmp_path / "out"], check=True)
    with pytest.raises(ShardkitError, match="--force"):
        shardkit.convert(source, tmp_path / "out", 2)


@pytest.mark.parametrize("move_count", [0, 1, 2])
def test_merge_interrupted_during_commit_resumes(move_count, shards, tmp_path):
    outcomes = [*[mock.DEFAULT] * move_count, KeyboardInterrupt]
    interrupted_replace = mock.patch("os.replace", wraps=os.replace, side_effect=outcomes)
    with interrupted_replace, pytest.raises(KeyboardInterrupt):
        shardkit.merge(shards, tmp_path / "out")
    assert not (tmp_path / "out" / "config.json").exists()
    merged = [shardkit.merge(shards, tmp_path / name) for name in ("out", "expected")]
    assert read_directory(merged[0]) == read_directory(merged[1])


def test_force_repairs_corrupt_part(source, tmp_path):
    shardkit.convert(source, tmp_path / "out", 2)
    flip_byte(get_part_path(tmp_path / "out", 0), -1)
    shardkit.convert(source, tmp_path / "out", 2, force=True)
    shardkit.verify(tmp_path / "out")


def test_force_preserves_user_edited_file(source, shards):
    (shards / "generation_config.json").write_text("{}")
    original = read_directory(shards)
    with pytest.raises(ShardkitError, match=re.escape("generation_config.json")):
        shardkit.convert(source, shards, 1, force=True)
    assert read_directory(shards) == original


def test_reshard_into_source_directory_is_rejected(shards):
    with pytest.raises(ShardkitError, match="is the source"):
        shardkit.convert(shards, shards, 1, force=True)


FULL_DISK_SCRIPT = """
import os, subprocess, sys, shardkit
source, disk = sys.argv[1:]
def resize_disk(size):
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
def try_convert(**options):
    try:
        shardkit.convert(source, disk + "/out", 2, **options)
        shardkit.verify(disk + "/out", against=source)
        print("done")
    except shardkit.ShardkitError as error:
        print(error, os.path.exists(disk + "/out/shardkit.json"))
import shardkit.shards.writer.block_writer
shardkit.shards.writer.block_writer.MAX_THREADS = 1
try_convert()
resize_disk("2m")
try_convert(progress=lambda *_: resize_disk("600k"))
resize_disk("2m")
try_convert()
"""


def test_insufficient_disk_space_is_reported_and_resumable(source, tmp_path):
    (tmp_path / "disk").mkdir()
    mount_command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=100k none "$0" && exec "$@"',
    ]
    mount_command += [tmp_path / "disk"]
    if not shutil.which("unshare") or subprocess.run([*mount_command, "true"]).returncode:
        pytest.skip("cannot mount a small file system here")
    command = [*mount_command, sys.executable, "-c", FULL_DISK_SCRIPT, source, tmp_path / "disk"]
    too_small_output, disk_full_output, resumed_output = subprocess.check_output(
        command, text=True
    ).splitlines()
    assert "more bytes" in too_small_output and too_small_output.endswith("False")
    assert (
        "No space left" in disk_full_output
        and "resume" in disk_full_output
        and disk_full_output.endswith("False")
    )
    assert resumed_output == "done"

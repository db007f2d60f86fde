"""How `convert` uses the output's file system."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

import shardkit
from shardkit.shards.writer.staging import STAGING_DIRECTORY


def test_each_part_is_opened_once_for_writing(checkpoint, tmp_path, monkeypatch):
    source = checkpoint("llama", vocab_size=100_003)
    open_counts = Counter()
    os_open = os.open

    def count_open(path, flags, *args, **options):
        if flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_CREAT:
            open_counts[Path(path).resolve().parent.name, bool(flags & os.O_DIRECT)] += 1
        return os_open(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", count_open)
    summary = shardkit.convert(source, tmp_path / "out", 2)
    assert summary.ranks[0].bytes > 8 << 20
    directories = ("rank-00000", "rank-00001", "shared")
    assert open_counts == {(name, direct): 1 for name in directories for direct in (False, True)}
    shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize("is_touched", [False, True])
def test_rerun_of_finished_conversion_writes_nothing(is_touched, source, tmp_path):
    out = tmp_path / "out"
    expected = shardkit.convert(source, out, 2)
    if is_touched:
        (source / "model.safetensors").touch()
    # Permissions do not stop root, so the directory's mtime is checked too.
    out.chmod(0o555)
    original_stat = out.stat()
    try:
        assert shardkit.convert(source, out, 2) == expected
        assert (
            out.stat().st_mtime_ns == original_stat.st_mtime_ns
            and not (out / STAGING_DIRECTORY).exists()
        )
    finally:
        out.chmod(0o755)

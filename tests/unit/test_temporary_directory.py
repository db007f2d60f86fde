"""Temporary directories last as long as their process, however it ends."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from shardkit.utils.temporary_directory import create_temporary_directory

CODE = (
    "import sys; from shardkit.utils.temporary_directory import create_temporary_directory;"
    "print(create_temporary_directory(), flush=True); sys.stdin.read()"
)


def start_process(root):
    """Return a process that runs until its stdin is closed, and its directory."""
    process = subprocess.Popen(
        [sys.executable, "-c", CODE],
        env=os.environ | {"TMPDIR": str(root)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return process, Path(process.stdout.readline().strip())


def kill_process(process):
    process.kill()
    process.communicate()


def test_directory_of_killed_process_is_removed_by_another(tmp_path):
    other_directories = {tmp_path / "shardkit-notes", tmp_path / "shardkit-a@another.host"}
    for directory in other_directories:
        directory.mkdir()
    first, first_directory = start_process(tmp_path)
    second, second_directory = start_process(tmp_path)
    assert first_directory.is_dir()
    kill_process(first)
    third, _ = start_process(tmp_path)
    assert second_directory.is_dir() and not first_directory.exists()
    kill_process(second)
    third.communicate()
    assert set(tmp_path.iterdir()) == other_directories


def test_directory_is_created_after_tmpdir_was_emptied(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shutil.rmtree(create_temporary_directory().parent)
    assert create_temporary_directory().is_dir()

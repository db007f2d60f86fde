"""Temporary directories that are removed even if their process is killed or calls `os._exit`.

A process keeps its directories in one parent, which it locks. The kernel releases the lock when the
process ends, and another process then removes the parent. For a rank, that is its launcher.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from shardkit.errors import wrap_errors

_PREFIX = "shardkit-"
# On a shared file system, another host's locks may be invisible.
_LOCKED_SUFFIX = f"@{os.uname().nodename}"

_owner_pids: dict[Path, int] = {}


def create_temporary_directory() -> Path:
    """Return a new directory in `TMPDIR`, which lasts until this process exits."""
    with wrap_errors("Cannot create a temporary directory", OSError):
        root = Path(tempfile.gettempdir())
        _remove_abandoned_directories(root)
        if not _create_parent(root, os.getpid()).is_dir():  # The user has emptied TMPDIR.
            _create_parent.cache_clear()
        return Path(tempfile.mkdtemp(dir=_create_parent(root, os.getpid())))


@contextmanager
def use_temporary_directory() -> Iterator[Path]:
    """Yield a new directory in `TMPDIR`, which lasts until the end of the block."""
    directory = create_temporary_directory()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_if_temporary(directory: Path) -> None:
    """Remove `directory` if `create_temporary_directory` created it in this process."""
    if _owner_pids.get(directory.parent) == os.getpid():
        shutil.rmtree(directory, ignore_errors=True)


@cache
def _create_parent(root: Path, owner_pid: int) -> Path:
    parent = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
    with suppress(OSError):  # Some network file systems cannot lock a directory.
        fcntl.flock(os.open(parent, os.O_DIRECTORY), fcntl.LOCK_EX)
        parent = parent.rename(f"{parent}{_LOCKED_SUFFIX}")
    _owner_pids[parent] = owner_pid
    atexit.register(_remove_parent, parent)
    return parent


def _remove_parent(parent: Path) -> None:
    if _owner_pids[parent] == os.getpid():  # A forked child inherits the exit handlers.
        shutil.rmtree(parent, ignore_errors=True)
        _remove_abandoned_directories(parent.parent)


def _remove_abandoned_directories(root: Path) -> None:
    for parent in root.glob(f"{_PREFIX}*{_LOCKED_SUFFIX}"):
        with suppress(OSError), ExitStack() as cleanup:
            descriptor = os.open(parent, os.O_DIRECTORY | os.O_NOFOLLOW)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(parent, ignore_errors=True)

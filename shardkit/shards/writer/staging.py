"""The staging directory, which keeps an interrupted command's files so that it can resume."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from pydantic import ValidationError

from shardkit.errors import NotResumableError, ShardkitError, format_error, wrap_errors
from shardkit.limits import read_bounded
from shardkit.shards.manifest import MANIFEST_FILE, FileRecord
from shardkit.shards.writer.lock import DirectoryLock, is_claim

STAGING_DIRECTORY = ".shardkit-staging"
_JOB_FILE = "job"
_FILES_DIRECTORY = "files"
_DONE_SUFFIX = ".done"


class Staging:
    """A context manager that locks an output directory and stages files inside it.

    On exit, the staging directory is removed unless it has files from which to resume.
    """

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.root = output_directory / STAGING_DIRECTORY
        self.job_id = ""

    def __enter__(self) -> "Staging":
        self._created_directories = [
            directory for directory in self.root.parents if not os.path.exists(directory)
        ]
        with wrap_errors(f"Cannot write to {self.output_directory}", OSError):
            self._directory_lock = DirectoryLock(self.root)
            while not self._try_lock():
                pass
        return self

    def _try_lock(self) -> bool:
        """Try once to acquire the lock, and return whether that succeeded.

        The lock's owner removes the directories on exit, so each attempt creates them.
        """
        self.output_directory.mkdir(parents=True, exist_ok=True)
        try:
            make_directory_no_symlinks(self.output_directory, self.root)
            return self._directory_lock.try_acquire()
        except FileNotFoundError:
            return False
        except FileExistsError:  # `mkdir` also raises this if the directory is removed meanwhile.
            with suppress(FileNotFoundError):
                if not stat.S_ISDIR(self.root.lstat().st_mode):
                    raise
            return False

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        is_resumable_error = not isinstance(error, NotResumableError)
        resumable = is_resumable_error and self._has_finished_work(interrupted=bool(error))
        try:
            if not resumable and self._directory_lock.is_acquired():
                self._clear()
        finally:
            self._directory_lock.release()
        with suppress(OSError):
            for directory in [self.root, *(self._created_directories if error else [])]:
                directory.rmdir()
        if isinstance(error, OSError):
            advice = " Run the same command again to resume." if resumable else ""
            raise ShardkitError(
                f"Cannot write to {self.output_directory}: {format_error(error)}.{advice}"
            ) from error

    def _has_finished_work(self, *, interrupted: bool) -> bool:
        """Return whether there is a pending commit or a finished file to resume from.

        If `interrupted`, a file that was already moved out counts, because others may remain.
        """
        markers = (self.root / _FILES_DIRECTORY).rglob(f"*{_DONE_SUFFIX}")
        return (self.root / MANIFEST_FILE).exists() or any(
            interrupted or marker.with_suffix("").exists() for marker in markers
        )

    def _clear(self) -> None:
        self._directory_lock.check_acquired()
        for path in self.root.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            # NFS renames a deleted file to `.nfs*` while a waiting process has it open.
            elif not is_claim(path.name) and not path.name.startswith(".nfs"):
                path.unlink()

    def begin(self, job_id: str) -> None:
        """Start a job, and discard the staged files unless a run with this `job_id` wrote them."""
        self.job_id = job_id
        if not self.matches_job(job_id):
            self._clear()
            write_synced(self.root / _JOB_FILE, job_id.encode())

    def matches_job(self, job_id: str) -> bool:
        job_path = self.root / _JOB_FILE
        return job_path.is_file() and read_bounded(job_path) == job_id.encode()

    def get_path(self, name: str) -> Path:
        self._directory_lock.check_acquired()
        path = self.root / _FILES_DIRECTORY / name
        make_directory_no_symlinks(self.output_directory, path.parent)
        return path

    def create_file(self, name: str) -> Path:
        """Create an empty staged file and return its path. An existing symlink is not followed."""
        self.get_path(name + _DONE_SUFFIX).unlink(missing_ok=True)
        self.get_path(name).unlink(missing_ok=True)
        self.get_path(name).touch(exist_ok=False)
        return self.get_path(name)

    def mark_finished(self, name: str, record: FileRecord) -> None:
        sync_path(self.get_path(name))
        write_synced(self.get_path(name + _DONE_SUFFIX), record.model_dump_json().encode())

    def read_record(self, name: str) -> FileRecord | None:
        """Return the record from `mark_finished`, which remains after the file is moved out."""
        with suppress(OSError, ShardkitError, ValidationError):
            return FileRecord.model_validate_json(read_bounded(self.get_path(name + _DONE_SUFFIX)))
        return None

    def get_finished_record(self, name: str, size: int) -> FileRecord | None:
        record = self.read_record(name)
        with suppress(OSError):
            if record and record.size == size == self.get_path(name).lstat().st_size:
                return record
        return None

    def check_space(self, required_bytes: int) -> None:
        if required_bytes > (free_bytes := shutil.disk_usage(self.root).free):
            raise ShardkitError(
                f"{self.output_directory} needs {required_bytes:,} more bytes and its disk has "
                f"{free_bytes:,} free. Free disk space or choose another directory."
            )


def is_staged_directory(output_directory: Path, name: str) -> bool:
    """Return whether the staged files of `output_directory` include the directory `name`."""
    return os.path.isdir(output_directory / STAGING_DIRECTORY / _FILES_DIRECTORY / name)


def make_directory_no_symlinks(root: Path, directory: Path) -> None:
    """Create `directory` under `root`, or raise if a component of its path is a symlink."""
    path = root
    for component in directory.relative_to(root).parts:
        path /= component
        if path.is_symlink():
            raise ShardkitError(
                f"{path} is a symbolic link, which shardkit does not write through. "
                "Remove it or choose another output directory."
            )
        path.mkdir(exist_ok=True)


def remove_empty_parents(root: Path, name: str) -> None:
    """Remove each empty directory between `root` and its file `name`."""
    with suppress(OSError):
        for directory in Path(name).parents[:-1]:
            (root / directory).rmdir()


def write_synced(path: Path, data: bytes) -> None:
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        file.write(data)
    sync_path(path)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

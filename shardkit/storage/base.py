"""The interface to a location that stores a checkpoint or shards."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol


@dataclass(frozen=True)
class FileDigest:
    """The Hub's record of an LFS file. `path` is relative to the repository's root."""

    repo_id: str
    commit: str
    path: str
    size: int
    sha256: str


class Storage(Protocol):
    """One version of a file tree. File names are POSIX paths relative to its root."""

    uri: str
    """The location as the user wrote it, for messages."""
    id: str
    """A Hub id or a directory's name. It is never a path, because the manifest records it."""
    commit: str | None
    is_remote: bool
    sizes: dict[str, int]
    """File sizes by name. A subdirectory's files may be absent until `scan_directory` lists it."""
    directories: set[str]
    """The names of the top-level subdirectories."""

    def scan_directory(self, directory: PurePosixPath, *, recursive: bool = False) -> None:
        """Add the files in `directory` to `sizes`."""

    def open_subdirectory(self, name: str) -> "Storage": ...

    def fetch_file(self, name: str) -> Path:
        """Return the file's local path, after downloading the file if necessary."""

    def download_files(self, names: Iterable[str]) -> None:
        """Download those of `names` that are not on this machine, several at a time."""

    def write_cache_ref(self, *, replace: bool = True) -> None:
        """Record that this version is downloaded, so that it can be opened offline."""

    def get_cached_path(self, name: str) -> Path | None:
        """Return the file's local path, or None if the file would have to be downloaded."""

    def read(self, name: str, offset: int, length: int) -> bytes: ...

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]: ...

    def get_digests(self, names: Iterable[str]) -> dict[str, FileDigest]:
        """Return the SHA-256 that the Hub lists, for those of `names` that have one."""

    def get_file_versions(self, names: Iterable[str]) -> dict[str, object]:
        """Return, as of the listing, a value for each file that changes when its content does."""

    def list_changed_files(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` whose content may have changed since the listing."""


def list_directory(
    storage: Storage, directory: PurePosixPath, *, recursive: bool = False
) -> list[str]:
    """Return the names of the files in `directory`, or none if it is outside `storage`."""
    if directory.is_absolute() or ".." in directory.parts:
        return []
    storage.scan_directory(directory, recursive=recursive)
    prefix = f"{directory}/" if directory.parts else ""
    names = [name for name in storage.sizes if name.startswith(prefix)]
    return names if recursive else [name for name in names if "/" not in name[len(prefix) :]]

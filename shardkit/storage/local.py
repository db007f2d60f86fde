"""A local directory as a `Storage`."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from shardkit.errors import wrap_errors
from shardkit.limits import READ_BUFFER_BYTES
from shardkit.storage.base import FileDigest

_CACHE_SNAPSHOT_PATTERN = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")

FileVersion = tuple[int, int, int]
"""A file's size, modification time and change time."""


class LocalStorage:
    is_remote = False

    def __init__(self, root: Path, uri: str | None = None) -> None:
        self.root = root
        self.uri = uri or str(root)
        snapshot = _CACHE_SNAPSHOT_PATTERN.search(str(root.resolve()))
        self.id = snapshot[1].replace("--", "/") if snapshot else root.resolve().name
        self.commit = snapshot[2] if snapshot else None
        self.sizes: dict[str, int] = {}
        self.directories: set[str] = set()
        self._paths: dict[str, Path] = {}
        self._listed_versions: dict[str, FileVersion] = {}
        self.scan_directory(PurePosixPath())
        self.scan_directory(PurePosixPath("additional_chat_templates"))

    def scan_directory(self, directory: PurePosixPath, *, recursive: bool = False) -> None:
        """Add the files in `directory` to `sizes`.

        Subdirectories are scanned only on demand, because a training directory can contain or link
        to a data set of millions of files.
        """
        if directory.parts and not os.path.isdir(self.root / directory):
            return
        with wrap_errors(f"Cannot read {self.root / directory}", OSError):
            entries = list(os.scandir(self.root / directory))
        for entry in entries:
            name = str(directory / entry.name)
            if os.path.isdir(entry):
                self.directories.add(name.partition("/")[0])
                if recursive and not entry.is_symlink():
                    self.scan_directory(directory / entry.name, recursive=True)
            elif os.path.isfile(entry) and (version := self._read_version(name)):
                self.sizes[name] = self._listed_versions.setdefault(name, version)[0]

    def open_subdirectory(self, name: str) -> "LocalStorage":
        subdirectory = LocalStorage(self.root / name, self.uri)
        subdirectory.id = self.id
        subdirectory.commit = self.commit
        return subdirectory

    def fetch_file(self, name: str) -> Path:
        if name not in self._paths:  # Every read needs the path, and joining paths is slow.
            self._paths[name] = self.root / name
        return self._paths[name]

    def download_files(self, names: Iterable[str]) -> None:
        """Every file is on this machine already."""

    def write_cache_ref(self, *, replace: bool = True) -> None:
        """A directory needs no ref to be opened offline."""

    def get_cached_path(self, name: str) -> Path:
        return self.fetch_file(name)

    def read(self, name: str, offset: int, length: int) -> bytes:
        with (
            wrap_errors(f"Cannot read {name}", OSError),
            self.fetch_file(name).open("rb", READ_BUFFER_BYTES) as file,
        ):
            file.seek(offset)
            return file.read(length)

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        yield self.read(name, offset, length)

    def get_digests(self, names: Iterable[str]) -> dict[str, FileDigest]:
        """Return the digests of those of `names` that are LFS files in the Hub cache.

        In a cached snapshot, an LFS file links to a blob that is named by its SHA-256.
        """
        if self.commit is None:
            return {}
        digests = {}
        for name in self.sizes.keys() & names:
            link = self.fetch_file(name)
            if link.is_symlink() and re.fullmatch("[0-9a-f]{64}", sha256 := link.readlink().name):
                path = str(link.parent.resolve() / link.name).rpartition(f"/{self.commit}/")[2]
                digests[name] = FileDigest(self.id, self.commit, path, self.sizes[name], sha256)
        return digests

    def get_file_versions(self, names: Iterable[str]) -> dict[str, object]:
        root = str(self.root.resolve())
        # Shard parts are not in the listing, but their names contain a digest of their content.
        return {name: (root, self._listed_versions.get(name)) for name in names}

    def list_changed_files(self, names: Iterable[str]) -> list[str]:
        versions = self._listed_versions
        return [
            name
            for name in names
            if name in versions and self._read_version(name) != versions[name]
        ]

    def _read_version(self, name: str) -> FileVersion | None:
        # Unlike the modification time, the change time cannot be set back.
        with suppress(OSError):
            status = self.fetch_file(name).stat()
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None


class CachedSnapshot(LocalStorage):
    """The Hub cache's copy of a repository that cannot be reached. It may lack any file."""

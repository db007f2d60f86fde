"""A prefix in a bucket as a `Storage`."""

from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, cast
from uuid import uuid4

from shardkit.errors import ShardkitError, wrap_errors
from shardkit.storage.base import FileDigest
from shardkit.storage.bucket.block_cache import BlockCache
from shardkit.storage.bucket.url import BucketUrl
from shardkit.storage.remote import RemoteStorage
from shardkit.utils.temporary_directory import create_temporary_directory

if TYPE_CHECKING:
    from shardkit.storage.bucket.client import BucketClient, ObjectInfo


def import_client() -> type["BucketClient"]:
    try:
        from shardkit.storage.bucket.client import BucketClient
    except ModuleNotFoundError as error:
        raise ShardkitError(
            f"Bucket URLs need the package {error.name}. Run: pip install 'shardkit[buckets]'"
        ) from error
    return BucketClient


class BucketStorage(RemoteStorage):
    """Each file is pinned to the version that is first listed or read, and a change is an error.

    Weights are read by range. Other files are downloaded to a temporary directory.
    """

    download_thread_count = 16
    commit = None

    def __init__(self, client: "BucketClient") -> None:
        self.client = client
        self.uri = str(client.url)
        self.id = self.uri.rpartition("/")[2]
        self.sizes = {}
        self.directories = set()
        self._versions: dict[str, ObjectInfo] = {}
        self._scanned_directories: dict[str, list[str]] = {}
        self._cached_paths: dict[str, Path] = {}
        self._block_cache = BlockCache()
        self.scan_directory(PurePosixPath())
        if "additional_chat_templates" in self.directories:
            self.scan_directory(PurePosixPath("additional_chat_templates"))

    @classmethod
    def from_url(cls, url: BucketUrl) -> "BucketStorage":
        return cls(import_client()(url))

    @cached_property
    def cache_directory(self) -> Path:
        """It lasts until the process exits, because a model's `name_or_path` refers to it."""
        return create_temporary_directory()

    def scan_directory(self, directory: PurePosixPath, *, recursive: bool = False) -> None:
        key = "/".join(directory.parts)
        if key not in self._scanned_directories:
            objects, subdirectories = self.client.list_directory(key)
            for name, info in objects.items():
                self.sizes[name] = self._versions.setdefault(name, info).size
            self.directories.update(name.partition("/")[0] for name in subdirectories)
            self._scanned_directories[key] = subdirectories
        for subdirectory in self._scanned_directories[key] if recursive else ():
            self.scan_directory(PurePosixPath(subdirectory), recursive=True)

    def open_subdirectory(self, name: str) -> "BucketStorage":
        client = copy(self.client)
        client.url /= name
        subdirectory = BucketStorage(client)
        if not (subdirectory.sizes or subdirectory.directories):
            raise ShardkitError(f"{self.uri} has no subfolder {name}.")
        subdirectory.id = self.id
        return subdirectory

    def get_cached_path(self, name: str) -> Path | None:
        return self._cached_paths.get(name)

    def download_files(self, names: Iterable[str]) -> None:
        _ = self.cache_directory  # `cached_property` has no lock, so create it before the threads.
        super().download_files(names)

    def download(self, name: str, directory: Path | None = None) -> Path:
        self.scan_directory(PurePosixPath(name).parent)
        if name not in self.sizes:
            raise ShardkitError(f"{name} is missing from {self.uri}.")
        return self.write_local_file(name, self.stream(name, 0, self.sizes[name]), directory)

    def write_local_file(
        self, name: str, chunks: Iterable[bytes], directory: Path | None = None
    ) -> Path:
        """Write the content of `name` to `directory`, or by default to the cache."""
        path = (directory or self.cache_directory) / name
        temporary_path = path.with_name(f".{uuid4().hex}")
        with wrap_errors(f"Cannot write {path}", OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                file.writelines(chunks)
            temporary_path.replace(path)
        if directory is None:
            self._cached_paths[name] = path
        return path

    def write_cache_ref(self, *, replace: bool = True) -> None:
        """A bucket cannot be opened offline."""

    def read_view(self, name: str, offset: int, length: int) -> memoryview:
        """Return a byte range from one request, without copying or caching it."""
        version = self._versions.get(name)
        stop = min(offset + length, version.size) if version else offset + length
        if offset >= stop:
            return memoryview(b"")
        content = self.client.read(name, (offset, stop), etag=version.etag if version else None)
        self._versions.setdefault(name, content.info)
        return content.data

    def read(self, name: str, offset: int, length: int) -> bytes:
        return bytes(self.read_view(name, offset, length))

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        stop = min(offset + length, self.sizes.get(name, offset + length))
        # Callers need only the buffer protocol.
        return cast(Iterator[bytes], self._block_cache.stream(self.read_view, name, offset, stop))

    def get_digests(self, names: Iterable[str]) -> dict[str, FileDigest]:
        return {}

    def get_file_versions(self, names: Iterable[str]) -> dict[str, object]:
        return {name: (self.uri, self._versions.get(name)) for name in names}

    def list_changed_files(self, names: Iterable[str]) -> list[str]:
        """A file that changed after it was read could belong to another model than the rest."""
        listed_names = [name for name in names if name in self._versions]
        current: dict[str, ObjectInfo] = {}
        for directory in {name.rpartition("/")[0] for name in listed_names}:
            current |= self.client.list_directory(directory)[0]
        return [name for name in listed_names if current.get(name) != self._versions[name]]

"""What the Hub and buckets have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardkit.storage.base import Storage
from shardkit.utils.thread_pool import run_in_threads


class RemoteStorage(Storage):
    is_remote = True
    download_thread_count: int

    @abstractmethod
    def open_subdirectory(self, name: str) -> "RemoteStorage": ...

    @abstractmethod
    def download(self, name: str, directory: Path | None = None) -> Path:
        """Download a file to `directory`, or by default to the cache, and return its path."""

    def fetch_file(self, name: str) -> Path:
        return self.get_cached_path(name) or self.download(name)

    def download_files(self, names: Iterable[str]) -> None:
        def fetch_files(thread_names: Iterator[str]) -> None:
            for name in thread_names:
                self.fetch_file(name)

        run_in_threads(names, fetch_files, self.download_thread_count)

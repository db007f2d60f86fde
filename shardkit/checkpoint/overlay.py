"""One `Storage` whose files come from several."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from shardkit.storage.base import FileDigest, Storage, list_directory


class OverlayStorage:
    """The files of `base` except `hidden_files`, plus files from their `owners`."""

    def __init__(
        self, base: Storage, owners: Mapping[str, Storage], hidden_files: Collection[str] = ()
    ) -> None:
        self.uri = base.uri
        self.id = base.id
        self.commit = base.commit
        self.is_remote = base.is_remote
        self.directories = base.directories
        self.base = base
        self._owners = owners
        self._hidden_files = hidden_files
        self.sizes = {name: owner.sizes[name] for name, owner in owners.items()}
        self._add_base_files(base.sizes)

    def _add_base_files(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._hidden_files:
                self.sizes.setdefault(name, self.base.sizes[name])

    def _get_owner(self, name: str) -> Storage:
        return self._owners.get(name, self.base)

    def scan_directory(self, directory: PurePosixPath, *, recursive: bool = False) -> None:
        self._add_base_files(list_directory(self.base, directory, recursive=recursive))

    def open_subdirectory(self, name: str) -> Storage:
        return self.base.open_subdirectory(name)

    def fetch_file(self, name: str) -> Path:
        return self._get_owner(name).fetch_file(name)

    def download_files(self, names: Iterable[str]) -> None:
        for name in names:
            self.fetch_file(name)

    def write_cache_ref(self, *, replace: bool = True) -> None:
        self.base.write_cache_ref(replace=replace)

    def get_cached_path(self, name: str) -> Path | None:
        return self._get_owner(name).get_cached_path(name)

    def read(self, name: str, offset: int, length: int) -> bytes:
        return self._get_owner(name).read(name, offset, length)

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        return self._get_owner(name).stream(name, offset, length)

    def get_digests(self, names: Iterable[str]) -> dict[str, FileDigest]:
        digests: dict[str, FileDigest] = {}
        for name in names:
            digests |= self._get_owner(name).get_digests([name])
        return digests

    def get_file_versions(self, names: Iterable[str]) -> dict[str, object]:
        return {name: self._get_owner(name).get_file_versions([name]) for name in names}

    def list_changed_files(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._get_owner(name).list_changed_files([name])]

"""Shards on the Hub or in a bucket. `root` has the manifest and the files downloaded so far."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from shardkit.errors import ShardkitError
from shardkit.limits import MAX_JSON_BYTES
from shardkit.shards.bucket_layout import get_replacement_name
from shardkit.shards.manifest import MANIFEST_FILE, is_part
from shardkit.shards.reader.remote_files import BucketPart, HubPart
from shardkit.shards.reader.shard_reader import ShardFile, ShardReader
from shardkit.shards.writer.staging import STAGING_DIRECTORY
from shardkit.storage.base import Storage
from shardkit.storage.bucket.errors import ObjectNotFoundError
from shardkit.storage.bucket.storage import BucketStorage
from shardkit.storage.remote import RemoteStorage
from shardkit.tensors.safetensors_header import TensorInfo, read_header

_THREAD_COUNT = 8


class RemoteShardReader[Remote: RemoteStorage](ShardReader):
    def __init__(self, remote: Remote) -> None:
        if (size := remote.sizes[MANIFEST_FILE]) > MAX_JSON_BYTES:
            raise ShardkitError(
                f"{MANIFEST_FILE} is {size:,} bytes; the limit is {MAX_JSON_BYTES:,}."
            )
        super().__init__(remote.fetch_file(MANIFEST_FILE).parent)
        self.remote = remote

    def open_files(self, names: Iterable[str]) -> list[ShardFile]:
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            return list(pool.map(self.open, names))

    def _read_remote_header(self, name: str) -> dict[str, TensorInfo]:
        self.remote.scan_directory(PurePosixPath(name).parent)
        if name not in self.remote.sizes:
            raise self._create_missing_error(name, self.remote.uri)
        self._check_size(name, self.remote.sizes[name])
        return read_header(name, self.remote.sizes[name], partial(self.remote.read, name))


class HubShardReader(RemoteShardReader[RemoteStorage]):
    def __init__(self, remote: RemoteStorage) -> None:
        super().__init__(remote)
        # A manifest alone must not replace the ref of an older commit that is fully cached.
        remote.write_cache_ref(replace=False)

    def fetch(self, ranks: Collection[int] | None) -> None:
        self.remote.download_files(self.manifest.list_rank_files(ranks))
        self.remote.write_cache_ref(replace=ranks is None or len(ranks) > 0)

    def open_rank(self, rank: int) -> list[ShardFile]:
        parts = super().open_rank(rank)
        self._write_ref_if_cached()
        return parts

    def _open_file(self, name: str) -> ShardFile:
        if not is_part(name):
            self.remote.fetch_file(name)
        if self.remote.get_cached_path(name):
            return super()._open_file(name)
        return HubPart(
            name,
            self.manifest.files[name],
            self._read_remote_header(name),
            self.remote,
            partial(self._open_downloaded, name),
        )

    def _open_downloaded(self, name: str) -> ShardFile:
        self._open_files[name] = super()._open_file(name)
        self._write_ref_if_cached()
        return self._open_files[name]

    def _write_ref_if_cached(self) -> None:
        if not any(isinstance(file, HubPart) for file in [*self._open_files.values()]):
            self.remote.write_cache_ref()


class BucketShardReader(RemoteShardReader[BucketStorage]):
    def __init__(self, remote: BucketStorage) -> None:
        super().__init__(remote)
        # During a commit, the prefix also has auxiliary files of the other shards.
        for name in remote.sizes.keys() - {MANIFEST_FILE, *self.manifest.files}:
            del remote.sizes[name]

    @property
    def location(self) -> str:
        return self.remote.uri

    @property
    def storage(self) -> Storage:
        return self.remote

    def has_directory(self, name: str) -> bool:
        return name in self.remote.directories

    def fetch(self, ranks: Collection[int] | None) -> None:
        """Download only the auxiliary files, because parts are streamed."""
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            list(pool.map(self._fetch_auxiliary_file, self.manifest.auxiliary_files))

    def _open_file(self, name: str) -> ShardFile:
        if is_part(name):
            tensors = self._read_remote_header(name)
            return BucketPart(name, self.manifest.files[name], tensors, self.remote)
        self._fetch_auxiliary_file(name)
        return super()._open_file(name)

    def _fetch_auxiliary_file(self, name: str) -> None:
        """Download the file if it exists. `open` reports a missing one."""
        remote = self.remote
        if remote.get_cached_path(name):
            return
        if STAGING_DIRECTORY in remote.directories:
            with suppress(ObjectNotFoundError):
                content = remote.client.read(get_replacement_name(self.manifest.files[name]))
                remote.write_local_file(name, [bytes(content.data)])
                remote.sizes[name] = len(content.data)
                return
        remote.scan_directory(PurePosixPath(name).parent)
        if name in remote.sizes:
            remote.fetch_file(name)

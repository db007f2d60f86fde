"""The requests to a bucket. obstore retries throttling, server errors and dropped connections."""

import os
from collections.abc import Buffer, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import obstore
from obstore.store import from_url

from shardkit.errors import ShardkitError
from shardkit.storage.bucket.errors import (
    InterruptedListingError,
    ObjectNotFoundError,
    translate_bucket_errors,
)
from shardkit.storage.bucket.settings import read_store_settings
from shardkit.storage.bucket.url import BucketUrl

RETRY_CONFIG: Any = {
    "max_retries": 10,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=10)},
}
MAX_COPY_BYTES = 5 << 30
"""S3's limit for a copy within the server."""
_LISTING_ATTEMPTS = 4
# obstore's default of 30 s for a whole request fails on a slow link.
_REQUEST_TIMEOUT = timedelta(minutes=30)
_STALL_TIMEOUT = timedelta(seconds=30)
_UPLOAD_CHUNK_BYTES = 8 << 20
_UPLOAD_CONCURRENCY = 4

# The process in which obstore's threads run. A fork inherits their state but not the threads.
_runtime_pid: int | None = None


class ObjectInfo(NamedTuple):
    size: int
    etag: str | None
    version: str | None


class ObjectContent(NamedTuple):
    data: memoryview
    info: ObjectInfo
    metadata: Mapping[str, str]


class BucketClient:
    """The objects under `url`, by relative name. Methods raise only `ShardkitError`."""

    def __init__(self, url: BucketUrl) -> None:
        self.url = url
        with self._guard_request("", "open"):
            self._settings = read_store_settings(url.scheme)
            self._read_store = self._create_store(read_timeout=_STALL_TIMEOUT)

    @cached_property
    def _write_store(self) -> Any:
        """It has no stall timeout, because no response arrives during an upload or a copy."""
        return self._create_store()

    def _create_store(self, **options: timedelta) -> Any:
        # The default endpoints use HTTPS, so HTTP needs an endpoint that the user has set.
        client_options = {"allow_http": True, "timeout": _REQUEST_TIMEOUT, **options}
        client_options |= self._settings.get("client_options", {})
        settings: dict[str, Any] = self._settings | {
            "client_options": client_options,
            "retry_config": RETRY_CONFIG,
        }
        return from_url(f"{self.url.scheme}://{self.url.bucket}", **settings)

    @contextmanager
    def _guard_request(self, name: str, action: str) -> Iterator[str]:
        """Yield the key of `name`, for a request in the block."""
        global _runtime_pid
        _runtime_pid = _runtime_pid or os.getpid()
        url = self.url / name
        if _runtime_pid != os.getpid():
            raise ShardkitError(
                f"Cannot {action} {url}: this process was forked after its parent had used a "
                "bucket, which obstore does not support. Start it with the 'spawn' method, or "
                "fork before the first use."
            )
        with translate_bucket_errors(url, action):
            yield url.prefix

    def list_directory(self, directory: str) -> tuple[dict[str, ObjectInfo], list[str]]:
        """Return the objects and the subdirectories that are directly in `directory`."""
        for _ in range(_LISTING_ATTEMPTS - 1):
            with suppress(InterruptedListingError):
                return self._request_listing(directory)
        return self._request_listing(directory)

    def _request_listing(self, directory: str) -> tuple[dict[str, ObjectInfo], list[str]]:
        with self._guard_request(directory, "list") as key:
            listing = obstore.list_with_delimiter(self._read_store, key or None)
        prefix = f"{self.url.prefix}/".lstrip("/")
        objects = {
            item["path"].removeprefix(prefix): _parse_info(item)
            for item in listing["objects"]
            if item["path"] != key  # Consoles create an empty object that marks the directory.
        }
        return objects, [path.removeprefix(prefix) for path in listing["common_prefixes"]]

    def list_tree(self, directory: str) -> dict[str, ObjectInfo]:
        objects, subdirectories = self.list_directory(directory)
        for subdirectory in subdirectories:
            objects |= self.list_tree(subdirectory)
        return objects

    def read(
        self, name: str, byte_range: tuple[int, int] | None = None, *, etag: str | None = None
    ) -> ObjectContent:
        """Raise `ObjectChangedError` if `etag` is given and is not the object's."""
        options: Any = {"if_match": etag} if etag else {}
        if byte_range:
            options["range"] = byte_range
        with self._guard_request(name, "read") as key:
            response = obstore.get(self._read_store, key, options=options)
            info = _parse_info(response.meta)
            metadata = response.attributes
            return ObjectContent(memoryview(response.bytes()), info, metadata)

    def write(self, name: str, data: bytes) -> None:
        with self._guard_request(name, "write") as key:
            obstore.put(self._write_store, key, data)

    def write_conditionally(
        self,
        name: str,
        data: bytes,
        *,
        expected: ObjectInfo | None,
        metadata: dict[str, str] | None = None,
    ) -> None:
        """Raise `ObjectChangedError` unless the object is `expected`, where None means absent."""
        mode: Any = "create"
        if expected:  # GCS compares the version, which the other clouds may not report.
            fields = {"e_tag": expected.etag, "version": expected.version}
            mode = {field: value for field, value in fields.items() if value}
        with self._guard_request(name, "write") as key:
            obstore.put(self._write_store, key, data, mode=mode, attributes=metadata)

    def start_upload(self, name: str) -> "Upload":
        with self._guard_request(name, "write") as key:
            writer = obstore.open_writer(
                self._write_store,
                key,
                buffer_size=_UPLOAD_CHUNK_BYTES,
                max_concurrency=_UPLOAD_CONCURRENCY,
            )
        return Upload(self.url / name, writer)

    def copy(self, source_name: str, target_name: str, size: int) -> None:
        if size <= MAX_COPY_BYTES:
            with self._guard_request(target_name, "write") as key:
                obstore.copy(self._write_store, (self.url / source_name).prefix, key)
            return
        upload = self.start_upload(target_name)
        for start in range(0, size, _UPLOAD_CHUNK_BYTES):
            upload.write(self.read(source_name, (start, start + _UPLOAD_CHUNK_BYTES)).data)
        upload.finish()

    def delete(self, names: Sequence[str]) -> None:
        """Delete those of `names` that exist."""
        for name in names:
            with suppress(ObjectNotFoundError), self._guard_request(name, "delete") as key:
                obstore.delete(self._write_store, key)


class Upload:
    """A sequential upload with a few chunks in flight. The object appears at `finish`."""

    def __init__(self, url: BucketUrl, writer: "obstore.WritableFile") -> None:
        self._url = url
        self._writer = writer

    def write(self, data: Buffer) -> None:
        with translate_bucket_errors(self._url, "write"):
            # obstore does not copy a buffer, and the caller may reuse it.
            self._writer.write(bytes(data))

    def finish(self) -> None:
        with translate_bucket_errors(self._url, "write"):
            self._writer.close()


def _parse_info(metadata: Mapping[str, Any]) -> ObjectInfo:
    return ObjectInfo(metadata["size"], metadata["e_tag"], metadata["version"])

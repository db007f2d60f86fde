"""Resolving a user-supplied location to a `Storage`."""

import os
import re
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.storage.base import Storage
from shardkit.storage.bucket.storage import BucketStorage
from shardkit.storage.bucket.url import BucketUrl, is_bucket_url, parse_bucket_url
from shardkit.storage.local import CachedSnapshot, LocalStorage
from shardkit.utils.logger import logger
from shardkit.utils.paths import parse_local_path

Location = str | os.PathLike[str]

GGUF_ADVICE = (
    "GGUF is llama.cpp's format; convert the transformers checkpoint that it was made from."
)
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_id(location: Location) -> bool:
    """Return whether `location` is a string in the form of a Hub id that names no local path."""
    return (
        isinstance(location, str)
        and bool(_HUB_ID_PATTERN.fullmatch(location))
        and not os.path.lexists(location)
    )


def parse_location(location: Location) -> Path | BucketUrl:
    """Parse a location that cannot be a Hub id, such as an output."""
    return parse_bucket_url(location) if is_bucket_url(location) else parse_local_path(location)


def open_storage(
    location: Location, revision: str | None = None, *, commit: str | None = None
) -> Storage:
    """Open a directory, a bucket URL, or a Hub repository or, if it is unreachable, its cache.

    `commit` pins a Hub id to the commit to which another rank has resolved `revision`.
    """
    uri = os.fspath(location)
    if is_hub_id(location):
        return _open_hub_storage(uri, revision, commit)
    root = parse_location(uri)
    if isinstance(root, BucketUrl):
        return _open_bucket_storage(root, revision)
    if os.path.isfile(root):
        advice = "Pass the directory that contains it and config.json."
        raise ShardkitError(f"{uri} is a file. {GGUF_ADVICE if uri.endswith('.gguf') else advice}")
    if not uri or not os.path.isdir(root):
        raise ShardkitError(f"There is no directory {uri}.")
    if revision is not None:
        raise ShardkitError(
            f"{uri} is a directory; revision={revision!r} applies only to a Hub id."
        )
    return LocalStorage(root, uri)


def _open_bucket_storage(url: BucketUrl, revision: str | None) -> Storage:
    if revision is not None:
        raise ShardkitError(f"{url} is a bucket; revision={revision!r} applies only to a Hub id.")
    storage = BucketStorage.from_url(url)
    if not (storage.sizes or storage.directories):
        raise ShardkitError(f"There are no files under {url}. Check the prefix.")
    return storage


def _open_hub_storage(repo_id: str, revision: str | None, commit: str | None) -> Storage:
    from shardkit.storage.hub.errors import HubUnreachableError
    from shardkit.storage.hub.repository import HubRepository, find_cached_snapshot

    try:
        return HubRepository(repo_id, revision, commit=commit)
    except HubUnreachableError:
        if (snapshot := find_cached_snapshot(repo_id, commit or revision)) is None:
            raise
    logger.warning(f"The Hub is unreachable; using the cached {repo_id} at commit {snapshot.name}.")
    return CachedSnapshot(snapshot, repo_id)

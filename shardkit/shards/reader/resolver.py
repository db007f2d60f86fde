"""Finding the shards in a storage, which may contain several TP sizes as `tpN/` directories."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.shards.manifest import MANIFEST_FILE
from shardkit.shards.reader.remote_reader import BucketShardReader, HubShardReader
from shardkit.shards.reader.shard_reader import (
    ShardReader,
    check_unambiguous,
    list_checkpoint_weights,
)
from shardkit.shards.writer.commit import has_pending_commit, recover_pending_commit
from shardkit.shards.writer.staging import STAGING_DIRECTORY
from shardkit.storage.base import Storage
from shardkit.storage.bucket.storage import BucketStorage
from shardkit.storage.local import LocalStorage
from shardkit.storage.registry import Location, open_storage
from shardkit.storage.remote import RemoteStorage
from shardkit.utils.logger import logger

TpSelector = Callable[[list[int]], int]
"""Selects one of the available TP sizes."""


@dataclass(frozen=True)
class ResolvedShards:
    """Shards of one TP size, of which at least the manifest is on this machine."""

    reader: ShardReader
    repository: RemoteStorage | None = None

    def fetch(self, ranks: Collection[int] | None = None) -> ShardReader:
        """Download the files that `ranks` need, or every file, and return the reader.

        The reader reads any other part by range, which includes every part in a bucket.
        """
        self.reader.fetch(ranks)
        return self.reader


def resolve_shards(
    location: Location,
    tp: int | None = None,
    revision: str | None = None,
    *,
    select_default: TpSelector = min,
) -> ResolvedShards:
    """Return the shards for `tp` ranks or, if `tp` is None, of the size that is selected."""

    def select_tp(tp_sizes: list[int]) -> int:
        available = ", ".join(map(str, tp_sizes))
        if tp is not None and tp not in tp_sizes:
            raise ShardkitError(
                f"There are no shards for tp={tp}. Available TP sizes: {available}."
            )
        selected = tp or select_default(tp_sizes)
        if tp is None and len(tp_sizes) > 1:
            logger.info(f"Using tp={selected} (available: {available}). Select another with --tp.")
        return selected

    storage = open_storage(location, revision)
    shards = find_shards(storage, select_tp)
    if shards is None:
        raise ShardkitError(
            f"{storage.uri} has no {MANIFEST_FILE}, so it contains no finished shards. "
            "Create them with `shardkit convert`."
        )
    if tp is not None:
        select_tp([shards.reader.manifest.tp])
    return shards


def find_shards(storage: Storage, select_tp: TpSelector) -> ResolvedShards | None:
    """Return None if `storage` contains no shards, as for a plain checkpoint."""
    if isinstance(storage, RemoteStorage):
        return _find_remote_shards(storage, select_tp)
    if isinstance(storage, LocalStorage):
        return _find_local_shards(storage.root, select_tp)
    return None


def _find_remote_shards(root: RemoteStorage, select_tp: TpSelector) -> ResolvedShards | None:
    storage = root
    tp_sizes = [] if MANIFEST_FILE in root.sizes else parse_tp_sizes(root.directories)
    # As in a directory, a checkpoint in a bucket may contain shards of itself.
    if tp_sizes and not (isinstance(root, BucketStorage) and "config.json" in root.sizes):
        storage = root.open_subdirectory(get_tp_directory(select_tp(tp_sizes)))
    if MANIFEST_FILE not in storage.sizes:
        if STAGING_DIRECTORY in storage.directories and not list_checkpoint_weights(storage.sizes):
            raise _create_unfinished_error(storage.uri)
        return None
    check_unambiguous(storage.uri, [*root.sizes, *storage.sizes])
    if isinstance(storage, BucketStorage):
        return ResolvedShards(BucketShardReader(storage), storage)
    return ResolvedShards(HubShardReader(storage), storage)


def _find_local_shards(root: Path, select_tp: TpSelector) -> ResolvedShards | None:
    if _is_shard_directory(root):
        return ResolvedShards(open_shard_directory(root))
    if (root / "config.json").exists():  # A checkpoint may contain shards of itself.
        return None
    directories = [path for path in root.glob("tp*") if _is_shard_directory(path)]
    # The Hub cache may have only the manifest of some TP sizes.
    directories = [path for path in directories if any(path.glob("rank-*"))] or directories
    if tp_sizes := parse_tp_sizes(path.name for path in directories):
        return ResolvedShards(open_shard_directory(root / get_tp_directory(select_tp(tp_sizes))))
    return None


def open_shard_directory(directory: Path) -> ShardReader:
    """Complete the directory's interrupted commit, if it has one, and open it for reading."""
    recover_pending_commit(directory)
    if os.path.exists(directory / STAGING_DIRECTORY) and not os.path.lexists(
        directory / MANIFEST_FILE
    ):
        raise _create_unfinished_error(str(directory))
    return ShardReader(directory)


def _create_unfinished_error(location: str) -> ShardkitError:
    return ShardkitError(
        f"{location} has no {MANIFEST_FILE}, so it contains no finished shards. "
        "Its conversion is unfinished; run the same command again to resume."
    )


def _is_shard_directory(directory: Path) -> bool:
    """Return whether `directory` contains shards, finished or not."""
    if has_pending_commit(directory) or os.path.lexists(directory / MANIFEST_FILE):
        return True
    return os.path.lexists(directory / STAGING_DIRECTORY) and not os.path.lexists(
        directory / "config.json"
    )


def get_tp_directory(tp: int) -> str:
    return f"tp{tp}"


def parse_tp_sizes(directories: Iterable[str]) -> list[int]:
    return sorted(int(name[2:]) for name in directories if re.fullmatch(r"tp[1-9][0-9]*", name))

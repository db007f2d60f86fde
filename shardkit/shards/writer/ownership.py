"""Verifying that shardkit wrote a file. No other file is ever replaced or removed."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from shardkit.errors import ShardkitError, format_names
from shardkit.shards.checksums import BLOCK_BYTES, compute_checksum
from shardkit.shards.manifest import FileRecord
from shardkit.storage.bucket.url import BucketUrl


def matches_record(path: Path, record: FileRecord | None) -> bool:
    """Return whether `path` is a regular file with the size and checksums of `record`."""
    if record is None or not path.is_file() or path.stat().st_size != record.size:
        return False
    with path.open("rb") as file:
        blocks = iter(partial(file.read, BLOCK_BYTES), b"")
        return tuple(map(compute_checksum, blocks)) == record.checksums


def create_record(content: bytes | memoryview) -> FileRecord:
    view = memoryview(content)
    blocks = (view[start : start + BLOCK_BYTES] for start in range(0, len(view), BLOCK_BYTES))
    return FileRecord(size=len(view), checksums=tuple(map(compute_checksum, blocks)))


def reject_foreign_files(output: Path | BucketUrl, names: Collection[str]) -> None:
    if names:
        raise ShardkitError(
            f"{format_names(names)} in {output} was not written by shardkit, or has been "
            "modified. Move it out of the directory first."
        )

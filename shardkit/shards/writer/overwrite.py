"""Checking that writing to an output directory cannot destroy a user's files."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from shardkit.errors import ShardkitError, format_names, wrap_errors
from shardkit.shards.manifest import MANIFEST_FILE
from shardkit.shards.reader.shard_reader import ShardReader, check_unambiguous
from shardkit.shards.writer.ownership import matches_record, reject_foreign_files
from shardkit.shards.writer.staging import STAGING_DIRECTORY, is_staged_directory
from shardkit.storage.bucket.url import BucketUrl

# File systems and tools create these, and shardkit never writes a file with such a name.
_IGNORED_NAMES = {STAGING_DIRECTORY, "lost+found", ".git", ".gitattributes", ".DS_Store"}


def check_empty(
    output_directory: Path, *, allow_shards: bool = False, ignored_files: Collection[str] = ()
) -> None:
    """Raise unless `output_directory` is empty or, if `allow_shards` is true, contains shards.

    `ignored_files` are paths relative to `output_directory` that do not count as content.
    """
    with wrap_errors(f"Cannot write to {output_directory}", OSError):
        names = (
            set(os.listdir(output_directory)) - _IGNORED_NAMES
            if os.path.lexists(output_directory)
            else set()
        )
        if allow_shards and MANIFEST_FILE in names:
            return
        existing_names = [
            name for name in names if _has_content(output_directory, name, ignored_files)
        ]
    if existing_names:
        raise ShardkitError(
            f"{output_directory} is not empty ({format_names(existing_names)}). "
            "Choose a new or empty directory."
        )


def _has_content(output_directory: Path, name: str, ignored_files: Collection[str]) -> bool:
    if name in ignored_files:
        return False
    # A killed run may have created a directory for a file that it had yet to move.
    is_shardkit_directory = (
        is_staged_directory(output_directory, name) and not (output_directory / name).is_symlink()
    )
    if not is_shardkit_directory or not (output_directory / name).is_dir():
        return True
    return any(
        _has_content(output_directory, f"{name}/{child}", ignored_files)
        for child in os.listdir(output_directory / name)
    )


def check_before_locking(output: Path | BucketUrl, *, allow_shards: bool = False) -> None:
    """Reject a non-empty directory before anything is downloaded.

    A directory with staged files is checked later, under the lock, and so is a bucket's prefix.
    """
    if isinstance(output, Path) and not os.path.lexists(output / STAGING_DIRECTORY):
        check_empty(output, allow_shards=allow_shards)


def open_existing_shards(output_directory: Path) -> ShardReader | None:
    check_empty(output_directory, allow_shards=True)
    if not os.path.lexists(output_directory / MANIFEST_FILE):
        return None
    check_unambiguous(str(output_directory), os.listdir(output_directory))
    try:
        return ShardReader(output_directory)
    except ShardkitError as error:
        raise ShardkitError(
            f"{output_directory} is not empty, and shardkit cannot determine which files it "
            f"wrote. Delete the directory or choose another. ({error})"
        ) from error


def check_replaceable(
    existing_shards: ShardReader, auxiliary_files: Collection[str], directories: Iterable[str]
) -> None:
    """Raise if a write would follow a symlink, or replace a file that a user created or edited."""
    output_directory = existing_shards.root
    previous_auxiliary_files = existing_shards.manifest.auxiliary_files
    names = [*auxiliary_files, *existing_shards.manifest.files]
    parents = {
        *map(Path, directories),
        *(path for name in names for path in Path(name).parents),
    }
    for directory in parents - {Path()}:
        if os.path.islink(output_directory / directory):
            raise ShardkitError(
                f"{output_directory / directory} is a symbolic link, which shardkit does not "
                "write through. Remove it or choose another output directory."
            )
    records = existing_shards.manifest.files
    existing_files = [
        name
        for name in {*auxiliary_files, *previous_auxiliary_files}
        if os.path.lexists(output_directory / name)
    ]
    reject_foreign_files(
        output_directory,
        [
            name
            for name in existing_files
            if not matches_record(output_directory / name, records.get(name))
        ],
    )

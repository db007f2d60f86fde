"""Downloading the files of selected ranks into a shard directory."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.limits import read_bounded
from shardkit.shards.manifest import MANIFEST_FILE
from shardkit.shards.reader.integrity import list_present_ranks
from shardkit.shards.reader.remote_reader import BucketShardReader
from shardkit.shards.reader.resolver import ResolvedShards
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.writer.block_writer import copy_file
from shardkit.shards.writer.commit import commit_shards, complete_pending_commit, get_staged_name
from shardkit.shards.writer.overwrite import (
    check_replaceable,
    open_existing_shards,
)
from shardkit.shards.writer.ownership import matches_record
from shardkit.shards.writer.staging import Staging, make_directory_no_symlinks
from shardkit.utils.thread_pool import run_in_threads

_THREAD_COUNT = 4
_RANK_RANGE_PATTERN = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def require_single_tp_size(tp_sizes: list[int]) -> int:
    if len(tp_sizes) > 1:
        raise ShardkitError(
            f"There are shards for TP {', '.join(map(str, tp_sizes))}. Select one with --tp."
        )
    return tp_sizes[0]


def parse_ranks(ranks: str | Iterable[int] | None, tp: int) -> set[int]:
    """Parse a string such as "0-3,6", or rank numbers. None selects all ranks."""
    if ranks is None:
        return set(range(tp))
    selected: set[int] = set()
    for item in ranks.split(",") if isinstance(ranks, str) else map(str, ranks):
        match = _RANK_RANGE_PATTERN.fullmatch(item)
        rank_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not rank_range or rank_range.stop > tp:
            raise ShardkitError(
                f"{item!r} is not a rank or a range of ranks within 0-{tp - 1}. Example: 0-1,3."
            )
        selected.update(rank_range)
    if not selected:
        raise ShardkitError("ranks is empty. Pass at least one rank, or omit it to pull all.")
    return selected


def download_shards(
    shards: ResolvedShards, ranks: set[int], output_directory: Path, *, repo_id: str, force: bool
) -> None:
    """Stage the files of `ranks` that `output_directory` lacks, verify them and commit them."""
    reader = shards.reader
    records = reader.manifest.files
    if isinstance(reader, BucketShardReader):  # Only the reader finds a staged auxiliary file.
        reader.fetch([])
    with Staging(output_directory) as staging:
        complete_pending_commit(staging)
        names = _list_required_files(reader, ranks, output_directory, force=force)
        staging.begin(f"pull {reader.digest}")
        # Files that an interrupted pull of other ranks staged must not be committed with these.
        for name in records.keys() - set(names):
            staging.get_path(get_staged_name(name)).unlink(missing_ok=True)
        pending_names = [
            name
            for name in names
            if not staging.get_finished_record(get_staged_name(name), records[name].size)
        ]
        staging.check_space(sum(records[name].size for name in pending_names))
        download_directory = staging.root / "downloads"
        make_directory_no_symlinks(output_directory, download_directory)

        def stage_files(queue: Iterator[str]) -> None:
            for name in queue:
                target = staging.create_file(get_staged_name(name))
                _fetch_file(shards, name, target, download_directory)
                if not matches_record(target, records[name]):
                    target.unlink()
                    raise ShardkitError(f"{name} from {repo_id} does not match its checksums.")
                staging.mark_finished(get_staged_name(name), records[name])

        run_in_threads(pending_names, stage_files, _THREAD_COUNT)
        commit_shards(staging, read_bounded(reader.root / MANIFEST_FILE))


def _list_required_files(
    reader: ShardReader, ranks: set[int], output_directory: Path, *, force: bool
) -> list[str]:
    """Return the files to stage, and raise if they would overwrite something that must be kept."""
    manifest = reader.manifest
    names = manifest.list_rank_files(None if len(ranks) == manifest.tp else ranks)
    existing = open_existing_shards(output_directory)
    if existing and existing.digest == reader.digest:
        if len(ranks.union(list_present_ranks(existing))) == manifest.tp:
            names = manifest.list_rank_files(None)
        names = [
            name
            for name in names
            if not matches_record(output_directory / name, manifest.files[name])
        ]
        check_replaceable(existing, [], [])
    elif existing:
        if not force:
            raise ShardkitError(
                f"{output_directory} contains different shards. Use --force to replace them."
            )
        check_replaceable(existing, manifest.auxiliary_files, map(os.path.dirname, names))
    return names


def _fetch_file(shards: ResolvedShards, name: str, target: Path, download_directory: Path) -> None:
    repository = shards.repository
    if repository and not repository.get_cached_path(name):
        repository.download(name, download_directory).replace(target)
    else:
        shards.reader.open(name)  # Reports the cause of a wrong size, such as an LFS pointer.
        copy_file(shards.reader.root / name, target)

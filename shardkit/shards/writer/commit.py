"""Committing staged shards atomically: a directory opens as either the old or the new shards.

A manifest in the staging directory is the commit point, and every file to be moved is on disk
before it is written. The moves are idempotent, so the next process that opens the directory
completes them. Files are only renamed and unlinked, so a running engine's memory maps stay valid.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.limits import read_bounded
from shardkit.shards.checksums import compute_checksum, compute_content_digest
from shardkit.shards.manifest import MANIFEST_FILE, FileRecord, is_part, parse_manifest
from shardkit.shards.writer.ownership import matches_record, reject_foreign_files
from shardkit.shards.writer.staging import (
    STAGING_DIRECTORY,
    Staging,
    make_directory_no_symlinks,
    remove_empty_parents,
    sync_path,
    write_synced,
)

_PREVIOUS_MANIFEST = "previous.json"
_JOB_ATTRIBUTE = "user.shardkit.job"


def format_part_name(stem: str, record: FileRecord) -> str:
    """A part's final name contains the digest of its content."""
    return f"{stem}-{compute_content_digest(record.checksums)}.safetensors"


def key_by_final_name(records_by_stem: Mapping[str, FileRecord]) -> dict[str, FileRecord]:
    return {format_part_name(stem, record): record for stem, record in records_by_stem.items()}


def get_staged_name(name: str) -> str:
    return name.rpartition("-")[0] if is_part(name) else name


def commit_shards(staging: Staging, manifest: bytes) -> None:
    staged_files = _find_staged_files(staging, parse_manifest(manifest)[0].files)
    if (staging.output_directory / MANIFEST_FILE).exists():
        write_synced(
            staging.root / _PREVIOUS_MANIFEST,
            read_bounded(staging.output_directory / MANIFEST_FILE),
        )
    _check_targets(staging, staged_files)
    for name in filter(is_part, staged_files):
        _make_read_only(staged_files[name])
    pending_path = staging.root / "pending.json"
    write_synced(pending_path, manifest)
    # The job id is not in the manifest, which must not depend on when the source was copied.
    with suppress(OSError):
        os.setxattr(pending_path, _JOB_ATTRIBUTE, _encode_job_attribute(staging.job_id, manifest))
    for directory in {path.parent for path in staged_files.values()}:
        sync_path(directory)
    pending_path.replace(staging.root / MANIFEST_FILE)
    sync_path(staging.root)
    complete_pending_commit(staging)


def _find_staged_files(staging: Staging, names: Iterable[str]) -> dict[str, Path]:
    paths = {name: staging.get_path(get_staged_name(name)) for name in names}
    return {name: path for name, path in paths.items() if os.path.lexists(path)}


def _make_read_only(path: Path) -> None:
    """Overwriting a mapped part would terminate a running engine with SIGBUS."""
    with suppress(OSError):  # Some file systems have no permission bits.
        path.chmod(path.stat().st_mode & ~0o222)


def _check_targets(staging: Staging, names: Iterable[str]) -> None:
    """Raise unless the manifest, and each existing file of `names`, may be replaced."""
    output_directory = staging.output_directory
    previous_records = _read_file_records(staging.root / _PREVIOUS_MANIFEST)
    foreign_files = [
        name
        for name in names
        if os.path.lexists(output_directory / name)
        and not _is_shardkit_file(output_directory, name, previous_records)
    ]
    if (
        os.path.lexists(output_directory / MANIFEST_FILE)
        and _read_file_records(output_directory / MANIFEST_FILE) != previous_records
    ):
        foreign_files.append(MANIFEST_FILE)
    reject_foreign_files(output_directory, foreign_files)


def _is_shardkit_file(output_directory: Path, name: str, records: dict[str, FileRecord]) -> bool:
    # A part's name contains its digest, so a part with other content is a corrupt copy.
    return is_part(name) or matches_record(output_directory / name, records.get(name))


def _encode_job_attribute(job: str, manifest: bytes) -> bytes:
    # An extended attribute survives when `cp` overwrites the file, so it includes a checksum.
    return f"{job} {compute_checksum(manifest)}".encode()


def was_committed_by(output_directory: Path, job: str) -> bool:
    """Return whether `job` wrote the manifest, or False if the extended attribute is missing."""
    try:
        attribute = os.getxattr(output_directory / MANIFEST_FILE, _JOB_ATTRIBUTE)
    except OSError:
        return False
    return attribute == _encode_job_attribute(job, read_bounded(output_directory / MANIFEST_FILE))


def has_pending_commit(output_directory: Path) -> bool:
    return os.path.exists(output_directory / STAGING_DIRECTORY / MANIFEST_FILE)


def recover_pending_commit(directory: Path) -> None:
    """Take the lock and complete a commit that was interrupted, if there is one."""
    if has_pending_commit(directory):
        with Staging(directory) as staging:
            complete_pending_commit(staging)


def complete_pending_commit(staging: Staging) -> None:
    output_directory = staging.output_directory
    if has_pending_commit(output_directory):
        names = _read_file_records(staging.root / MANIFEST_FILE)
        staged_files = _find_staged_files(staging, names)
        _check_targets(staging, staged_files)
        for name, path in staged_files.items():
            make_directory_no_symlinks(output_directory, (output_directory / name).parent)
            path.replace(output_directory / name)
        for directory in filter(Path.is_dir, {(output_directory / name).parent for name in names}):
            sync_path(directory)
        (staging.root / MANIFEST_FILE).replace(output_directory / MANIFEST_FILE)
        sync_path(output_directory)
    if (staging.root / _PREVIOUS_MANIFEST).exists():
        with suppress(ShardkitError):
            previous_records = _read_file_records(staging.root / _PREVIOUS_MANIFEST)
            for name in (
                previous_records.keys()
                - _read_file_records(output_directory / MANIFEST_FILE).keys()
            ):
                make_directory_no_symlinks(output_directory, (output_directory / name).parent)
                if _is_shardkit_file(output_directory, name, previous_records):
                    (output_directory / name).unlink(missing_ok=True)
                remove_empty_parents(output_directory, name)
        (staging.root / _PREVIOUS_MANIFEST).unlink()


def _read_file_records(path: Path) -> dict[str, FileRecord]:
    """Return the records of the files in the manifest at `path`, or none if it is missing."""
    return parse_manifest(read_bounded(path))[0].files if path.exists() else {}

"""Writing a directory without a manifest, for other programs to read.

`config.json` is moved last, because no program loads a directory that lacks it as a model.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardkit.checkpoint.quantization import remove_quantization_config
from shardkit.limits import read_bounded, read_config_fields
from shardkit.shards.writer.block_writer import compute_file_record, copy_file, write_parts
from shardkit.shards.writer.bucket_directory import write_bucket_directory
from shardkit.shards.writer.overwrite import check_empty
from shardkit.shards.writer.ownership import matches_record
from shardkit.shards.writer.staging import (
    Staging,
    make_directory_no_symlinks,
    remove_empty_parents,
    sync_path,
    write_synced,
)
from shardkit.storage.bucket.url import BucketUrl
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from shardkit.utils.thread_pool import ProgressCallback

CONFIG_FILE = "config.json"


def build_export_config(
    path: Path, dtype: str, settings: Mapping[str, object] | None = None
) -> bytes:
    """Return the config at `path` with `settings` applied and its outdated fields corrected.

    If no field changes, the result is the file's original bytes.
    """
    config = read_config_fields(path)
    updated = {key: value for key, value in config.items() if key != "transformers_weights"}
    updated = remove_quantization_config(updated)
    updated |= {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    updated.update(settings or {})
    return (
        read_bounded(path) if updated == config else json.dumps(updated, indent=2).encode() + b"\n"
    )


def write_directory(
    output: Path | BucketUrl,
    job: str,
    parts: Sequence[SafetensorsLayout],
    other_files: Mapping[str, Path | bytes],
    progress: ProgressCallback | None,
) -> None:
    if isinstance(output, BucketUrl):
        write_bucket_directory(output, job, parts, other_files, progress)
        return
    with Staging(output) as staging:
        commit_directory(staging, stage_directory(staging, job, parts, other_files, progress))


def stage_directory(
    staging: Staging,
    job: str,
    parts: Sequence[SafetensorsLayout],
    other_files: Mapping[str, Path | bytes],
    progress: ProgressCallback | None,
    download_buffer: DownloadBuffer | None = None,
) -> list[str]:
    """Stage `parts` and `other_files`, and return their names in commit order.

    Each of `other_files` is a path or the file's content. The output directory must be empty,
    except for the files of an interrupted run of `job`.
    """
    names = [
        *(part.stem for part in parts),
        *sorted(other_files, key=lambda name: name == CONFIG_FILE),
    ]
    moved_files = (
        [name for name in names if _was_moved(staging, name)] if staging.matches_job(job) else []
    )
    check_empty(staging.output_directory, ignored_files=moved_files)
    # A run that was killed during its commit is rolled back.
    for name in reversed(moved_files):
        make_directory_no_symlinks(
            staging.output_directory, (staging.output_directory / name).parent
        )
        (staging.output_directory / name).replace(staging.get_path(name))
        remove_empty_parents(staging.output_directory, name)
    staging.begin(job)
    reserved_bytes = sum(
        len(file) if isinstance(file, bytes) else file.stat().st_size
        for file in other_files.values()
    )
    write_parts(parts, staging, progress, reserved_bytes, download_buffer)
    for name, file in other_files.items():
        if isinstance(file, bytes):
            write_synced(staging.create_file(name), file)
            record = compute_file_record(staging.get_path(name))
        else:
            record = copy_file(file, staging.create_file(name))
        staging.mark_finished(name, record)
    return names


def _was_moved(staging: Staging, name: str) -> bool:
    """Return whether an interrupted run moved `name` to the output, and it is unmodified."""
    path = staging.output_directory / name
    if path.is_symlink() or staging.get_path(name).exists():
        return False
    return matches_record(path, staging.read_record(name))


def commit_directory(staging: Staging, names: Sequence[str]) -> None:
    # Files may have been saved there since `stage_directory` checked.
    check_empty(staging.output_directory)
    for name in names:
        make_directory_no_symlinks(
            staging.output_directory, (staging.output_directory / name).parent
        )
        staging.get_path(name).replace(staging.output_directory / name)
    sync_path(staging.output_directory)

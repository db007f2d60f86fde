"""Executing a `ConversionPlan`: lock the output directory, stage the files, commit them."""

import os
from pathlib import Path

from shardkit.conversion.adapters.torch_threads import limit_torch_threads
from shardkit.conversion.bucket_writer import write_shards_to_bucket
from shardkit.conversion.existing_shards import (
    check_force,
    is_conversion_finished,
    log_already_converted,
    open_committed_shards,
)
from shardkit.conversion.planner import ConversionPlan
from shardkit.errors import ShardkitError
from shardkit.shards.manifest import FileRecord, Manifest
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.shard_layout import plan_shard_files
from shardkit.shards.writer.block_writer import compute_file_record, copy_file, write_parts
from shardkit.shards.writer.commit import (
    commit_shards,
    complete_pending_commit,
    key_by_final_name,
    was_committed_by,
)
from shardkit.shards.writer.overwrite import (
    check_replaceable,
    open_existing_shards,
)
from shardkit.shards.writer.staging import Staging, write_synced
from shardkit.storage.bucket.url import BucketUrl
from shardkit.storage.digests import check_cached_files
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.utils.thread_pool import ProgressCallback


def write_shards(
    plan: ConversionPlan,
    output: Path | BucketUrl,
    *,
    force: bool,
    progress: ProgressCallback | None,
) -> Manifest:
    """Write the shards unless `output` already has them, and return their manifest."""
    if isinstance(output, BucketUrl):
        return write_shards_to_bucket(plan, output, force=force, progress=progress)
    return _write_shards_to_directory(plan, output, force=force, progress=progress)


def _write_shards_to_directory(
    plan: ConversionPlan, output_directory: Path, *, force: bool, progress: ProgressCallback | None
) -> Manifest:
    storage = plan.source.storage
    if output_directory.exists() and output_directory.samefile(plan.source.directory):
        raise ShardkitError(
            f"{output_directory} is the source directory. Use a different output directory."
        )
    job_id = plan.compute_job_id()

    def is_finished(existing: ShardReader) -> bool:
        is_same_job = was_committed_by(output_directory, job_id)
        return is_conversion_finished(existing, plan, is_same_job=is_same_job, force=force)

    # This check takes no lock, so that finished shards can be in a read-only directory.
    committed = open_committed_shards(output_directory)
    if committed and is_finished(committed):
        log_already_converted(committed, plan)
        return committed.manifest

    digests = plan.get_input_digests()
    with (
        Staging(output_directory) as staging,
        DownloadBuffer(staging.root / "window", digests) as download_buffer,
        limit_torch_threads(plan.source),
    ):
        complete_pending_commit(staging)
        parts = plan_shard_files(plan.manifest, download_buffer.wrap_tensors(plan.tensors))
        if existing := open_existing_shards(output_directory):
            is_checked = committed is not None and committed.digest == existing.digest
            if not is_checked and is_finished(existing):
                log_already_converted(existing, plan)
                return existing.manifest
            check_force(existing, force=force)
            directories = {os.path.dirname(part.stem) for part in parts}
            check_replaceable(existing, plan.source.auxiliary_files, directories)
        auxiliary_paths = {name: storage.fetch_file(name) for name in plan.source.auxiliary_files}
        check_cached_files(storage, digests)

        staging.begin(job_id)
        auxiliary_bytes = sum(path.stat().st_size for path in auxiliary_paths.values())
        reserved_bytes = 2 * len(plan.manifest_bytes) + auxiliary_bytes
        part_records = write_parts(parts, staging, progress, reserved_bytes, download_buffer)
        auxiliary_records = {
            name: _stage_auxiliary_file(plan, name, path, staging)
            for name, path in auxiliary_paths.items()
        }
        plan.check_inputs_unchanged()

        records = auxiliary_records | key_by_final_name(part_records)
        manifest = plan.manifest.model_copy(update={"files": records})
        commit_shards(staging, manifest.to_bytes())
    return manifest


def _stage_auxiliary_file(
    plan: ConversionPlan, name: str, source_path: Path, staging: Staging
) -> FileRecord:
    if name != "config.json" or plan.config_json is None:
        return copy_file(source_path, staging.create_file(name))
    write_synced(staging.create_file(name), plan.config_json)
    return compute_file_record(staging.get_path(name))

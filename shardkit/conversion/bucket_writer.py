"""Executing a `ConversionPlan` into a bucket: upload the parts, then commit the manifest."""

from shardkit.conversion.adapters.torch_threads import limit_torch_threads
from shardkit.conversion.existing_shards import (
    check_force,
    is_conversion_finished,
    log_already_converted,
)
from shardkit.conversion.planner import ConversionPlan
from shardkit.errors import ShardkitError, wrap_errors
from shardkit.shards.manifest import FileRecord, Manifest
from shardkit.shards.shard_layout import plan_shard_files
from shardkit.shards.writer.bucket_commit import BucketTransaction
from shardkit.shards.writer.bucket_staging import BucketStaging
from shardkit.shards.writer.bucket_upload import upload_parts
from shardkit.shards.writer.commit import format_part_name, key_by_final_name
from shardkit.shards.writer.ownership import create_record
from shardkit.storage.bucket.url import BucketUrl
from shardkit.storage.digests import check_cached_files
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.utils.temporary_directory import use_temporary_directory
from shardkit.utils.thread_pool import ProgressCallback


def write_shards_to_bucket(
    plan: ConversionPlan, url: BucketUrl, *, force: bool, progress: ProgressCallback | None
) -> Manifest:
    if plan.source.reader and plan.source.reader.location == str(url):
        raise ShardkitError(f"{url} is the source. Use a different output prefix.")
    with BucketTransaction(url, plan.compute_job_id()) as transaction:
        if existing := transaction.existing:
            is_same_job = transaction.is_same_job
            if is_conversion_finished(existing, plan, is_same_job=is_same_job, force=force):
                transaction.complete_interrupted_commit()
                log_already_converted(existing, plan)
                return existing.manifest
            check_force(existing, force=force)
        transaction.check_replaceable(plan.source.auxiliary_files)
        auxiliary_files = _read_auxiliary_files(plan)
        check_cached_files(plan.source.storage, plan.get_input_digests())
        part_records = _upload_plan(plan, transaction.staging, progress)
        plan.check_inputs_unchanged()

        records = {name: create_record(data) for name, data in auxiliary_files.items()}
        records |= key_by_final_name(part_records)
        manifest = plan.manifest.model_copy(update={"files": records})
        transaction.commit(manifest.to_bytes(), auxiliary_files)
    return transaction.committed_manifest


def _read_auxiliary_files(plan: ConversionPlan) -> dict[str, bytes]:
    contents = {}
    for name in plan.source.auxiliary_files:
        with wrap_errors(f"Cannot read {name}", OSError):
            contents[name] = plan.source.storage.fetch_file(name).read_bytes()
    return contents | ({"config.json": plan.config_json} if plan.config_json else {})


def _upload_plan(
    plan: ConversionPlan, staging: BucketStaging, progress: ProgressCallback | None
) -> dict[str, FileRecord]:
    digests = plan.get_input_digests()
    with (
        wrap_errors("Cannot write a temporary file", OSError),
        use_temporary_directory() as directory,
        DownloadBuffer(directory / "window", digests) as download_buffer,
        limit_torch_threads(plan.source),
    ):
        # Only files with a SHA-256 must be read in order. A bucket is read in any order.
        tensors = download_buffer.wrap_tensors(plan.tensors) if digests else plan.tensors
        parts = plan_shard_files(plan.manifest, tensors)
        return upload_parts(parts, staging, format_part_name, progress, download_buffer)

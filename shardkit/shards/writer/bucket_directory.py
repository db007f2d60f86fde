"""Writing a checkpoint to a bucket. As in a directory, `config.json` is written last."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.shards.writer.bucket_staging import BucketStaging
from shardkit.shards.writer.bucket_upload import upload_parts
from shardkit.shards.writer.ownership import create_record
from shardkit.shards.writer.staging import STAGING_DIRECTORY
from shardkit.storage.bucket.errors import ObjectChangedError
from shardkit.storage.bucket.url import BucketUrl
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from shardkit.utils.thread_pool import ProgressCallback

_OWNER_OBJECT = f"{STAGING_DIRECTORY}/owner"


def write_bucket_directory(
    url: BucketUrl,
    job_id: str,
    parts: Sequence[SafetensorsLayout],
    other_files: Mapping[str, Path | bytes],
    progress: ProgressCallback | None,
) -> None:
    """The prefix must be empty, except for the objects of an interrupted run of `job_id`."""
    staging = BucketStaging(url, job_id)
    staging.check_empty()
    _claim_prefix(staging)
    upload_parts(parts, staging, lambda stem, _: stem, progress)
    for name in sorted(other_files, key=lambda name: name == "config.json"):
        file = other_files[name]
        data = file if isinstance(file, bytes) else file.read_bytes()
        staging.write_entry({name: create_record(data)})
        staging.client.write(name, data)
    staging.client.delete([*sorted(staging.staged_names - {_OWNER_OBJECT}), _OWNER_OBJECT])


def _claim_prefix(staging: BucketStaging) -> None:
    """A checkpoint's file names do not depend on their content, so two jobs would mix files."""
    has_other_job = any(not name.startswith(staging.job_prefix) for name in staging.journal)
    if not has_other_job:
        try:
            staging.client.write_conditionally(
                _OWNER_OBJECT, staging.job_id.encode(), expected=None
            )
        except ObjectChangedError:
            has_other_job = staging.client.read(_OWNER_OBJECT).data != staging.job_id.encode()
    if has_other_job:
        raise ShardkitError(
            f"{staging.url} has the unfinished output of another command. Delete its objects, or "
            "choose another prefix."
        )

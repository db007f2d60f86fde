"""Copying finished shards to a bucket, from a directory, the Hub or another bucket."""

from shardkit.errors import ShardkitError
from shardkit.limits import read_bounded
from shardkit.shards.manifest import MANIFEST_FILE, is_part
from shardkit.shards.reader.integrity import can_open_all_files
from shardkit.shards.reader.shard_reader import ShardReader, iter_blocks
from shardkit.shards.writer.bucket_commit import BucketTransaction
from shardkit.shards.writer.bucket_upload import upload_files
from shardkit.storage.bucket.url import BucketUrl
from shardkit.utils.thread_pool import ProgressCallback


def copy_shards_to_bucket(
    reader: ShardReader, url: BucketUrl, *, force: bool, progress: ProgressCallback | None = None
) -> None:
    """Copy every rank, verifying each block as it is read."""
    manifest = reader.manifest
    reader.check_files(manifest.auxiliary_files)
    parts = reader.open_files(filter(is_part, manifest.files))
    with BucketTransaction(url, f"copy {reader.digest}") as transaction:
        if (existing := transaction.existing) and not force:
            if existing.digest != reader.digest or not can_open_all_files(existing):
                raise ShardkitError(
                    f"{url} contains different or corrupt shards. Use --force to replace them."
                )
            transaction.complete_interrupted_commit()
            return
        transaction.check_replaceable(manifest.auxiliary_files)
        finished = transaction.staging.list_finished_uploads()
        parts = [part for part in parts if part.name not in finished]
        upload_files(parts, iter_blocks(parts), transaction.staging, lambda name, _: name, progress)
        transaction.commit(
            read_bounded(reader.root / MANIFEST_FILE),
            {name: (reader.root / name).read_bytes() for name in manifest.auxiliary_files},
        )

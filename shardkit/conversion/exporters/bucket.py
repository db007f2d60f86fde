"""Publishing shards in a bucket, with one directory per TP size as on the Hub."""

from shardkit.conversion.exporters.other_sizes import check_same_model
from shardkit.errors import ShardkitError
from shardkit.shards.manifest import MANIFEST_FILE
from shardkit.shards.reader.remote_reader import BucketShardReader
from shardkit.shards.reader.resolver import get_tp_directory, parse_tp_sizes
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.writer.bucket_copy import copy_shards_to_bucket
from shardkit.storage.bucket.storage import BucketStorage
from shardkit.storage.bucket.url import BucketUrl
from shardkit.utils.thread_pool import ProgressCallback


def publish_to_bucket(
    reader: ShardReader, url: BucketUrl, *, force: bool, progress: ProgressCallback | None
) -> None:
    root = BucketStorage.from_url(url)
    if MANIFEST_FILE in root.sizes or "config.json" in root.sizes:
        raise ShardkitError(f"{url} already has a model at its top level. Use another prefix.")
    others = {}
    for tp in set(parse_tp_sizes(root.directories)) - {reader.manifest.tp}:
        storage = BucketStorage.from_url(url / get_tp_directory(tp))
        if MANIFEST_FILE in storage.sizes:
            others[tp] = BucketShardReader(storage).manifest
    check_same_model(reader, others, str(url), "Use another prefix, or delete that size.")
    target = url / get_tp_directory(reader.manifest.tp)
    copy_shards_to_bucket(reader, target, force=force, progress=progress)

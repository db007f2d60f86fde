"""`push`: upload shards to the Hub in one commit, or to a bucket."""

import os
from contextlib import ExitStack
from dataclasses import dataclass

from shardkit.api.pull import pull
from shardkit.api.verify import verify
from shardkit.conversion.exporters.bucket import publish_to_bucket
from shardkit.conversion.exporters.hub import upload_shards
from shardkit.errors import ShardkitError
from shardkit.limits import read_bounded
from shardkit.shards.manifest import (
    MANIFEST_FILE,
)
from shardkit.shards.reader.integrity import list_present_ranks
from shardkit.shards.reader.resolver import (
    ResolvedShards,
    get_tp_directory,
    open_shard_directory,
    resolve_shards,
)
from shardkit.storage.bucket.url import is_bucket_url, parse_bucket_url
from shardkit.storage.hub.upload import open_for_writing
from shardkit.utils.paths import parse_local_path
from shardkit.utils.temporary_directory import use_temporary_directory
from shardkit.utils.thread_pool import ProgressCallback


@dataclass(frozen=True)
class PushResult:
    repo_id: str
    folder: str
    commit: str | None
    """None for a bucket."""


def push(
    shards: str | os.PathLike[str],
    repo_id: str,
    *,
    public: bool = False,
    update_card: bool = False,
    base_model: str | None = None,
    drop_other_sizes: bool = False,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> PushResult:
    """Verify the shards, upload the files that the Hub lacks, and commit the directory `tpN`.

    A new repository is private unless `public`. An existing one keeps its visibility, and `public`
    is an error if that is private. An existing card is kept unless `update_card`.
    `drop_other_sizes` removes the repository's other TP sizes in the same commit.

    `shards` may be a bucket URL. So may `repo_id`: the shards then go to `repo_id/tpN`, where only
    `force` replaces others, because a bucket has no history.
    """
    if is_bucket_url(repo_id):
        if public or update_card or base_model or drop_other_sizes:
            raise ShardkitError(
                "public, update_card, base_model and drop_other_sizes apply only to the Hub. "
                "Omit them for a bucket."
            )
        url = parse_bucket_url(repo_id)
        with _open_shards(shards).fetch([]) as reader:
            publish_to_bucket(reader, url, force=force, progress=progress)
        return PushResult(str(url), get_tp_directory(reader.manifest.tp), None)
    if force:
        raise ShardkitError("force applies only to a bucket. Omit it for a Hub repository.")
    with ExitStack() as cleanup:
        if is_bucket_url(shards):  # The Hub client uploads only local files.
            directory = cleanup.enter_context(use_temporary_directory())
            shards = pull(_open_shards(shards).reader.location, directory)
        reader = _open_shards(shards).reader
        manifest_bytes = read_bounded(reader.root / MANIFEST_FILE)
        verify(reader.root, progress=progress)
        repository = open_for_writing(repo_id, public)
        commit = upload_shards(
            reader,
            manifest_bytes,
            repository,
            update_card=update_card,
            base_model=base_model,
            drop_other_sizes=drop_other_sizes,
        )
    return PushResult(repository.id, get_tp_directory(reader.manifest.tp), commit)


def _require_single_size(tp_sizes: list[int]) -> int:
    if len(tp_sizes) > 1:
        directories = ", ".join(map(get_tp_directory, tp_sizes))
        raise ShardkitError(f"There are several TP sizes. Append one of {directories} to the URL.")
    return tp_sizes[0]


def _open_shards(location: str | os.PathLike[str]) -> ResolvedShards:
    if is_bucket_url(location):
        shards = resolve_shards(location, select_default=_require_single_size)
    else:
        shards = ResolvedShards(open_shard_directory(parse_local_path(location)))
    tp = shards.reader.manifest.tp
    if (rank_count := len(list_present_ranks(shards.reader))) < tp:
        raise ShardkitError(
            f"{shards.reader.location} has {rank_count} of {tp} ranks; push requires all of them."
        )
    return shards

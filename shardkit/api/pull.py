"""`pull`: download all or some ranks of shards from the Hub or a bucket."""

import os
from collections.abc import Iterable
from pathlib import Path

from shardkit.errors import ShardkitError
from shardkit.shards.reader.resolver import resolve_shards
from shardkit.shards.writer.bucket_copy import copy_shards_to_bucket
from shardkit.shards.writer.download import download_shards, parse_ranks, require_single_tp_size
from shardkit.shards.writer.overwrite import (
    check_before_locking,
)
from shardkit.storage.registry import parse_location


def pull(
    repo_id: str,
    out: str | os.PathLike[str],
    *,
    ranks: str | Iterable[int] | None = None,
    tp: int | None = None,
    revision: str | None = None,
    force: bool = False,
) -> Path | str:
    """Download the shards of `ranks`, such as "0-3,6", to a directory that `load` accepts.

    `repo_id` may be a bucket URL. So may `out`, which then receives every rank.
    A second run downloads only missing or corrupt files. `force` replaces other shards in `out`.
    """
    output = parse_location(out)
    check_before_locking(output, allow_shards=True)
    shards = resolve_shards(repo_id, tp, revision, select_default=require_single_tp_size)
    if not isinstance(output, Path):
        if ranks is not None:
            raise ShardkitError(f"ranks={ranks!r} applies only to a directory. Omit --ranks.")
        with shards.fetch([]) as reader:
            copy_shards_to_bucket(reader, output, force=force)
        return str(output)
    if output.exists() and output.samefile(shards.reader.root):
        raise ShardkitError(f"{output} is the source directory. Use a different output directory.")
    requested_ranks = parse_ranks(ranks, shards.reader.manifest.tp)
    download_shards(shards, requested_ranks, output, repo_id=repo_id, force=force)
    return output

"""`inspect`: summarize shards from their manifest."""

import os

from shardkit.shards.reader.resolver import resolve_shards
from shardkit.shards.summary import Summary, summarize_manifest

__all__ = ["Summary", "inspect"]


def inspect(
    shards: str | os.PathLike[str], *, tp: int | None = None, revision: str | None = None
) -> Summary:
    """Summarize local or remote shards, without reading their weights."""
    return summarize_manifest(resolve_shards(shards, tp, revision).reader.manifest)

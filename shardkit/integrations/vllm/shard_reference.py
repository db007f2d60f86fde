"""Resolving the user's location once, so that every vLLM process opens the same shards."""

import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shardkit.errors import ShardkitError
from shardkit.shards.manifest import UNUSED_DIRECTORY
from shardkit.shards.reader.resolver import find_shards, resolve_shards
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.storage.registry import open_storage


class ShardReference(NamedTuple):
    location: str
    revision: str | None
    commit: str | None
    tp: int
    digest: str

    def open_reader(self, tp_rank: int, tp_size: int) -> ShardReader:
        """Open the shards for one of `tp_size` ranks of vLLM.

        From the Hub, the rank downloads the parts that it mostly needs to the cache, so that the
        next start reuses them. The reader fetches any other block by range.
        """
        storage = open_storage(self.location, self.revision, commit=self.commit)
        shards = find_shards(storage, lambda _: self.tp)
        if shards is None or shards.reader.digest != self.digest:
            raise ShardkitError(
                f"{self.location} changed after vLLM read its config: it no longer has the "
                f"manifest with digest {self.digest}. Start vLLM again."
            )
        if self.commit and shards.repository and tp_rank == 0:  # An offline start opens them.
            shards.repository.download_files(shards.reader.manifest.list_parts(UNUSED_DIRECTORY))
        first_rank = tp_rank * self.tp // tp_size
        last_rank = ((tp_rank + 1) * self.tp - 1) // tp_size
        return shards.fetch(range(first_rank, last_rank + 1))


def resolve_reference(
    location: str, revision: str | None, *, tp: int
) -> tuple[ShardReference, ShardReader]:
    """Return the shards at `location` that suit `tp` ranks best, and their reader."""
    if os.path.isdir(location):
        location = os.path.abspath(location)
        # With HF_HUB_OFFLINE, vLLM has replaced a Hub id with the cached directory of `revision`.
        revision = None
    shards = resolve_shards(location, None, revision, select_default=partial(select_tp, tp=tp))
    reader = shards.fetch([])
    commit = shards.repository.commit if shards.repository else None
    return ShardReference(location, revision, commit, reader.manifest.tp, reader.digest), reader


def select_tp(tp_sizes: Sequence[int], *, tp: int) -> int:
    """Return the size in `tp_sizes` from which each of `tp` ranks reads the fewest bytes.

    With a multiple of `tp`, a rank reads whole slices. With any other size, it reads the full
    width of each row-parallel slice that it overlaps, so narrower slices are better.
    """
    return min((size for size in tp_sizes if size % tp == 0), default=max(tp_sizes))

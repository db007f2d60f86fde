"""`open_shard`: read one rank's tensors without a model or a process group."""

import os

import torch

from shardkit.loader.transfer.cpu import map_parts
from shardkit.shards.reader.resolver import resolve_shards


def open_shard(
    shards: str | os.PathLike[str],
    rank: int = 0,
    *,
    verify: bool = True,
    tp: int | None = None,
    revision: str | None = None,
) -> dict[str, torch.Tensor]:
    """Memory-map the sharded and replicated tensors of `rank`. Tied names share one tensor."""
    with resolve_shards(shards, tp, revision).fetch([rank]) as reader:
        tensors = map_parts(reader.open_rank(rank), verify)
    return tensors | {alias: tensors[name] for alias, name in reader.manifest.ties.items()}

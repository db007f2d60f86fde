"""Choosing a TP size and downloading a model's files, before its ranks start."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from shardkit.checkpoint.auxiliary import list_auxiliary_files
from shardkit.checkpoint.source import open_checkpoint
from shardkit.distributed.fork_server.client import ForkClient
from shardkit.errors import ShardkitError
from shardkit.shards.reader.resolver import find_shards
from shardkit.storage.base import Storage
from shardkit.storage.registry import Location, open_storage
from shardkit.utils.logger import logger


@dataclass(frozen=True, kw_only=True)
class ModelLocation:
    location: str
    """What each rank passes to `load`, with `revision`."""
    revision: str | None = None
    directory: Path
    """The local directory that contains `auxiliary_files`: the config and the tokenizer."""
    auxiliary_files: list[str]
    architecture: str | None = None
    """The name of the model's class, if it overrides the one in config.json."""
    has_remote_code: bool = True
    """False for shards that were converted without the code that their config may name."""
    tp: int


def fetch_model(
    client: ForkClient,
    location: Location,
    *,
    tp: int | None,
    revision: str | None,
    trust_remote_code: bool,
    ranks: Collection[int] | None = None,
) -> ModelLocation:
    """Resolve shards or a plain checkpoint. `tp` defaults to the stored size, or else to 1.

    Shards are downloaded here, so that all ranks read the same commit and there is one set of
    progress bars. A checkpoint's weights are left to the ranks, which plan the files to read.
    `ranks` are those on this machine, by default all. Resharding needs the files of every rank.
    """
    if tp is not None and (not isinstance(tp, int) or tp < 1):
        raise ShardkitError(f"tp is {tp!r}, expected an integer of 1 or more.")
    storage = open_storage(location, revision)
    shards = find_shards(storage, lambda tp_sizes: _select_stored_tp(client, tp_sizes, tp))
    if shards is None:
        checkpoint = open_checkpoint(storage)
        return ModelLocation(
            location=os.fspath(location),
            revision=revision,
            auxiliary_files=_fetch_auxiliary_files(checkpoint, with_code=trust_remote_code),
            directory=checkpoint.fetch_file("config.json").parent,
            tp=tp or 1,
        )
    manifest = shards.reader.manifest
    if ranks is None or tp not in (None, manifest.tp):
        ranks = range(manifest.tp)
    with shards.fetch(ranks) as reader:
        reader.check_files(manifest.auxiliary_files)
    return ModelLocation(
        location=reader.location,
        directory=reader.root,
        auxiliary_files=list(manifest.auxiliary_files),
        architecture=manifest.architecture,
        has_remote_code=manifest.remote_code,
        tp=tp or manifest.tp,
    )


def _fetch_auxiliary_files(checkpoint: Storage, *, with_code: bool) -> list[str]:
    names = list_auxiliary_files(checkpoint, with_code=with_code)
    for name in names:
        checkpoint.fetch_file(name)
    return names


def _select_stored_tp(client: ForkClient, tp_sizes: list[int], tp: int | None) -> int:
    """Without `tp`, prefer the largest size that gives each rank its own GPU."""
    if tp is not None and tp in tp_sizes:
        return tp
    if tp is not None or len(tp_sizes) == 1:  # Reading the GPU count waits for the imports.
        return min(tp_sizes)
    selected = max((size for size in tp_sizes if size <= client.gpu_count), default=min(tp_sizes))
    available = ", ".join(map(str, tp_sizes))
    logger.info(f"Using tp={selected} (available: {available}). Select another with --tp.")
    return selected

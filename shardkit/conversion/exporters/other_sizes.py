"""Checking new shards against the other TP sizes that are published beside them."""

from collections.abc import Mapping

from shardkit.conversion.equivalence import is_same_model, list_differing_auxiliary_files
from shardkit.errors import ShardkitError, format_names
from shardkit.shards.manifest import Manifest
from shardkit.shards.reader.shard_reader import ShardReader


def check_same_model(
    reader: ShardReader, others: Mapping[int, Manifest], location: str, advice: str
) -> None:
    """`load` selects a TP size by its process group, so all sizes must be the same model."""
    for tp, other in others.items():
        differing_files = list_differing_auxiliary_files(reader.manifest, other)
        if differing_files or not is_same_model(reader, other):
            detail = f" (they differ in {format_names(differing_files)})" if differing_files else ""
            raise ShardkitError(
                f"{location} has TP {tp} shards of another model or dtype{detail}, so the model's "
                f"output would depend on the TP size. {advice}"
            )

"""Detecting that an output directory already contains the result of a conversion."""

import os
from pathlib import Path
from typing import Any

from shardkit.conversion.compare import compare_with_source
from shardkit.conversion.planner import ConversionPlan
from shardkit.errors import ShardkitError
from shardkit.shards.manifest import MANIFEST_FILE, SHARED_DIRECTORY, Manifest
from shardkit.shards.reader.integrity import can_open_all_files, list_present_ranks, verify_files
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.writer.commit import (
    has_pending_commit,
)
from shardkit.shards.writer.overwrite import (
    open_existing_shards,
)
from shardkit.shards.writer.staging import STAGING_DIRECTORY
from shardkit.utils.logger import logger


def open_committed_shards(directory: Path) -> ShardReader | None:
    """Open the shards in `directory` without its lock.

    Return None if there are none, or if this process must first complete, wait for or remove
    staged work.
    """
    has_staged_work = has_pending_commit(directory) or os.access(
        directory / STAGING_DIRECTORY, os.W_OK
    )
    if os.path.isfile(directory / MANIFEST_FILE) and not has_staged_work:
        return open_existing_shards(directory)
    return None


def is_conversion_finished(
    existing: ShardReader, plan: ConversionPlan, *, is_same_job: bool, force: bool
) -> bool:
    """Return whether `existing` is the complete result of `plan`.

    With `force` the checksums must match too, because `--force` is how corruption is repaired.
    """
    if len(list_present_ranks(existing)) < existing.manifest.tp:
        return False
    if is_same_job:
        return not verify_files(existing) if force else can_open_all_files(existing)
    # The source was touched or copied, or the recorded job id is missing: compare the values.
    return (
        not force
        and _has_same_metadata(existing.manifest, plan)
        and not compare_with_source(existing, plan, strict=True)
    )


def check_force(existing: ShardReader, *, force: bool) -> None:
    if not force:
        raise ShardkitError(
            f"{existing.location} is not empty: it contains different or corrupt shards. "
            "Use --force to replace them."
        )


def log_already_converted(existing: ShardReader, plan: ConversionPlan) -> None:
    logger.info(f"{existing.location} already contains these shards.")
    if existing.manifest.heads != plan.manifest.heads:
        logger.warning(
            "Their heads are not partitioned on KV group boundaries, which can enlarge the KV "
            "cache. Use --force to partition them again."
        )
    if len(existing.manifest.get_directory_tensors(SHARED_DIRECTORY)) > len(
        plan.manifest.get_directory_tensors(SHARED_DIRECTORY)
    ):
        logger.warning(
            "They replicate tensors that this release shards, so each rank uses more memory. "
            "Use --force to shard those tensors."
        )


def _has_same_metadata(manifest: Manifest, plan: ConversionPlan) -> bool:
    # `compare_with_source` compares heads and splits, and accepts those of earlier releases too.
    excluded_fields: dict[str, Any] = {
        "files": True,
        "transformers_version": True,
        "heads": True,
        "tensors": {"__all__": {"split"}},
    }
    actual = manifest.model_dump(exclude=excluded_fields)
    expected = plan.manifest.model_dump(exclude=excluded_fields)
    return actual == expected and manifest.auxiliary_files == plan.source.auxiliary_files

"""Checking that all ranks load the same weights in the same dtype."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardkit.conversion.planner import ConversionPlan
from shardkit.distributed.communicator import Communicator
from shardkit.errors import ShardkitError, format_names
from shardkit.limits import read_bounded
from shardkit.loader.transfer.cpu import get_reader_thread_count
from shardkit.shards.checksums import BLOCK_BYTES, compute_checksum, create_hasher
from shardkit.tensors.slice_reader import TensorSlice, read_slice_into
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.logger import logger
from shardkit.utils.thread_pool import run_in_threads

_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class PlainCheckpoint:
    file_statuses: Sequence[os.stat_result]
    tensors: Mapping[str, TensorSource]


@dataclass(frozen=True)
class WeightIdentity:
    digest: str
    """Equal on all ranks that load the same weights."""
    checkpoint: PlainCheckpoint | None = None
    """Set for a source with no checksums, whose `digest` covers only samples."""


def identify_weights(plan: ConversionPlan) -> WeightIdentity:
    """A checkpoint is identified by its config and two samples of each tensor. These tell most
    fine-tunes apart, even where their files have equal sizes and modification times."""
    source = plan.source
    if source.reader:
        return WeightIdentity(source.reader.digest)
    if not all(map(source.storage.get_cached_path, plan.weight_files)):
        # The files stay in their bucket, where an ETag identifies each one's content.
        versions = source.storage.get_file_versions(["config.json", *plan.weight_files])
        return WeightIdentity(compute_checksum(repr(versions).encode()))
    samples = [read_bounded(source.directory / "config.json")]
    for name, tensor in sorted(plan.tensors.items()):
        for offset in {0, tensor.nbytes // (2 * _SAMPLE_BYTES) * _SAMPLE_BYTES}:
            sample = np.empty(min(_SAMPLE_BYTES, tensor.nbytes - offset), np.uint8)
            if sample.size:
                read_slice_into(TensorSlice(name, tensor, tensor.dtype), offset, sample)
            samples.append(sample.tobytes())
    statuses = [source.storage.fetch_file(name).stat() for name in plan.weight_files]
    digest = compute_checksum(b"".join(samples))
    return WeightIdentity(digest, PlainCheckpoint(statuses, plan.tensors))


def check_ranks_agree(communicator: Communicator, identity: WeightIdentity, dtype: str) -> None:
    """Call on every rank."""
    if mismatch := communicator.find_mismatch((identity.digest, dtype)):
        rank, (expected_digest, expected_dtype), (actual_digest, actual_dtype) = mismatch
        if actual_digest == expected_digest:
            raise ShardkitError(
                f"dtype is {expected_dtype} on rank 0 and {actual_dtype} on rank {rank}. "
                "Pass the same dtype on every rank."
            )
        raise ShardkitError(
            f"Ranks 0 and {rank} have different checkpoints, or shards from different "
            "conversions. Give every rank a copy of the same ones."
        )
    if identity.checkpoint:
        _check_same_weights(communicator, identity.checkpoint)


def _check_same_weights(communicator: Communicator, checkpoint: PlainCheckpoint) -> None:
    """Call on every rank. If the files' sizes or modification times differ between ranks, each
    copy is hashed once, by the ranks of one host that share it."""
    versions = [(status.st_size, status.st_mtime_ns) for status in checkpoint.file_statuses]
    if not communicator.find_mismatch(versions):
        return
    inodes = [(status.st_dev, status.st_ino) for status in checkpoint.file_statuses]
    copy_ids = communicator.all_gather_object(repr((os.uname().nodename, inodes, versions)))
    sharing_ranks = [
        rank for rank, each in enumerate(copy_ids) if each == copy_ids[communicator.rank]
    ]
    if communicator.rank == 0:
        logger.info("The ranks have different copies of the checkpoint; comparing their hashes.")
    # Largest first, so that each rank hashes about the same number of bytes.
    names = sorted(checkpoint.tensors, key=lambda name: (-checkpoint.tensors[name].nbytes, name))
    local_names = names[sharing_ranks.index(communicator.rank) :: len(sharing_ranks)]
    with communicator.propagate_errors() as raise_if_cancelled:
        local_tensors = {name: checkpoint.tensors[name] for name in local_names}
        local_hashes = _hash_tensors(local_tensors, raise_if_cancelled)

    hashes_by_copy: dict[str, dict[str, str]] = {copy_id: {} for copy_id in copy_ids}
    for copy_id, hashes in zip(copy_ids, communicator.all_gather_object(local_hashes), strict=True):
        hashes_by_copy[copy_id] |= hashes
    expected_hashes = hashes_by_copy[copy_ids[0]]
    for copy_id, hashes in hashes_by_copy.items():
        if differing_names := {name for name, _ in hashes.items() ^ expected_hashes.items()}:
            raise ShardkitError(
                f"Ranks 0 and {copy_ids.index(copy_id)} have different checkpoints: they differ in "
                f"{format_names(differing_names)}. Give every rank a copy of the same one."
            )


def _hash_tensors(
    tensors: Mapping[str, TensorSource], raise_if_cancelled: Callable[[], None]
) -> dict[str, str]:
    hashes = {}

    def hash_each(names: Iterator[str]) -> None:
        buffer = np.empty(BLOCK_BYTES, np.uint8)
        for name in names:
            tensor = tensors[name]
            hasher = create_hasher()
            for offset in range(0, tensor.nbytes, BLOCK_BYTES):
                raise_if_cancelled()
                block = buffer[: tensor.nbytes - offset]
                read_slice_into(TensorSlice(name, tensor, tensor.dtype), offset, block)
                hasher.update(block.data)
            hashes[name] = hasher.hexdigest()

    run_in_threads(tensors, hash_each, get_reader_thread_count())
    return hashes

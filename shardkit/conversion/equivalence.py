"""Exact comparison of local shards with another TP size, given only that size's manifest."""

import threading
from collections.abc import Iterator

import numpy as np

from shardkit.checkpoint.auxiliary import REQUIRED_FILES
from shardkit.checkpoint.file_patterns import match_files
from shardkit.shards.block_order import order_blocks_by_tensor
from shardkit.shards.checksums import BLOCK_BYTES, compute_checksum, get_block_range
from shardkit.shards.manifest import UNUSED_DIRECTORY, Manifest, is_part
from shardkit.shards.reader.integrity import MAX_THREADS
from shardkit.shards.reader.lazy_tensors import get_lazy_tensors
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.shards.shard_layout import plan_shard_files
from shardkit.shards.writer.commit import get_staged_name
from shardkit.tensors.safetensors_layout import SafetensorsLayout
from shardkit.utils.thread_pool import get_cores_per_rank, run_in_threads


def is_same_model(reader: ShardReader, other: Manifest) -> bool:
    """Return whether resharding `reader` by the splits of `other` reproduces its checksums.

    `reader` must have every rank and be verified already. Unused tensors are not compared.
    """
    if _get_model_signature(reader.manifest) != _get_model_signature(other):
        return False
    tensors = get_lazy_tensors(reader, verify=False, unused=False)
    parts = plan_shard_files(other.model_copy(update={"unused": {}}), tensors)
    expected = {
        get_staged_name(name): record
        for name, record in other.files.items()
        if is_part(name) and not name.startswith(f"{UNUSED_DIRECTORY}/")
    }
    expected_sizes = {stem: record.size for stem, record in expected.items()}
    if {part.stem: part.size for part in parts} != expected_sizes:
        return False
    mismatch = threading.Event()

    def compare_blocks(blocks: Iterator[tuple[SafetensorsLayout, int]]) -> None:
        buffer = np.empty(BLOCK_BYTES, np.uint8)
        for part, index in blocks:
            if mismatch.is_set():
                return
            start, stop = get_block_range(index, part.size)
            block = buffer[: stop - start]
            part.fill(start, block)
            if compute_checksum(block) != expected[part.stem].checksums[index]:
                mismatch.set()

    blocks = order_blocks_by_tensor((part, part.offsets, part.slices) for part in parts)
    run_in_threads(blocks, compare_blocks, min(MAX_THREADS, 2 * get_cores_per_rank()))
    return not mismatch.is_set()


def list_differing_auxiliary_files(first: Manifest, second: Manifest) -> list[str]:
    """Return the files that differ, and the required files that only one manifest lists.

    Other files are exempt because not every release of shardkit copies them.
    """
    first_names = set(first.auxiliary_files)
    second_names = set(second.auxiliary_files)
    changed = [
        name for name in first_names & second_names if first.files[name] != second.files[name]
    ]
    return changed + match_files(first_names ^ second_names, REQUIRED_FILES)


def _get_model_signature(manifest: Manifest) -> object:
    """Return the metadata that must be equal at every TP size."""
    tensors = {name: (tensor.dtype, tensor.shape) for name, tensor in manifest.tensors.items()}
    return manifest.architecture, manifest.ties, tensors

"""Verifying the checksums of shards and comparing their tensor values with a source."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from shardkit.errors import format_names, wrap_errors
from shardkit.shards.block_order import order_blocks_by_tensor, order_ranges_by_request
from shardkit.shards.checksums import BLOCK_BYTES
from shardkit.shards.reader.integrity import MAX_THREADS, open_present_files, scan_blocks
from shardkit.shards.reader.shard_reader import ShardFile, ShardReader, iter_blocks
from shardkit.shards.shard_layout import get_directory_slices
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.tensors.safetensors_layout import iter_overlaps
from shardkit.tensors.slice_reader import TensorSlice, read_slice_into
from shardkit.tensors.tensor_source import TensorSource
from shardkit.utils.thread_pool import ProgressCallback, get_cores_per_rank, run_in_threads


def verify_files_against(
    reader: ShardReader, source: Mapping[str, TensorSource], progress: ProgressCallback | None
) -> list[str]:
    """Return one message for each file that is corrupt or whose values differ from `source`."""
    files, valid_files, errors = open_present_files(reader)
    expected_slices: dict[ShardFile, list[TensorSlice]] = {}
    differing_names: dict[ShardFile, set[str]] = {file: set() for file in files}

    def compare_range(file: ShardFile, start: int, data: bytes | memoryview) -> None:
        for tensor_index, overlap_start, overlap_stop in iter_overlaps(
            file.offsets, start, start + len(data)
        ):
            expected = np.empty(overlap_stop - overlap_start, np.uint8)
            read_slice_into(
                expected_slices[file][tensor_index],
                overlap_start - file.offsets[tensor_index],
                expected,
            )
            if not np.array_equal(
                expected, np.frombuffer(data, np.uint8, len(expected), overlap_start - start)
            ):
                differing_names[file].add(file.names[tensor_index])

    def compare_block(file: ShardFile, index: int, block: memoryview) -> None:
        if file in expected_slices:
            compare_range(file, index * BLOCK_BYTES, block)

    def compare_downloaded_ranges(
        total_bytes: int, ranges: Iterator[tuple[int, ShardFile, int, int]]
    ) -> None:
        for _, file, start, stop in ranges:
            data = memoryview(bytearray(stop - start))
            file.read_into(data, start)
            compare_range(file, start, data)
            if progress:
                progress(stop - start, total_bytes)

    with (
        wrap_errors("Cannot write a temporary file", OSError),
        tempfile.TemporaryDirectory(prefix="shardkit-") as temporary_directory,
        DownloadBuffer(Path(temporary_directory, "window")) as download_buffer,
    ):
        tensors = download_buffer.wrap_tensors(source)
        for (directory, rank), parts in valid_files.items():
            slices = get_directory_slices(reader.manifest, tensors, directory, rank)
            expected_slices |= {part: [slices[name] for name in part.names] for part in parts}
        download_buffer.start(
            tensor_slice for part_slices in expected_slices.values() for tensor_slice in part_slices
        )
        layout = [
            (part, part.offsets, part_slices) for part, part_slices in expected_slices.items()
        ]
        if download_buffer.disk_bytes:
            # Downloads are not in block order, so the checksums need a separate pass.
            errors += scan_blocks(files, iter_blocks(files), None)
            ranges = order_ranges_by_request(layout, download_buffer)
            total_bytes = sum(stop - start for *_, start, stop in ranges)
            run_in_threads(
                ranges,
                partial(compare_downloaded_ranges, total_bytes),
                min(MAX_THREADS, get_cores_per_rank()),
            )
        else:
            blocks = order_blocks_by_tensor(layout)
            blocks += iter_blocks([file for file in files if file not in expected_slices])
            errors += scan_blocks(files, blocks, progress, compare_block)
    return errors + [
        f"{file.name} differs from the source in {format_names(names, len(names))}."
        for file, names in differing_names.items()
        if names
    ]

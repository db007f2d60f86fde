"""The order in which the checksum blocks of several files are produced."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from operator import itemgetter

from shardkit.shards.checksums import BLOCK_BYTES, count_blocks
from shardkit.tensors.download_buffer import DownloadBuffer
from shardkit.tensors.slice_reader import TensorSlice


def order_blocks_by_tensor[File](
    files: Iterable[tuple[File, Sequence[int], Sequence[TensorSlice]]],
) -> list[tuple[File, int]]:
    """Return `(file, block index)` for every checksum block of the `(file, offsets, slices)`.

    The order makes all ranks advance through each tensor at the same rate, so that its source is
    read or downloaded only once.
    """
    keyed_blocks = []
    for file, offsets, slices in files:
        for block_index in range(count_blocks(offsets[-1])):
            start = max(block_index * BLOCK_BYTES, offsets[0])
            slice_index = min(bisect_right(offsets, start), len(slices)) - 1
            fraction = (start - offsets[slice_index]) / max(
                offsets[slice_index + 1] - offsets[slice_index], 1
            )
            keyed_blocks.append(((slices[slice_index].order, fraction), file, block_index))
    return [
        (file, block_index)
        for _, file, block_index in sorted(keyed_blocks, key=lambda item: item[0])
    ]


def order_sequential_blocks[File](
    files: Sequence[tuple[File, Sequence[int], Sequence[TensorSlice]]],
    download_buffer: DownloadBuffer | None,
) -> list[tuple[File, int]]:
    """Return `(file, block index)` for every checksum block, for files that are written in order.

    A block follows the last request that it or an earlier block of its file needs. Reading it
    sooner would make `download_buffer` download and keep everything before that request.
    """
    # All ranks advance through a tensor together.
    block_counters: dict[File, Iterator[int]] = defaultdict(count)
    blocks = [(file, next(block_counters[file])) for file, _ in order_blocks_by_tensor(files)]
    if download_buffer is None:
        return blocks
    last_requests: dict[tuple[File, int], int] = {}
    for request_index, file, start, _ in order_ranges_by_request(files, download_buffer):
        last_requests[file, start // BLOCK_BYTES] = request_index
    for file, offsets, _ in files:
        request_index = -1
        for block_index in range(count_blocks(offsets[-1])):
            request_index = max(request_index, last_requests.get((file, block_index), -1))
            last_requests[file, block_index] = request_index
    return sorted(blocks, key=last_requests.__getitem__)


def order_ranges_by_request[File](
    files: Iterable[tuple[File, Sequence[int], Sequence[TensorSlice]]],
    download_buffer: DownloadBuffer,
) -> list[tuple[int, File, int, int]]:
    """Return `(request index, file, start, stop)` for the data of the `(file, offsets, slices)`.

    The ranges are in the download order of `download_buffer`. No range crosses the end of a tensor
    or of a checksum block.
    """
    ranges = []
    for file, offsets, slices in files:
        for offset, tensor_slice in zip(offsets, slices, strict=False):
            for request_index, start, stop in download_buffer.iter_scheduled_ranges(tensor_slice):
                spans = split_at_blocks(offset + start, offset + stop)
                ranges += [(request_index, file, *span) for span in spans]
    return sorted(ranges, key=itemgetter(0))


def split_at_blocks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Split the byte range `start:stop` at checksum block boundaries."""
    boundaries = range(start - start % BLOCK_BYTES + BLOCK_BYTES, stop, BLOCK_BYTES)
    return pairwise([start, *boundaries, stop])

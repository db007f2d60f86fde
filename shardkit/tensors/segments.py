"""Divides a remote file into segments (the unit of storage) and ranges (the unit of requests)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from shardkit.tensors.lazy_tensor import StorageChunk, count_spanned_elements

_MAX_GAP_BYTES = 1024  # More than a zip archive has between two tensors.


@dataclass
class Segment:
    """Bytes `start:stop` of a remote file. The segments of one file do not overlap."""

    start: int
    stop: int
    unread_count: int = 0
    """The number of unread elements of tensor slices that depend on this segment."""
    request_index: int = -1
    """The index of the request that downloads this segment."""

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def key(self) -> str:
        return f"{self.start}-{self.stop}"


def split_chunk(chunk: StorageChunk, item_size: int, max_bytes: int) -> Iterator[StorageChunk]:
    """Split `chunk` into chunks that each span at most `max_bytes` of its file."""
    if count_spanned_elements(chunk.shape, chunk.strides) * item_size <= max_bytes:
        yield chunk
        return
    dimensions = list(zip(chunk.shape, chunk.strides, strict=True))
    axis = max(
        range(len(dimensions)),
        key=lambda index: dimensions[index][1] if dimensions[index][0] > 1 else 0,
    )
    extent, stride = dimensions[axis]
    row_count = min(max(1, max_bytes // (stride * item_size)), extent - 1)
    for start in range(0, extent, row_count):
        origin = list(chunk.origin)
        origin[axis] += start
        shape = list(chunk.shape)
        shape[axis] = min(row_count, extent - start)
        offset = chunk.offset + start * stride * item_size
        subchunk = replace(chunk, offset=offset, origin=tuple(origin), shape=tuple(shape))
        yield from split_chunk(subchunk, item_size, max_bytes)


def merge_spans(spans: Iterable[tuple[int, int]]) -> list[Segment]:
    """Return the segments for the byte ranges `spans`, in file order.

    Overlapping spans, such as views of one storage, share a segment.
    """
    segments: list[Segment] = []
    for start, stop in sorted(spans):
        if segments and start < segments[-1].stop:
            segments[-1].stop = max(segments[-1].stop, stop)
        else:
            segments.append(Segment(start, stop))
    return segments


def fill_gaps(segments: Sequence[Segment], file_size: int, max_bytes: int) -> Iterator[Segment]:
    """Yield `segments`, plus new segments for the bytes up to `file_size` that hold no tensor."""
    offset = 0
    for segment in [*segments, Segment(file_size, file_size)]:
        for start in range(offset, segment.start, max_bytes):
            yield Segment(start, min(start + max_bytes, segment.start))
        if segment.length:
            yield segment
        offset = segment.stop


def group_adjacent_segments(segments: Iterable[Segment], max_bytes: int) -> list[list[Segment]]:
    """Group consecutive `segments` into ranges of at most about `max_bytes`."""
    ranges: list[list[Segment]] = []
    for segment in segments:
        if not ranges or segment.stop - ranges[-1][0].start > max_bytes:
            ranges.append([])
        ranges[-1].append(segment)
    return ranges


def group_unread_segments(segments: Iterable[Segment], max_bytes: int) -> list[list[Segment]]:
    """Like `group_adjacent_segments`, but omit the long segments that no slice reads."""
    runs = groupby(
        segments, lambda segment: segment.unread_count > 0 or segment.length <= _MAX_GAP_BYTES
    )
    ranges = (
        group
        for is_kept, run in runs
        if is_kept
        for group in group_adjacent_segments(run, max_bytes)
    )
    return [group for group in ranges if any(segment.unread_count for segment in group)]

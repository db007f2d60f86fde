"""A bounded on-disk buffer for converting a checkpoint while it downloads from the Hub.

SHA-256 needs a file's bytes in order. Threads therefore download consecutive ranges a bounded
distance ahead of the readers, each range is hashed after its predecessor, and callers read in the
order that `iter_scheduled_ranges` gives. A range is stored as one file per segment, and a segment
is deleted when its last reader finishes. Each byte is thus downloaded once, and disk use does not
grow with the model, however its tensors are distributed over its files.

When a file matches its SHA-256, its segments' checksums are saved. A resumed conversion then
downloads only the segments that it reads, and verifies them against those checksums.
"""

import hashlib
import json
import shutil
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from math import prod
from operator import mul
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from shardkit import dtypes
from shardkit.errors import ShardkitError
from shardkit.storage.digests import FileDigest
from shardkit.tensors.constant import NO_FILE
from shardkit.tensors.lazy_tensor import (
    FileSource,
    LazyTensor,
    Shape,
    StorageChunk,
    count_spanned_elements,
    get_contiguous_strides,
)
from shardkit.tensors.segments import (
    Segment,
    fill_gaps,
    group_adjacent_segments,
    group_unread_segments,
    merge_spans,
    split_chunk,
)
from shardkit.tensors.slice_reader import TensorSlice
from shardkit.tensors.tensor_source import TensorSource

# The size of a request. It is large because the Hub limits the request count.
REQUEST_BYTES = 64 << 20
PREFETCH_BYTES = 512 << 20
THREAD_COUNT = 8
_HASH_BUFFER_BYTES = 1 << 20


@dataclass
class _RemoteFile:
    source: FileSource
    name: str
    index: int
    digest: FileDigest | None
    segments: list[Segment]
    hasher: "hashlib._Hash | None" = None
    """The running SHA-256, set if the full file is downloaded and compared with `digest`."""
    last_request_index: int = -1
    checksums: dict[str, str] = field(default_factory=dict)
    """Checksums by segment key: computed if `hasher` is set, else from a verified download."""

    def get_segment_name(self, segment: Segment) -> str:
        return f"{self.index}-{segment.key}"


@dataclass
class _Request:
    file: _RemoteFile
    segments: list[Segment]
    position: int
    """The total length of all earlier requests."""
    previous: "_Request | None"
    """The request that must be hashed before this one."""
    is_done: bool = False


class _Read(NamedTuple):
    """Of the elements `start:stop` of a slice, `element_count` depend on a segment."""

    file: _RemoteFile
    segment: Segment
    start: int
    stop: int
    element_count: int


class DownloadBuffer:
    """Downloads remote tensor data into `directory` ahead of its readers.

    Call `wrap_tensors`, then `start`, and then read the slices. Remote files that have an entry in
    `digests` are verified against it.
    """

    def __init__(self, directory: Path, digests: Mapping[str, FileDigest] | None = None) -> None:
        self._directory = directory
        self._checksum_directory = directory.with_name(f"{directory.name}-checksums")
        self._digests = digests or {}
        self._files: dict[str, _RemoteFile] = {}
        self._segments: dict[str, tuple[_RemoteFile, Segment]] = {}
        self._requests: list[_Request] = []
        self._condition = threading.Condition()
        self._read_position = 0
        self._error: Exception | None = None
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> "DownloadBuffer":
        return self

    def __exit__(self, *_: object) -> None:
        self._abort(ShardkitError("The conversion has stopped."))
        for thread in self._threads:
            thread.join(timeout=1)  # A thread may be sleeping because of a rate limit.
        shutil.rmtree(self._directory, ignore_errors=True)

    @property
    def disk_bytes(self) -> int:
        """The approximate peak disk use of the buffer, or zero if no file is remote."""
        return min(
            sum(segment.length for _, segment in self._segments.values()), 2 * PREFETCH_BYTES
        )

    def wrap_tensors(self, tensors: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        """Return `tensors` with every remote chunk redirected through this buffer."""
        # Several tensors can share an input, as a quantized weight's codes and scales do.
        wrapped = self.wrap_stored_tensors(
            {id(each): each for tensor in tensors.values() for each in tensor.inputs}
        )
        return {
            name: tensor.replace_inputs(tuple(wrapped[id(each)] for each in tensor.inputs))
            for name, tensor in tensors.items()
        }

    def wrap_stored_tensors[Key](self, tensors: Mapping[Key, LazyTensor]) -> dict[Key, LazyTensor]:
        chunks: dict[Key, list[StorageChunk]] = {name: [] for name in tensors}
        remote_spans: dict[str, list[tuple[Key, StorageChunk, int]]] = {}
        for name, tensor in tensors.items():
            item_size = dtypes.SIZES[tensor.dtype]
            for chunk in tensor.chunks:
                # `verify_range` takes offsets in the file, which a redirected chunk lacks.
                if (
                    0 in chunk.shape
                    or chunk.file == NO_FILE
                    or chunk.verify_range
                    or chunk.source.get_cached_path(chunk.file)
                ):
                    chunks[name].append(chunk)
                    continue
                for subchunk in split_chunk(chunk, item_size, REQUEST_BYTES):
                    stop = (
                        subchunk.offset
                        + count_spanned_elements(subchunk.shape, subchunk.strides) * item_size
                    )
                    remote_spans.setdefault(chunk.file, []).append((name, subchunk, stop))
        for file_name, spans in remote_spans.items():
            segments = merge_spans((chunk.offset, stop) for _, chunk, stop in spans)
            source = spans[0][1].source
            digest = self._digests.get(file_name)
            file = _RemoteFile(source, file_name, len(self._files), digest, segments)
            self._files[file_name] = file
            for name, chunk, _ in spans:
                chunks[name].append(self._redirect_chunk(file, chunk))
        return {name: replace(tensors[name], chunks=tuple(chunks[name])) for name in tensors}

    def _redirect_chunk(self, file: _RemoteFile, chunk: StorageChunk) -> StorageChunk:
        index = bisect_right(file.segments, chunk.offset, key=lambda segment: segment.start) - 1
        segment = file.segments[index]
        name = file.get_segment_name(segment)
        self._segments[name] = (file, segment)
        offset = chunk.offset - segment.start
        return replace(
            chunk, source=self, file=name, offset=offset, on_read=partial(self._record_read, name)
        )

    def start(self, slices: Iterable[TensorSlice]) -> None:
        """Start downloading the ranges that `slices` read and those needed to hash their files."""
        for tensor_slice in slices if self._files else ():
            for read in self._find_reads(tensor_slice):
                read.segment.unread_count += read.element_count
        position = 0
        for file in self._files.values():
            previous = None
            for segments in self._plan_ranges(file):
                file.last_request_index = len(self._requests)
                for segment in segments:
                    segment.request_index = file.last_request_index
                self._requests.append(_Request(file, segments, position, previous))
                previous = self._requests[-1] if file.hasher else None
                position += segments[-1].stop - segments[0].start
        if not self._requests:
            return
        shutil.rmtree(self._directory, ignore_errors=True)
        self._directory.mkdir()
        queue = iter(self._requests)
        for _ in range(THREAD_COUNT):
            self._threads.append(
                threading.Thread(target=self._run_download_loop, args=[queue], daemon=True)
            )
            self._threads[-1].start()

    def _find_reads(self, tensor_slice: TensorSlice) -> Iterator[_Read]:
        strides = get_contiguous_strides(tensor_slice.shape)
        for chunk in tensor_slice.tensor.dependencies.chunks:
            if chunk.source is self:
                file, segment = self._segments[chunk.file]
                for origin, shape in _iter_intersections(tensor_slice, chunk):
                    start = sum(map(mul, origin, strides))
                    stop = start + count_spanned_elements(shape, strides)
                    yield _Read(file, segment, start, stop, prod(shape))

    def _plan_ranges(self, file: _RemoteFile) -> list[list[Segment]]:
        """Return the segments of each request for `file`, and set `file.hasher` if it is needed."""
        unread_keys = {segment.key for segment in file.segments if segment.unread_count}
        file_size = file.digest.size if file.digest else file.segments[-1].stop
        segments = fill_gaps(file.segments, file_size, REQUEST_BYTES)
        if file.digest and unread_keys:
            with suppress(OSError, ValueError):
                checksum_path = self._checksum_directory / file.digest.sha256
                file.checksums = json.loads(checksum_path.read_bytes())
            if not unread_keys <= file.checksums.keys():
                file.hasher = hashlib.sha256()
                return group_adjacent_segments(segments, REQUEST_BYTES)
        return group_unread_segments(segments, REQUEST_BYTES)

    def iter_scheduled_ranges(self, tensor_slice: TensorSlice) -> Iterator[tuple[int, int, int]]:
        """Yield `(request index, start, stop)` for each byte range of `tensor_slice`.

        The index is that of the last request that the range needs. Reading in order of that index
        bounds the buffer's size. Call this after `start`.
        """
        reads = list(self._find_reads(tensor_slice))
        bounds = sorted(
            {
                0,
                prod(tensor_slice.shape),
                *(bound for read in reads for bound in (read.start, read.stop)),
            }
        )
        indices = [-1] * (len(bounds) - 1)
        for read in reads:
            for interval in range(bisect_left(bounds, read.start), bisect_left(bounds, read.stop)):
                indices[interval] = max(indices[interval], read.segment.request_index)
        item_size = dtypes.SIZES[tensor_slice.dtype]
        for request_index, (start, stop) in zip(indices, pairwise(bounds), strict=True):
            yield request_index, start * item_size, stop * item_size

    def find_verifying_requests(self, slices: Iterable[TensorSlice]) -> set[int]:
        """Return the indices of the requests that complete the SHA-256 of each file read."""
        reads = (read for tensor_slice in slices for read in self._find_reads(tensor_slice))
        return {read.file.last_request_index for read in reads if read.file.hasher}

    def _run_download_loop(self, queue: Iterator[_Request]) -> None:
        try:
            while True:
                with self._condition:
                    if (request := next(queue, None)) is None:
                        return
                self._run_request(request)
        except Exception as error:
            self._abort(error)

    def _run_request(self, request: _Request) -> None:
        self._wait_until(lambda: request.position < self._read_position + PREFETCH_BYTES)
        self._download(request)
        self._wait_until(lambda: request.previous is None or request.previous.is_done)
        for segment in request.segments:
            self._verify_segment(request.file, segment)
        with self._condition:
            request.is_done = True
            self._condition.notify_all()

    def _download(self, request: _Request) -> None:
        file = request.file
        start = request.segments[0].start
        stream = file.source.stream(file.name, start, request.segments[-1].stop - start)
        data = memoryview(b"")
        for segment in request.segments:
            if self._error:  # The directory may belong to a retry by now.
                raise self._error
            with open(self._directory / file.get_segment_name(segment), "xb") as output:
                while remaining := segment.length - output.tell():
                    if self._error:
                        raise self._error
                    if not data:
                        data = memoryview(next(stream))
                    data = data[output.write(data[:remaining]) :]
        # A response that is not read to its end closes its connection.
        next(stream, None)

    def _verify_segment(self, file: _RemoteFile, segment: Segment) -> None:
        path = self._directory / file.get_segment_name(segment)
        if file.digest:
            checksum = xxh3_64()
            with path.open("rb") as segment_file:
                while data := segment_file.read(_HASH_BUFFER_BYTES):
                    checksum.update(data)
                    if file.hasher:
                        file.hasher.update(data)
            actual = checksum.hexdigest()
            if file.hasher:
                file.checksums[segment.key] = actual
                if segment.stop == file.digest.size:
                    self._verify_file(file, file.digest, file.hasher.hexdigest())
            elif segment.unread_count and actual != file.checksums[segment.key]:
                raise _create_corruption_error(
                    file.digest, f"bytes {segment.key} differ from an earlier, verified download"
                )
        with self._condition:
            if not segment.unread_count:
                path.unlink()

    def _verify_file(self, file: _RemoteFile, digest: FileDigest, actual: str) -> None:
        if actual != digest.sha256:
            raise _create_corruption_error(
                digest, f"its SHA-256 is {actual}; the Hub lists {digest.sha256}"
            )
        self._checksum_directory.mkdir(exist_ok=True)
        (self._checksum_directory / digest.sha256).write_text(json.dumps(file.checksums))

    def _abort(self, error: Exception) -> None:
        with self._condition:
            self._error = self._error or error
            self._condition.notify_all()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._error or condition())
            if self._error:
                raise self._error

    def wait_for_request(self, index: int) -> None:
        """Allow downloads to advance to request `index`, and wait until it has been hashed."""
        request = self._requests[index]
        with self._condition:
            if request.position > self._read_position:
                self._read_position = request.position
                self._condition.notify_all()
        self._wait_until(lambda: request.is_done)

    def get_cached_path(self, name: str) -> Path:
        """Wait until the segment `name` is downloaded, and return its path."""
        self.wait_for_request(self._segments[name][1].request_index)
        return self._directory / name

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        file, segment = self._segments[name]
        return file.source.stream(file.name, segment.start + offset, length)

    def _record_read(self, name: str, element_count: int) -> None:
        segment = self._segments[name][1]
        with self._condition:
            segment.unread_count -= element_count
            if segment.unread_count == 0:
                (self._directory / name).unlink()


def _iter_intersections(
    tensor_slice: TensorSlice, chunk: StorageChunk
) -> Iterator[tuple[Shape, Shape]]:
    """Yield the slice-relative origin and the shape of each overlap of a slice with `chunk`."""
    if tensor_slice.ranges is None:
        yield chunk.origin, chunk.shape
        return
    axis = tensor_slice.axis
    position = 0
    for start, stop in tensor_slice.ranges:
        low = max(start, chunk.origin[axis])
        high = min(stop, chunk.origin[axis] + chunk.shape[axis])
        if low < high:
            origin = (*chunk.origin[:axis], position + low - start, *chunk.origin[axis + 1 :])
            yield origin, (*chunk.shape[:axis], high - low, *chunk.shape[axis + 1 :])
        position += stop - start


def _create_corruption_error(digest: FileDigest, detail: str) -> ShardkitError:
    return ShardkitError(
        f"The download of {digest.path} from {digest.repo_id} is corrupt: {detail}. Run the "
        "command again; if it fails again, check your proxy or mirror (HF_ENDPOINT)."
    )

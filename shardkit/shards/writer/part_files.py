"""Keeping parts open while they are written: gcsfuse uploads a file again at each close."""

import ctypes
import os
import resource
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from shardkit.utils.page_cache import open_direct

_LIBC = ctypes.CDLL(None)
_SYNC_FILE_RANGE_WRITE = 2


class PartFile:
    """A part that several threads write, with one descriptor for direct I/O and one without."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._direct_descriptor: int | None = None
        with suppress(OSError):
            self._direct_descriptor = open_direct(self._descriptor, os.O_WRONLY)

    def write_block(self, data: memoryview, offset: int) -> None:
        """Write `data` with direct I/O if possible.

        Filling the page cache would cost more than reading the tensors, and would evict the source.
        """
        if self._direct_descriptor is not None:
            # An unaligned length fails here. Any other I/O error recurs in the buffered write.
            with suppress(OSError):
                if os.pwritev(self._direct_descriptor, [data], offset) == len(data):
                    return
        self.write_buffered(data, offset)
        self.start_write_back(offset, len(data))

    def write_buffered(self, data: memoryview, offset: int) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)

    def start_write_back(self, offset: int, length: int) -> None:
        """Start flushing the range, so that disk writes overlap with reading other blocks."""
        _LIBC.sync_file_range(
            self._descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE
        )

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def close(self) -> None:
        try:
            if self._direct_descriptor is not None:
                os.close(self._direct_descriptor)
        finally:
            os.close(self._descriptor)


class PartFilePool:
    """Keeps parts open, using at most half of the process's file descriptor limit.

    A part beyond that capacity is reopened for each write.
    """

    def __init__(self) -> None:
        self._capacity = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._files: dict[Path, PartFile] = {}
        self._lock = threading.Lock()

    @contextmanager
    def open_file(self, path: Path) -> Iterator[PartFile]:
        with self._lock:
            if path not in self._files and len(self._files) < self._capacity:
                self._files[path] = PartFile(path)
            file = self._files.get(path)
        if file:
            yield file
        else:
            with closing(PartFile(path)) as file:
                yield file

    def close_file(self, path: Path) -> None:
        with self._lock:
            file = self._files.pop(path, None)
        if file:
            file.close()

    def close(self) -> None:
        with ExitStack() as stack:
            for path in list(self._files):
                stack.callback(self.close_file, path)

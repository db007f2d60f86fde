"""Page cache residency checks, prefetching and direct I/O."""

import ctypes
import errno
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

# PyDLL keeps the GIL. These calls take a microsecond, far less than releasing it would.
_LIBC = ctypes.PyDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
# Pythons built for an old glibc, such as conda's, have no flags for `os.preadv`.
_LIBC.preadv2.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int]
_RWF_NOWAIT = 8


class CacheProbe:
    """Reports which pages of a file are cached. The file is mapped but never accessed."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        self.close = weakref.finalize(self, _LIBC.munmap, self._address, size)

    def is_evicted(self, offset: int) -> bool:
        """Return whether the page at `offset` is known to be absent from the page cache.

        The result is also False if the kernel does not report it, as for another user's file.
        """
        residency = ctypes.create_string_buffer(1)
        failed = _LIBC.mincore(self._address + offset - offset % mmap.PAGESIZE, 1, residency)
        return not failed and not residency.raw[0] & 1


def is_cached(descriptor: int, offset: int) -> bool | None:
    """Return whether the page at `offset` is cached, or None if the kernel does not report it.

    Unlike `CacheProbe`, this works on another user's file. It may start a read, however, so the
    result of a second call for the same page is meaningless.
    """
    if CacheProbe(descriptor, offset + 1).is_evicted(offset):
        # The read below could complete immediately, which would look like a cached page.
        return False
    byte = ctypes.c_char()
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    bytes_read: int = _LIBC.preadv2(descriptor, iovec, 1, offset, _RWF_NOWAIT)
    return None if bytes_read < 0 and ctypes.get_errno() != errno.EAGAIN else bytes_read == 1


def allocate_aligned_buffer(size: int) -> memoryview:
    """Return a page-aligned buffer of `size` bytes, as direct I/O requires.

    Huge pages are requested so that each transfer is a single disk request.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def read_direct(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into `buffer` with direct I/O, and return the number of bytes read.

    The result is 0 if the file system or the alignment does not allow direct I/O. The caller then
    falls back to a buffered read, which also reports any real I/O error.
    """
    with suppress(OSError):
        direct_descriptor = open_direct(descriptor, os.O_RDONLY)
        try:
            return os.preadv(direct_descriptor, [buffer], offset)
        finally:
            os.close(direct_descriptor)
    return 0


def open_direct(descriptor: int, flags: int) -> int:
    """Return a second descriptor for the same file that bypasses the page cache."""
    return os.open(f"/proc/self/fd/{descriptor}", flags | os.O_DIRECT)


def prefetch_range(descriptor: int, offset: int, length: int) -> None:
    """Load a byte range into the page cache with one large read and no copy.

    Readahead advice is not used because the kernel would truncate the range.
    """
    with suppress(OSError), Path(os.devnull).open("wb") as null_device:
        os.sendfile(null_device.fileno(), descriptor, offset, length)

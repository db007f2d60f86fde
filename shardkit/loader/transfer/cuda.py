"""Copying shard files to a GPU through pinned buffers.

Each thread has a CUDA stream and two pinned buffers of one block each. While one buffer is copied
to the GPU, the thread fills the other, so host memory does not grow with the model. A block takes
one read, one synchronization and one copy per tensor, with no call to torch unless it is cast.
"""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from shardkit import dtypes
from shardkit.errors import wrap_errors
from shardkit.loader.transfer.gpu_checksums import (
    BlockCopy,
    can_hash_on_gpu,
    get_checksum_kernel,
    hash_blocks,
)
from shardkit.loader.transfer.prefetch import prefetch_blocks
from shardkit.shards.checksums import BLOCK_BYTES, HASH_STEP_BYTES, count_blocks, get_block_range
from shardkit.shards.reader.shard_reader import BlockReader, LocalShardFile, ShardFile
from shardkit.tensors.cast import cast_into
from shardkit.tensors.safetensors_layout import iter_overlaps
from shardkit.utils.cuda_driver import CAPTURE_LOCK, check_status
from shardkit.utils.page_cache import allocate_aligned_buffer
from shardkit.utils.thread_pool import get_cores_per_rank, run_in_threads

# More threads are slower: they contend for the GIL, and each must pin its buffers.
MAX_THREADS = 12


def _get_thread_count() -> int:
    return min(MAX_THREADS, max(2, get_cores_per_rank()))


def get_pinned_byte_count() -> int:
    return _get_thread_count() * 2 * BLOCK_BYTES


def transfer_to_gpu(
    parts: Sequence[BlockReader],
    targets: Mapping[str, torch.Tensor],
    device: torch.device,
    verify: bool,
    raise_if_cancelled: Callable[[], None],
    *,
    bypass_page_cache: bool = False,
) -> None:
    """Fill the contiguous `targets`, casting where a target's dtype is not the stored one."""
    with torch.cuda.device(device):
        # Queued kernels may still be using the targets' memory.
        with CAPTURE_LOCK:  # CUDA forbids this while another thread captures a graph.
            torch.cuda.synchronize()
        thread_count = 1 + sum(count_blocks(part.size) for part in parts) // 2
        thread_count = min(thread_count, _get_thread_count())
        transfer = _Transfer(parts, targets, device, verify, bypass_page_cache, thread_count)
        with prefetch_blocks(
            parts, raise_if_cancelled, disk_thread_count=0 if bypass_page_cache else thread_count
        ) as blocks:
            run_in_threads(blocks, transfer.copy_blocks, thread_count)
        transfer.verify_on_gpu()


class _Transfer:
    def __init__(
        self,
        parts: Sequence[BlockReader],
        targets: Mapping[str, torch.Tensor],
        device: torch.device,
        verify: bool,
        bypass_page_cache: bool,
        thread_count: int,
    ) -> None:
        self._targets = targets
        self._device = device
        self._verify = verify
        self._bypass_page_cache = bypass_page_cache
        # Each step reacquires the GIL, so many threads use larger steps.
        self._hash_step_bytes = HASH_STEP_BYTES if thread_count <= 4 else BLOCK_BYTES
        self._kernel = get_checksum_kernel(device) if verify else None
        # The targets that take the stored bytes unchanged.
        self._addresses = {
            name: targets[name].data_ptr()
            for part in parts
            for name, info in part.tensors.items()
            if targets[name].dtype == getattr(torch, info.dtype)
        }
        self._unverified_blocks: dict[tuple[ShardFile, int], list[BlockCopy]] = {}

    def copy_blocks(self, blocks: Iterator[tuple[BlockReader, int]]) -> None:
        """Run on each thread."""
        torch.cuda.set_device(self._device)
        torch_stream = torch.cuda.Stream()
        with torch.cuda.stream(torch_stream), _allocate_pinned_buffers(torch_stream) as buffers:
            stream = driver.CUstream(torch_stream.cuda_stream)
            for (part, index), (buffer, address) in zip(blocks, cycle(buffers)):
                copies, casts = self._plan_block(part, index)
                self._read_block(part, index, buffer, copies)
                # The other buffer is overwritten next, so its copies must have finished.
                check_status(driver.cuStreamSynchronize(stream))
                for offset, length, target in copies:
                    check_status(driver.cuMemcpyHtoDAsync(target, address + offset, length, stream))
                for name, start, stop in casts:
                    self._cast_range(part, name, start, stop, buffer)

    def verify_on_gpu(self) -> None:
        if self._unverified_blocks:
            blocks = list(self._unverified_blocks.values())
            checksums = hash_blocks(self._kernel, blocks, self._device)
            for (part, index), checksum in zip(self._unverified_blocks, checksums, strict=True):
                part.check_checksum(index, checksum)

    def _plan_block(
        self, part: BlockReader, index: int
    ) -> tuple[list[BlockCopy], list[tuple[str, int, int]]]:
        """Return the block's plain copies, and the tensor and file range of each of its casts."""
        copies = []
        casts = []
        block_start, block_stop = get_block_range(index, part.size)
        for tensor_index, start, stop in iter_overlaps(part.offsets, block_start, block_stop):
            name = part.names[tensor_index]
            if name in self._addresses:
                address = self._addresses[name] + start - part.offsets[tensor_index]
                copies.append(BlockCopy(start - block_start, stop - start, address))
            else:
                casts.append((name, start, stop))
        return copies, casts

    def _read_block(
        self, part: BlockReader, index: int, buffer: memoryview, copies: list[BlockCopy]
    ) -> None:
        verify_on_host = self._verify
        if isinstance(part, LocalShardFile):
            if self._kernel and can_hash_on_gpu(copies):
                self._unverified_blocks[part, index] = copies
                verify_on_host = False
            if self._bypass_page_cache:
                part.scan_block(index, buffer, verify=verify_on_host)
                return
        part.stream_block(index, buffer, verify_on_host, self._hash_step_bytes)

    @torch.inference_mode()
    def _cast_range(
        self, part: BlockReader, name: str, start: int, stop: int, buffer: memoryview
    ) -> None:
        info = part.tensors[name]
        item_size = dtypes.SIZES[info.dtype]
        stored_bytes = buffer[start % BLOCK_BYTES :][: stop - start]
        values = torch.frombuffer(stored_bytes, dtype=getattr(torch, info.dtype))
        first_element = (start - info.offset) // item_size
        target = self._targets[name].view(-1)[first_element : first_element + len(values)]
        cast_into(target, values.to(self._device, non_blocking=True), name)


@contextmanager
def _allocate_pinned_buffers(stream: torch.cuda.Stream) -> Iterator[list[tuple[memoryview, int]]]:
    """Yield two buffers with their addresses, pinned until `stream` has finished with them.

    torch's pinned memory takes three times as long to allocate, and is never released.
    """
    memory: Any = allocate_aligned_buffer(2 * BLOCK_BYTES)
    # After a fork, copy-on-write could leave the GPU reading stale pages.
    memory.obj.madvise(mmap.MADV_DONTFORK)
    pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
    pages[:] = 0  # Fault the pages in here, because the driver does it one thread at a time.
    address = pages.ctypes.data
    # A call to the runtime also makes the device's context current on this thread.
    runtime = torch.cuda.cudart()
    with wrap_errors("Cannot pin host memory for the GPU", RuntimeError):
        torch.cuda.check_error(runtime.cudaHostRegister(address, len(memory), 0))
    try:
        yield [(memory[:BLOCK_BYTES], address), (memory[BLOCK_BYTES:], address + BLOCK_BYTES)]
    finally:
        stream.synchronize()
        runtime.cudaHostUnregister(address)
